"""The environment of a `PACKAGE==VERSION` profile: the user's packages around that release."""

import os
import sys
from pathlib import Path

from ...errors import UnusableError
from ...processes.packages import Release, dependents, packages, uv
from . import mirror
from .mirror import OLDEST_PYTHON, OWN_PYTHON, PythonVersion, ReportStep, WheelTarget, format_version

# JAX drops one Python a year, so a release needs at most a few versions more than any user has.
_NEWER_MINORS = 3


def build(release: Release, folder: Path, report_step: ReportStep) -> list[str]:
    """Make `folder`/env. Returns how it departs from the user's environment."""
    env, pinned = folder / "env", [f"{name}=={release.version}" for name in release.packages]
    wanted = f"{release.name} {release.version}"
    report_step(f"Looking for a Python that {wanted} supports")
    python = _create_environment(env, pinned)
    site = mirror.site_of(env, python)
    notes = mirror.fill(site, WheelTarget(python), report_step, without=release.packages)
    report_step(f"Installing {wanted}, and versions of your other packages that accept it")
    theirs, present = packages(), packages([site])
    users = {name for package in release.packages for name in dependents(package, theirs)}
    movable = [name for name in users if name in present and not theirs[name].is_direct]
    try:
        # uv keeps each installed package that fits, and replaces the others.
        uv("pip", "install", "--python", env / "bin" / "python", *pinned, *sorted(movable))
    except UnusableError as error:
        raise UnusableError(f"Cannot install {wanted} beside your other packages: {error}") from None
    return notes + mirror.changes(site, without=release.packages)


def _create_environment(env: Path, pinned: list[str]) -> PythonVersion:
    """Make an empty environment with a Python that has wheels of `pinned`, the user's if possible."""
    refusal = _why_no_wheels(pinned, OWN_PYTHON, env.parent)
    others = [(3, minor) for minor in range(OLDEST_PYTHON[1], OWN_PYTHON[1] + _NEWER_MINORS + 1)]
    fitting = [python for python in others if refusal and not _why_no_wheels(pinned, python, env.parent)]
    # A release that has no wheel at all may still be built from its source.
    if not refusal or (not fitting and _can_build(pinned, env.parent)):
        uv("venv", "--no-project", "--python", sys.executable, env)
        return OWN_PYTHON
    if not fitting:
        raise UnusableError(f"Cannot find {' and '.join(pinned)} for any Python: {refusal}")
    first, last = fitting[0], fitting[-1]
    advice = (
        f"{pinned[0]} needs Python {' or '.join(map(format_version, fitting))}, "
        f"and yours is {format_version(OWN_PYTHON)}. "
        f"Put one on PATH, set UV_PYTHON to its path, or run `uv python install {format_version(first)}`."
    )
    request = os.environ.get("UV_PYTHON") or f"cpython>={format_version(first)},<3.{last[1] + 1}"
    try:
        uv("venv", "--no-project", "--python", request, env)
    except UnusableError as error:
        raise UnusableError(f"{advice}\n{error}") from None
    for python in fitting:
        if mirror.site_of(env, python).is_dir():
            return python
    raise UnusableError(f"{advice}\nThe Python that uv finds for {request!r} is none of those.")


def _can_build(pinned: list[str], folder: Path) -> bool:
    place = ("--python", sys.executable, "--target", folder / "trial")
    try:
        uv("pip", "install", "--no-deps", "--dry-run", *place, *pinned)
    except UnusableError:
        return False
    return True


def _why_no_wheels(pinned: list[str], python: PythonVersion, folder: Path) -> str | None:
    """Say why the index has no wheels of `pinned` for a Python. Returns None if it has them."""
    try:
        mirror.fetch(pinned, folder / "trial", WheelTarget(python), "--dry-run")
    except UnusableError as error:
        return str(error)
    return None
