"""What the names given to a command select: pins, files that no generator claims, and failed modules.

A pattern is a glob over names of the form `module/generator-value`, or the path of a pin or its module.
"""

import contextlib
import dataclasses
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import PinError, UnusableError
from ..files.disk import open_file, regen_command
from ..files.npz import open_archive
from ..files.pin_format import MANIFEST
from ..pins.pin import Pin
from ..reports.paths import display_path
from ..settings import suggestion
from .discovery import Discovery, files_in, format_user_error


@dataclasses.dataclass(frozen=True)
class UnclaimedPin:
    """A pin's file that no generator claims.

    It is an orphan unless its module exists but was not imported, in which case nothing is known.
    `reader` is a module that seems to check the file with `frozen`, where it lies.
    """

    name: str
    file: Path
    is_orphan: bool
    reader: Path | None


@dataclasses.dataclass(frozen=True)
class Selection:
    """What some patterns match. `errors` are the failed imports that may hide a pin which they ask for."""

    pins: list[Pin]
    unclaimed: list[UnclaimedPin]
    errors: dict[Path, BaseException]


def select(found: Discovery, patterns: Sequence[str], *, with_unclaimed: bool = True) -> Selection:
    """Return what the patterns match, or everything if there are none. Each pattern must match something."""
    unclaimed = _find_unclaimed(found) if with_unclaimed else []

    def select_by(globs: Sequence[str]) -> Selection:
        return Selection(
            [pin for pin in found.pins if _is_selected(pin.name, pin.file, globs)],
            [stray for stray in unclaimed if _is_selected(stray.name, stray.file, globs)],
            {file: error for file, error in found.errors.items() if _may_hide(file, error, globs)},
        )

    for pattern in patterns:
        if select_by([pattern]) == Selection([], [], {}):
            names = [pin.name for pin in found.pins]
            hint = suggestion(pattern, names) if names else "No generator was found in this project."
            raise UnusableError(f"No pin matches {pattern!r}. {hint}")
    return select_by(patterns)


def files_named(found: Discovery, pattern: str) -> list[Path]:
    """Return the files of the pins that a pattern matches, each of which must have been written."""
    selection = select(found, [pattern])
    if not selection.pins and not selection.unclaimed:
        file, error = next(iter(selection.errors.items()))
        raise UnusableError(
            f"No pin matches {pattern!r}, perhaps because {display_path(file)} could not be imported. "
            f"Give the path of the pin's file instead.\n{format_user_error(error)}"
        )
    for pin in selection.pins:
        if not os.path.lexists(pin.file):
            raise PinError(f"The pin {pin.name} is missing. Write it with {regen_command(pin.name)}.")
    return [pin.file for pin in selection.pins] + [stray.file for stray in selection.unclaimed]


def resolve_paths(patterns: Sequence[str], folder: Path) -> list[str]:
    """Return the patterns, with those that are paths from `folder` made absolute."""
    return [
        str((folder / p).resolve()) if p.endswith((".py", ".npz")) and os.path.isfile(folder / p) else p
        for p in patterns
    ]


def module_of(file: Path) -> Path:
    """Return the module that a file under `pins/` belongs to."""
    return file.parents[2] / f"{file.parent.name}.py"


def is_named(name: str, patterns: Sequence[str]) -> bool:
    """Return whether any glob matches the name, its generator, or its module."""
    module, _, stem = name.partition("/")
    generator = stem.partition("-")[0]
    spellings = (name, f"{module}/{generator}", module, stem, generator)
    return any(fnmatch.fnmatchcase(s, pattern) for s in spellings for pattern in patterns)


def _is_selected(name: str, file: Path, patterns: Sequence[str]) -> bool:
    """Return whether a pattern names the pin, or is the path of its file or module.

    No pattern selects every pin.
    """
    paths = (str(file), str(module_of(file)))
    return not patterns or is_named(name, patterns) or any(pattern in paths for pattern in patterns)


def _may_hide(file: Path, error: BaseException, patterns: Sequence[str]) -> bool:
    """Return whether a failed import could have defined a pin that the patterns ask for."""
    is_shared = file.name == "conftest.py" or file.is_dir()
    return is_shared or any(_may_select(path.stem, patterns) for path in {file, *files_in(error)})


def _may_select(module: str, patterns: Sequence[str]) -> bool:
    """Return whether the patterns could match a pin of a module whose generators are not known."""
    return not patterns or any(
        "/" not in p or os.path.isabs(p) or fnmatch.fnmatchcase(module, p.partition("/")[0]) for p in patterns
    )


def _find_unclaimed(found: Discovery) -> list[UnclaimedPin]:
    """Find the pins that no generator claims.

    Only real pins in real folders count, and nothing behind a symbolic link.
    """
    # On macOS and Windows a generator whose name changed case still opens the old file.
    claimed = {str(pin.file).casefold() for pin in found.pins}
    pins = []
    for folder in sorted(found.folders):
        for file in sorted((folder / "pins").glob("*/*.npz")):
            module = module_of(file)
            if str(file).casefold() in claimed or module in found.errors:
                continue
            if file.resolve() == file and _is_pin(file):
                is_orphan = module in found.imported or not module.exists()
                pins.append(
                    UnclaimedPin(f"{file.parent.name}/{file.stem}", file, is_orphan, _reader(file, found))
                )
    return pins


def _reader(file: Path, found: Discovery) -> Path | None:
    signs = (b"frozen(", os.fsencode(file.parent.name), os.fsencode(file.name))
    for module in sorted(found.imported):
        with contextlib.suppress(OSError):
            source = module.read_bytes()
            if all(sign in source for sign in signs):
                return module
    return None


def _is_pin(file: Path) -> bool:
    try:
        with open_file(file, "") as (stream, size), open_archive(stream, size) as archive:
            return MANIFEST in archive.namelist()
    except PinError:
        return False
