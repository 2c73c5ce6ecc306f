"""Building the environment of a `jax==VERSION` profile."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import UnusableError
from . import installer, inventory, mirroring, tools
from .installer import Installer, Target
from .inventory import OWN_PYTHON, Version, dotted
from .tools import Say

_OLDEST_MINOR = 11
# JAX drops one Python a year, so a release needs at most a few versions more than any user has.
_NEWER_MINORS = 3


def build(version: str, folder: Path, say: Say) -> list[str]:
    """Make `folder`/env: the user's packages around another jax. Returns how it departs from theirs."""
    packages = inventory.packages()
    tool, pinned = installer.choose(packages), [f"jax=={version}", f"jaxlib=={version}"]
    say(f"Looking for a Python that jax {version} supports")
    python, interpreter = _choose_python(pinned, tool, folder, say)
    tools.run(interpreter, "-m", "venv", "--without-pip", folder / "env")
    site = folder / "env" / "lib" / f"python{dotted(python)}" / "site-packages"
    notes = mirroring.mirror(site, Target(python), tool, say, without=("jax", "jaxlib"))
    say(f"Installing jax {version}, and versions of your other packages that accept it")
    present = inventory.packages([site])
    movable = [n for n in inventory.dependents("jax", packages) if n in present and not packages[n].is_direct]
    try:
        tool.install([*pinned, *sorted(movable)], folder / "env" / "bin" / "python")
    except UnusableError as error:
        raise UnusableError(f"Cannot install jax {version} beside your other packages: {error}") from None
    return notes + [note for note in mirroring.changes(site) if not note.startswith(("jax ", "jaxlib "))]


def _choose_python(pinned: list[str], tool: Installer, folder: Path, say: Say) -> tuple[Version, str]:
    """The user's own Python if it will do, or else another that is here, or else one that can be fetched."""
    suitable, refusals = [], []
    for python in _nearest_versions():
        try:
            tool.fetch(pinned, folder / "trial", Target(python), "--dry-run")
        except UnusableError as error:
            refusals.append(error)
            continue
        if interpreter := sys.executable if python == OWN_PYTHON else _installed(python):
            return python, interpreter
        suitable.append(python)
    if not suitable:
        raise UnusableError(f"Cannot find {' and '.join(pinned)} for any Python: {refusals[0]}")
    return suitable[0], _fetched(suitable[0], folder / "python", say)


def _nearest_versions() -> Iterator[Version]:
    major, minor = OWN_PYTHON
    yield from ((major, other) for other in range(minor, minor + _NEWER_MINORS + 1))
    yield from ((major, other) for other in range(minor - 1, _OLDEST_MINOR - 1, -1))


def _installed(python: Version) -> str | None:
    name = dotted(python)
    with contextlib.suppress(UnusableError):
        # pyenv puts a stub for every version on PATH, which runs only if asked in this way.
        ask = (f"python{name}", "-I", "-c", "import sys, venv; print(sys.executable)")
        return tools.run(*ask, env={"PYENV_VERSION": name}, seconds=60).splitlines()[0]
    if uv := tools.find("uv"):
        with contextlib.suppress(UnusableError):
            return tools.run(uv, "python", "find", "--no-project", name, seconds=60).splitlines()[0]
    return None


def _fetched(python: Version, folder: Path, say: Say) -> str:
    name, failures = dotted(python), []
    conda = ("create", "--yes", "--quiet", "--prefix", str(folder), "-c", "conda-forge", f"python={name}")
    ways = {
        **dict.fromkeys(("micromamba", "mamba", "conda"), conda),
        "uv": ("python", "install", "--no-bin", "--install-dir", str(folder), name),
    }
    for way, arguments in ways.items():
        if program := tools.find(way):
            say(f"Fetching Python {name} with {way}")
            try:
                tools.run(program, *arguments)
            except UnusableError as error:
                failures.append(f"\n{error}")
                continue
            for interpreter in (*folder.glob(f"bin/python{name}"), *folder.glob(f"*/bin/python{name}")):
                return str(interpreter)
    raise UnusableError(
        f"That jax needs Python {name}. Put python{name} on PATH, or install uv or micromamba, "
        f"with which set-up fetches one itself.{''.join(failures)}"
    )
