"""An emulated machine: qemu-user, a Python for another CPU, and wheels to match.

qemu, the Python and its C libraries are Debian's or Ubuntu's packages, unpacked into a folder without root.
"""

import contextlib
import dataclasses
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
import urllib.parse
from pathlib import Path

from ...errors import UnusableError
from ...processes import machine
from ...processes.child import run, tail
from ...processes.packages import uv
from . import mirror
from .mirror import OLDEST_PYTHON, OWN_PYTHON, PythonVersion, ReportStep, WheelTarget, format_version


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
    # The first of Intel's cores with AVX2 and FMA.
    "x86-64": _Architecture("amd64", "x86_64", "Haswell", "apicid: {index}"),
}
# Every run imports these, so the host makes their bytecode beforehand.
_IMPORTED = ("jax", "jaxlib", "numpy", "_pytest")
# The system's hooks would clean or refresh the system's own caches.
_APT_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success", "Post-Invoke-Stats")


def build(name: str, folder: Path, report_step: ReportStep) -> list[str]:
    """Make `folder`/env, whose `python` runs under qemu. Returns how it departs from the user's."""
    guest = _ARCHITECTURES[name]
    if not _family() or machine.architecture() not in _ARCHITECTURES:
        raise UnusableError(
            f"{name} can be set up only on Debian and Ubuntu. Here, add a profile whose prefix is "
            f"`docker run --platform linux/{guest.debian}` or `ssh` to such a machine, or run "
            "`parity check --json` on one and use `parity merge`. docs/ci.md says how."
        )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        report_step(f"Fetching Python for {name}")
        python, interpreter = _unpack_python(guest, folder, Path(scratch, "guest"))
        report_step("Fetching qemu")
        _unpack_qemu(guest, folder / "qemu", Path(scratch, "host"))
    _describe_cores(guest, folder / "root")
    _write_launcher(guest, interpreter, folder)
    site = mirror.site_of(folder / "env", python)
    notes = mirror.fill(site, WheelTarget(python, guest.uname), report_step)
    if python == OWN_PYTHON:
        report_step("Compiling bytecode")
        sources = [interpreter.parents[1] / "lib" / interpreter.name, *(site / name for name in _IMPORTED)]
        with contextlib.suppress(UnusableError):  # Packages ship files that are not meant to compile.
            run(sys.executable, "-m", "compileall", "-qq", "-j0", "-x", r"/tests?/", *sources)
    report_step("Starting JAX under qemu")
    try:
        run(folder / "env" / "bin" / "python", "-c", "import jax, pytest")
    except UnusableError as error:
        raise UnusableError(f"JAX does not start on the emulated machine: {error}") from None
    return notes + mirror.changes(site)


def _unpack_python(guest: _Architecture, folder: Path, state: Path) -> tuple[PythonVersion, Path]:
    """Unpack the C libraries and a Python: the user's version from apt or uv, or else apt's own version."""
    apt, root = _private_apt(state, guest.debian, foreign=True), folder / "root"
    apt_output, python = apt.update(), OWN_PYTHON
    if not apt.version(f"python{format_version(python)}"):
        default = re.match(r"(\d+)\.(\d+)", apt.version("python3") or "")
        if not default:
            raise UnusableError(f"apt's sources have no Python for {guest.debian}.\n{apt_output}")
        request = f"cpython-{format_version(python)}-linux-{guest.uname}-gnu"
        try:
            uv("python", "install", "--no-bin", "--install-dir", folder / "python", request)
        except UnusableError as error:
            python = (int(default[1]), int(default[2]))
            if python < OLDEST_PYTHON:
                raise UnusableError(
                    f"The emulated machine needs Python {format_version(OLDEST_PYTHON)} or newer. "
                    f"apt has only {format_version(python)}, and uv cannot fetch {request}: {error}"
                ) from None
        else:
            _unpack_root(apt, ["libstdc++6", "zlib1g"], root)
            return python, next(folder.glob(f"python/*/bin/python{format_version(python)}"))
    _unpack_root(apt, [f"python{format_version(python)}", "libstdc++6"], root)
    return python, root / "usr" / "bin" / f"python{format_version(python)}"


def _unpack_root(apt: "_Apt", packages: list[str], root: Path) -> None:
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
    apt = _private_apt(state, _ARCHITECTURES[machine.architecture()].debian, foreign=False)
    apt_output = apt.update()
    if not apt.version("qemu-user-static") and not apt.version("qemu-user"):
        raise UnusableError(f"apt's sources have no qemu-user-static.\n{apt_output}")
    # Newer releases have made qemu-user itself static.
    apt.unpack(["qemu-user-static" if apt.version("qemu-user-static") else "qemu-user"], state / "root")
    programs = (state / "root" / "usr" / "bin").glob(f"qemu-{guest.uname}*")
    real = [path for path in programs if path.name.removesuffix("-static") == f"qemu-{guest.uname}"]
    shutil.copy(min(real, key=Path.is_symlink), destination)


def _describe_cores(guest: _Architecture, root: Path) -> None:
    """Write the guest's /proc/cpuinfo. qemu 7 would show it the host's, on which jaxlib 0.12 crashes."""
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


def _family() -> str | None:
    """Return "ubuntu" or "debian" if this system derives from one, and else None."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    ancestors = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    has_tools = shutil.which("apt-get") and shutil.which("dpkg-deb")
    return next((name for name in ("ubuntu", "debian") if name in ancestors and has_tools), None)


@dataclasses.dataclass(frozen=True)
class _Apt:
    """apt with the system's sources, and a state of its own in which nothing is installed."""

    state: Path

    def version(self, package: str) -> str | None:
        """Return the version of a package that apt would fetch, if any."""
        policy = self._run("apt-cache", "policy", package)
        found = re.search(rf"^{re.escape(package)}(:\w+)?:\n.*\n *Candidate: (\d\S*)", policy, re.M)
        return found[2] if found else None

    def unpack(self, packages: list[str], root: Path) -> None:
        """Unpack some packages, and all that they depend on, under `root`."""
        self._run("apt-get", "install", "--download-only", "--yes", "--no-install-recommends", *packages)
        for archive in sorted((self.state / "cache" / "archives").glob("*.deb")):
            run("dpkg-deb", "--extract", archive, root)
            archive.unlink()

    def update(self) -> str:
        """Fetch the lists of packages. Returns apt's last words, which explain any list that is missing."""
        try:
            return tail(self._run("apt-get", "update"), 8)
        except UnusableError as error:
            # apt fails if any one source lacks this architecture, though the others may have all we need.
            return str(error)

    def _run(self, program: str, *arguments: str) -> str:
        return run(program, "-c", self.state / "apt.conf", *arguments, env={"LC_ALL": "C"})


def _private_apt(state: Path, architecture: str, *, foreign: bool) -> _Apt:
    """Return an `_Apt` for one of Debian's architectures, such as "arm64", that writes only under `state`."""
    for folder in ("lists/partial", "cache/archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    options = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::State::lists": state / "lists",
        "Dir::Cache": state / "cache",
        "Dir::Cache::archives": state / "cache" / "archives",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Dir::Log": state,
        "APT::Architecture": architecture,
        "APT::Architectures::": architecture,
        "Acquire::Languages": "none",
        "Debug::NoLocking": "true",
    }
    if foreign and _family() == "ubuntu":
        (state / "sources.list").write_text(_ubuntu_sources(architecture))
        options |= {"Dir::Etc::SourceList": state / "sources.list", "Dir::Etc::SourceParts": state / "none"}
    cleared = ["APT::Architectures", "Acquire::Languages", *(f"APT::Update::{hook}" for hook in _APT_HOOKS)]
    lines = [*(f"#clear {key};" for key in cleared), *(f'{key} "{value}";' for key, value in options.items())]
    (state / "apt.conf").write_text("\n".join(lines) + "\n")
    return _Apt(state)


def _archive_for(address: str, architecture: str) -> str:
    """Return the address of the archive for `architecture` beside a given one.

    Ubuntu keeps x86 and Arm apart.
    """
    parts = urllib.parse.urlsplit(address.rstrip("/"))
    path = re.sub(r"/ubuntu(-ports)?$", "/ubuntu" if architecture == "amd64" else "/ubuntu-ports", parts.path)
    # The main servers differ in their first label too; a mirror serves both from one host.
    label = "archive." if architecture == "amd64" else "ports."
    host = re.sub(r"^(.*\.)?(archive|security|ports)\.(?=ubuntu\.)", label, parts.netloc)
    return parts._replace(netloc=host, path=path).geturl()


def _ubuntu_sources(architecture: str) -> str:
    form = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = run("apt-get", "indextargets", "--no-release-info", "--format", form, "Identifier: Packages")
    lines = set()
    for address, suite, component in re.findall(r"^(\S+) (\S+) (main|universe)$", listing, re.M):
        if address.startswith("mirror+file:"):
            address = Path(address.removeprefix("mirror+file:").rstrip("/")).read_text().split()[0]
        if re.fullmatch(r"/(.*/)?ubuntu(-ports)?/?", urllib.parse.urlsplit(address).path):
            lines.add(f"deb {_archive_for(address, architecture)} {suite} {component}\n")
    return "".join(sorted(lines))
