"""Building the environment of a `jax==VERSION` profile."""

import sys
from collections.abc import Iterator
from pathlib import Path

from ...errors import UnusableError
from . import installer, interpreters, inventory, tools
from . import mirror as mirroring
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


def _choose_python(pinned: list[str], tool: Installer, folder: Path, say: Say) -> tuple[Version, Path]:
    """The user's own Python if it will do, or else another that is here, or else one that can be fetched."""
    suitable, refusals = [], []
    for python in _nearest_versions():
        try:
            tool.fetch(pinned, folder / "trial", Target(python), "--dry-run")
        except UnusableError as error:
            refusals.append(error)
            continue
        if interpreter := Path(sys.executable) if python == OWN_PYTHON else interpreters.installed(python):
            return python, interpreter
        suitable.append(python)
    if not suitable:
        raise UnusableError(f"Cannot find {' and '.join(pinned)} for any Python: {refusals[0]}")
    try:
        return suitable[0], interpreters.fetched(Target(suitable[0]), folder / "python", say)
    except UnusableError as error:
        raise UnusableError(
            f"{pinned[0]} needs python{dotted(suitable[0])}, which is not on PATH. {error}"
        ) from None


def _nearest_versions() -> Iterator[Version]:
    major, minor = OWN_PYTHON
    yield from ((major, other) for other in range(minor, minor + _NEWER_MINORS + 1))
    yield from ((major, other) for other in range(minor - 1, _OLDEST_MINOR - 1, -1))
