"""Running the programs that a set-up needs (apt, pip, uv) under supervision."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ...errors import UnusableError
from ...processes.child import Child

# Reports one step of a set-up to the user.
Say = Callable[[str], None]

# Enough for a gigabyte over a slow line.
_SECONDS = 3600.0


def run(
    *command: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    seconds: float = _SECONDS,
) -> str:
    """Run a program to its end and return what it printed. A failure is an `UnusableError`."""
    name = Path(command[0]).name
    try:
        child = Child([str(word) for word in command], {**os.environ, **(env or {})}, cwd)
    except OSError as error:
        raise UnusableError(f"Cannot start {command[0]}: {error.strerror}.") from None
    with child:
        for _ in child.follow(seconds):
            pass
        if child.status is None:
            raise UnusableError(f"{name} did not finish in {seconds:g} s.")
        if child.status:
            raise UnusableError(f"{name} {child.death()}")
        return child.output()


def find(name: str) -> str | None:
    """A program on PATH, or beside this interpreter, whose environment need not be activated."""
    return shutil.which(name) or shutil.which(name, path=str(Path(sys.executable).parent))
