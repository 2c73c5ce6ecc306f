"""Running the programs that a set-up needs, uv and apt, under supervision."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from uv import find_uv_bin

from ...errors import UnusableError
from ...processes.child import Child

# Reports one step of a set-up to the user.
Say = Callable[[str], None]

# Enough for a gigabyte over a slow line.
_SECONDS = 3600.0


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run a program to its end and return what it printed. A failure is an `UnusableError`."""
    name = Path(command[0]).name
    try:
        child = Child([str(word) for word in command], {**os.environ, **(env or {})})
    except OSError as error:
        raise UnusableError(f"Cannot start {command[0]}: {error.strerror}.") from None
    with child:
        for _ in child.follow(_SECONDS):
            pass
        if child.status is None:
            raise UnusableError(f"{name} did not finish in {_SECONDS:g} s.")
        if child.status:
            raise UnusableError(f"{name} {child.death()}")
        return child.output()


def uv(*arguments: str | Path) -> None:
    """Run the uv that is installed with this package. It reads the user's own uv configuration."""
    try:
        program = find_uv_bin()
    except FileNotFoundError:
        raise UnusableError("The uv package has lost its program. Install uv again.") from None
    run(program, "--quiet", *arguments)
