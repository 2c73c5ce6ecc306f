"""Any command under a profile, for `parity profiles --run`."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..errors import UnusableError
from .launch import launch
from .table import Profile

_MODULES = {"parity": "param_decomp.parity", "pytest": "pytest"}


def run_command(profile: Profile, words: Sequence[str], root: Path) -> int:
    """Run a command in the foreground, and return its exit status."""
    how, (program, *arguments) = launch(profile, root), words
    if program in _MODULES:
        words = how.module(_MODULES[program], *arguments)
    elif program in ("python", "python3"):
        words = [how.python, *arguments]
    elif profile.is_built:
        raise UnusableError(
            f"{program} would not use the Python of {profile.name}. Start with parity, pytest or python."
        )
    try:
        return subprocess.run(how.wrapped(words), env=how.environment.whole()).returncode
    except OSError as error:
        raise UnusableError(f"Cannot start {program}: {error.strerror}.") from None
