"""Pin files that no generator claims."""

import contextlib
import dataclasses
import os
from pathlib import Path

from ..errors import PinError
from ..files.archive import unpacking
from ..files.disk import reading
from ..files.pin_format import MANIFEST
from .discovery import Found
from .patterns import module_of


@dataclasses.dataclass(frozen=True)
class Unclaimed:
    """`is_orphan` unless the pin's module still exists but was not imported, so that nothing is known.

    `reader` is a module that seems to check the file with `frozen`, where it lies.
    """

    name: str
    file: Path
    is_orphan: bool
    reader: Path | None


def unclaimed(found: Found) -> list[Unclaimed]:
    """Only real pins in real folders: never another file, and nothing behind a symbolic link."""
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
                    Unclaimed(f"{file.parent.name}/{file.stem}", file, is_orphan, _reader(file, found))
                )
    return pins


def _reader(file: Path, found: Found) -> Path | None:
    signs = (b"frozen(", os.fsencode(file.parent.name), os.fsencode(file.name))
    for module in sorted(found.imported):
        with contextlib.suppress(OSError):
            source = module.read_bytes()
            if all(sign in source for sign in signs):
                return module
    return None


def _is_pin(file: Path) -> bool:
    try:
        with reading(file, "") as (stream, size), unpacking(stream, size) as archive:
            return MANIFEST in archive.namelist()
    except PinError:
        return False
