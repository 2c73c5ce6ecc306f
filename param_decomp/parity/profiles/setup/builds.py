"""The cached Python environments of emulated and `PACKAGE==VERSION` profiles.

A build counts only once its stamp exists, and the stamp is written last. It lists the user's packages as
they were, so that a build which no longer mirrors them is known to be out of date.
"""

import dataclasses
import hashlib
import os
import shutil
import sys
from pathlib import Path

import filelock
import msgspec
import platformdirs

from ...errors import UnusableError
from ...processes.packages import packages, parse_release
from ..table import Profile, release_profile
from . import emulation, mirror, other_release
from .mirror import ReportStep

_STAMP = "complete.json"


@dataclasses.dataclass(frozen=True)
class _Stamp:
    packages: list[str]
    departures: list[str]


def folder_of(profile: Profile) -> Path:
    """Return where a profile's build is kept. Each of the user's environments has builds of its own."""
    return _cache() / ("-".join(profile.release) if profile.release else f"{profile.emulates}")


def python_of(profile: Profile) -> Path:
    """Return the interpreter of a profile's build."""
    return folder_of(profile) / "env" / "bin" / "python"


def cached_versions() -> list[Profile]:
    """Return the `PACKAGE==VERSION` profiles that have been built, whether or not they are up to date."""
    names = [stamp.parent.name for stamp in sorted(_cache().glob(f"*/{_STAMP}"))]
    releases = (parse_release("==".join(name.rsplit("-", 1))) for name in names if name != "x86-64")
    return [release_profile(release) for release in releases if release]


def problem(profile: Profile) -> str | None:
    """Say why a profile's build cannot be used, and the remedy. Returns None if it can."""
    remedy = f"Run `parity profiles --setup {profile.name}`."
    stamp = _read_stamp(profile)
    if stamp is None or not python_of(profile).exists():
        state = "Its set-up did not finish." if folder_of(profile).exists() else "It is not set up."
        return f"{state} {remedy}"
    if changed := sorted({line.split()[0] for line in set(stamp.packages) ^ set(_inventory())}):
        listed = ", ".join(changed[:3]) + (", ..." if len(changed) > 3 else "")
        return f"Your packages have changed since it was set up ({listed}). {remedy}"
    return None


def differences_from_user(profile: Profile) -> list[str]:
    """List the ways in which a finished build differs from the user's own environment."""
    stamp = _read_stamp(profile)
    return stamp.departures if stamp else []


def set_up(profile: Profile, report_step: ReportStep) -> None:
    """Build a profile's environment, unless it is there and up to date."""
    folder = folder_of(profile)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{folder}.lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            report_step("Waiting for another set-up of the same profile")
            held = lock.acquire()
        with held:
            if problem(profile):
                _build(profile, folder, report_step)
    except OSError as error:
        raise UnusableError(
            f"Cannot build in {folder}: {error}. Set XDG_CACHE_HOME to a folder with room to write."
        ) from None


def _build(profile: Profile, folder: Path, report_step: ReportStep) -> None:
    inventory = _inventory()
    (folder / _STAMP).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    try:
        if profile.release:
            notes = other_release.build(profile.release, folder, report_step)
        else:
            notes = emulation.build(str(profile.emulates), folder, report_step)
    except BaseException:  # Whatever stopped it, Ctrl-C included, half a build is only wasted space.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / _STAMP).write_bytes(msgspec.json.encode(_Stamp(inventory, notes)))


def _read_stamp(profile: Profile) -> _Stamp | None:
    """Read a build's stamp. Returns None if it is missing, or was cut short."""
    try:
        return msgspec.json.decode((folder_of(profile) / _STAMP).read_bytes(), type=_Stamp)
    except (OSError, msgspec.DecodeError):
        return None


def _inventory() -> list[str]:
    """Return one line for Python and for each of the user's packages, which changes when that does."""
    lines = [f"python {mirror.format_version(mirror.OWN_PYTHON)}"]
    for name, package in sorted(packages().items()):
        # A project is reinstalled many times under one version, so its files count too.
        content = [item for item in package.files.items() if ".dist-info/" not in item[0]]
        digest = hashlib.sha256(repr(sorted(content)).encode()).hexdigest()[:12] if package.is_direct else ""
        lines.append(f"{name} {package.version} {digest}".strip())
    return lines


def _cache() -> Path:
    mirrored = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
    return platformdirs.user_cache_path("param-decomp-parity").absolute() / mirrored
