"""Pin files that no generator claims."""

import dataclasses
from pathlib import Path

from ..errors import PinError
from .archive import unpacking
from .discovery import Found
from .files import reading
from .format import MANIFEST


@dataclasses.dataclass(frozen=True)
class Unclaimed:
    """`is_orphan` unless the pin's module still exists but was not imported, so that nothing is known."""

    name: str
    file: Path
    is_orphan: bool


def unclaimed(found: Found) -> list[Unclaimed]:
    """Only real pins in real folders: never another file, and nothing behind a symbolic link."""
    # On macOS and Windows a generator whose name changed case still opens the old file.
    claimed = {str(pin.file).casefold() for pin in found.pins}
    pins = []
    for folder in sorted(found.folders):
        for file in sorted((folder / "pins").glob("*/*.npz")):
            module = folder / f"{file.parent.name}.py"
            if str(file).casefold() in claimed or module in found.errors:
                continue
            if file.resolve() == file and _is_pin(file):
                is_orphan = module in found.imported or not module.exists()
                pins.append(Unclaimed(f"{file.parent.name}/{file.stem}", file, is_orphan))
    return pins


def _is_pin(file: Path) -> bool:
    try:
        with reading(file, "") as (stream, size), unpacking(stream, size) as archive:
            return MANIFEST in archive.namelist()
    except PinError:
        return False
