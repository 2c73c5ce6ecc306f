"""The cached Python environments of emulated and `jax==` profiles.

A build counts only once its stamp exists, and the stamp is written last. It lists the user's packages as
they were, so that a build which no longer mirrors them is known to be out of date.
"""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import filelock
import platformdirs

from ...errors import UnusableError
from ..table import Profile, of_jax
from . import emulation, inventory, other_jax
from .tools import Say

_STAMP = "complete.json"


def folder_of(profile: Profile) -> Path:
    """Where a profile's build is kept. Each of the user's environments has builds of its own."""
    return _cache() / (profile.emulates or f"jax-{profile.jax}")


def python_of(profile: Profile) -> Path:
    """The interpreter of a profile's build."""
    return folder_of(profile) / "env" / "bin" / "python"


def cached_versions() -> list[Profile]:
    """The `jax==` profiles that have been built, whether or not they are up to date."""
    stamps = sorted(_cache().glob(f"jax-*/{_STAMP}"))
    return [of_jax(stamp.parent.name.removeprefix("jax-")) for stamp in stamps]


def problem(profile: Profile) -> str | None:
    """Why a profile's build cannot be used, and the remedy; None if it can."""
    remedy = f"Run `parity profiles --setup {profile.name}`."
    stamp = _read_stamp(profile)
    if stamp is None or not python_of(profile).exists():
        state = "Its set-up did not finish." if folder_of(profile).exists() else "It is not set up."
        return f"{state} {remedy}"
    if changed := sorted({line.split()[0] for line in set(stamp["packages"]) ^ set(inventory.summary())}):
        listed = ", ".join(changed[:3]) + ", ..." * (len(changed) > 3)
        return f"Your packages have changed since it was set up ({listed}). {remedy}"
    return None


def departures(profile: Profile) -> list[str]:
    """How a finished build differs from the user's own environment."""
    return (_read_stamp(profile) or {}).get("departures", [])


def set_up(profile: Profile, say: Say) -> None:
    """Build a profile's environment, unless it is there and up to date."""
    folder = folder_of(profile)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{folder}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say("Waiting for another set-up of the same profile")
            lock.acquire()
        try:
            if problem(profile):
                _build(profile, folder, say)
        finally:
            lock.release()
    except OSError as error:
        raise UnusableError(
            f"Cannot build in {folder}: {error}. Set XDG_CACHE_HOME to a folder with room to write."
        ) from None


def _build(profile: Profile, folder: Path, say: Say) -> None:
    packages = inventory.summary()
    (folder / _STAMP).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    try:
        if profile.emulates:
            notes = emulation.build(profile.emulates, folder, say)
        else:
            notes = other_jax.build(str(profile.jax), folder, say)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    draft = folder / f"{_STAMP}.draft"
    draft.write_text(json.dumps({"packages": packages, "departures": notes}))
    os.replace(draft, folder / _STAMP)


def _read_stamp(profile: Profile) -> dict[str, list[str]] | None:
    try:
        stamp = json.loads((folder_of(profile) / _STAMP).read_bytes())
        return {"packages": list(stamp["packages"]), "departures": list(stamp["departures"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _cache() -> Path:
    mirrored = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
    return platformdirs.user_cache_path("param-decomp-parity").absolute() / mirrored
