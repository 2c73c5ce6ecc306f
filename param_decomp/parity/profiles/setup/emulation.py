"""Building an emulated machine: qemu-user, the distribution's Python for another CPU, and wheels to match."""

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from ...errors import UnusableError
from ...processes import machine
from . import debian, installer, interpreters, inventory, tools
from . import mirror as mirroring
from .installer import Target
from .inventory import OWN_PYTHON, Version, dotted
from .tools import Say


@dataclasses.dataclass(frozen=True)
class _Architecture:
    debian: str
    uname: str
    cpu: str
    # One core's entry in /proc/cpuinfo, after its number.
    core: str


_ARCHITECTURES = {
    # The core of the commonest Arm CI runners: AWS Graviton2 and Ampere Altra.
    "arm64": _Architecture(
        "arm64",
        "aarch64",
        "neoverse-n1",
        "Features: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc asimddp\n"
        "CPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x4\nCPU part: 0xd0c\nCPU revision: 1",
    ),
    # The first with AVX2 and FMA.
    "x86-64": _Architecture("amd64", "x86_64", "Haswell", "apicid: {index}"),
}
_OLDEST_PYTHON = (3, 11)
# Every run imports these, so the host compiles whatever of them the user's environment has not.
_IMPORTED = ("jax", "jaxlib", "numpy", "_pytest")


def build(name: str, folder: Path, say: Say) -> list[str]:
    """Make `folder`/env, whose `python` runs under qemu. Returns how it departs from the user's."""
    if not debian.family() or machine.architecture() not in _ARCHITECTURES:
        raise UnusableError(
            f"{name} can be set up only on Debian and Ubuntu. Here, add a profile whose prefix is "
            f"`docker run --platform linux/{_ARCHITECTURES[name].debian}` or `ssh` to such a machine, or run "
            "`parity check --json` on one and use `parity merge`. docs/portability.md shows each."
        )
    guest, tool = _ARCHITECTURES[name], installer.choose(inventory.packages())
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        say(f"Fetching Python for {name}")
        python, interpreter, notes = _unpack_system(guest, folder, Path(scratch, "guest"), say)
        say("Fetching qemu")
        _unpack_qemu(guest, folder / "qemu", Path(scratch, "host"))
    _describe_cores(guest, folder / "root")
    _write_launcher(guest, interpreter, folder)
    site = folder / "env" / "lib" / f"python{dotted(python)}" / "site-packages"
    try:
        notes += mirroring.mirror(site, Target(python, guest.uname), tool, say)
    except UnusableError as error:
        raise UnusableError("\n".join([str(error), *notes])) from None
    if python == OWN_PYTHON:
        say("Compiling bytecode")
        sources = [
            interpreter.parents[1] / "lib" / interpreter.name,
            *(site / p for p in _IMPORTED),
        ]
        with contextlib.suppress(UnusableError):  # Packages ship files that are not meant to compile.
            tools.run(sys.executable, "-m", "compileall", "-qq", "-j0", "-x", r"/tests?/", *sources)
    say("Starting JAX under qemu")
    try:
        tools.run(folder / "env" / "bin" / "python", "-c", "import jax, pytest", seconds=900)
    except UnusableError as error:
        raise UnusableError(f"JAX does not start on the emulated machine: {error}") from None
    return notes + mirroring.changes(site)


def _unpack_system(
    guest: _Architecture, folder: Path, state: Path, say: Say
) -> tuple[Version, Path, list[str]]:
    """Unpack the C libraries and a Python: the user's version if it can be had, or else apt's."""
    apt, root = debian.private_apt(state, guest.debian, foreign=True), folder / "root"
    last_words, python, notes = apt.update(), OWN_PYTHON, []
    default = re.match(r"(\d+)\.(\d+)", apt.version("python3") or "")
    if not default:
        raise UnusableError(f"apt's sources have no Python for {guest.debian}.\n{last_words}")
    if not apt.version(f"python{dotted(python)}"):
        try:
            interpreter = interpreters.fetched(Target(python, guest.uname), folder / "python", say)
        except UnusableError as error:
            python = (int(default[1]), int(default[2]))
            notes.append(
                f"apt has no Python {dotted(OWN_PYTHON)}, so its {dotted(python)} stands in. {error}"
            )
        else:
            _unpack_root(apt, ["libstdc++6", "zlib1g"], root)
            return python, interpreter, notes
    if python < _OLDEST_PYTHON:
        raise UnusableError(
            f"The emulated machine needs Python {dotted(_OLDEST_PYTHON)} or newer. {notes[0]}"
        )
    _unpack_root(apt, [f"python{dotted(python)}", "libstdc++6"], root)
    return python, root / "usr" / "bin" / f"python{dotted(python)}", notes


def _unpack_root(apt: debian.Apt, packages: list[str], root: Path) -> None:
    apt.unpack(packages, root)
    for name in ("lib", "lib64"):
        # Newer releases keep everything under /usr, and leave these links to a package that we do without.
        if not (root / name).exists() and (root / "usr" / name).is_dir():
            (root / name).symlink_to(f"usr/{name}")
    for link in root.rglob("*"):
        # Otherwise such a link would lead out of the folder, to the host's files.
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(root / target.relative_to("/"))


def _unpack_qemu(guest: _Architecture, destination: Path, state: Path) -> None:
    """Keep the one static program that is needed, out of a package with several dozen."""
    if installed := shutil.which(f"qemu-{guest.uname}-static"):
        shutil.copy(installed, destination)
        return
    apt = debian.private_apt(state, _ARCHITECTURES[machine.architecture()].debian, foreign=False)
    last_words = apt.update()
    if not apt.version("qemu-user-static") and not apt.version("qemu-user"):
        raise UnusableError(f"apt's sources have no qemu-user-static.\n{last_words}")
    # Newer releases have made qemu-user itself static.
    apt.unpack(["qemu-user-static" if apt.version("qemu-user-static") else "qemu-user"], state / "root")
    programs = (state / "root" / "usr" / "bin").glob(f"qemu-{guest.uname}*")
    real = [path for path in programs if path.name.removesuffix("-static") == f"qemu-{guest.uname}"]
    shutil.copy(min(real, key=Path.is_symlink), destination)


def _describe_cores(guest: _Architecture, root: Path) -> None:
    """jaxlib picks kernels by /proc/cpuinfo, and 0.12 crashes on the host's, which qemu 7 would show it."""
    cores = (f"processor: {i}\n{guest.core.format(index=i)}\n\n" for i in range(os.cpu_count() or 1))
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc" / "cpuinfo").write_text("".join(cores).replace(": ", "\t: "))


def _write_launcher(guest: _Architecture, interpreter: Path, folder: Path) -> None:
    """Make a virtual environment whose `python` is a script that starts qemu."""
    root, launcher = folder / "root", folder / "env" / "bin" / "python"
    launcher.parent.mkdir(parents=True)
    (folder / "env" / "pyvenv.cfg").write_text(
        f"home = {interpreter.parent}\ninclude-system-site-packages = false\n", "utf-8"
    )
    # -0 makes the script `sys.executable`, so that xdist workers and other children stay emulated.
    command = [folder / "qemu", "-cpu", guest.cpu, "-L", root, "-0", launcher, interpreter]
    launcher.write_text(
        "#!/bin/sh\n"
        "# These name the host's kernels and libraries.\n"
        "unset OPENBLAS_CORETYPE LD_PRELOAD LD_LIBRARY_PATH\n"
        f"export {machine.EMULATED_CPU}={guest.cpu}\n"
        f'exec {shlex.join(map(str, command))} "$@"\n',
        "utf-8",
    )
    launcher.chmod(0o755)
