"""`parity show`: a pin's leaves, noise and provenance."""

import contextlib
import os
from pathlib import Path

import click

from ..errors import PinError, UnusableError
from ..settings import settings
from ..views.terminal import printable

_SUFFIXES = (".npz", ".npy", ".safetensors")


@click.command("show")
@click.argument("target", metavar="NAME_OR_FILE")
def command(target: str) -> None:
    """Print a pin's leaves, noise and provenance, or the arrays in a file.

    The text depends on the file's content alone, so it can serve as git's textconv.
    """
    is_file = os.path.isfile(target) or os.path.isabs(target) or target.endswith(_SUFFIXES)
    files = [Path(target)] if is_file else _files_named(target)
    from ..files.arrays import read_arrays
    from ..files.description import describe_arrays, describe_pin
    from ..files.disk import shown

    for file in files:
        contents = read_arrays(file)
        text = describe_pin(contents.record) if contents.record else describe_arrays(contents.arrays)
        click.echo(printable(f"{shown(file)}\n{text}\n" if len(files) > 1 else text))


def _files_named(pattern: str) -> list[Path]:
    from ..regen.discovery import discover

    project = settings()
    with contextlib.chdir(project.root):
        found = discover(project)
    from ..files.disk import regen_command, shown
    from ..regen.failures import explanation
    from ..regen.selection import select

    selection = select(found, [pattern])
    pins, strays = selection.pins, selection.unclaimed
    if not pins and not strays:
        file, error = next(iter(selection.errors.items()))
        raise UnusableError(
            f"No pin matches {pattern!r}, perhaps because {shown(file)} could not be imported. "
            f"Give the path of the pin's file instead.\n{explanation(error)}"
        )
    for pin in pins:
        if not os.path.lexists(pin.file):
            raise PinError(f"The pin {pin.name} is missing. Write it with {regen_command(pin.name)}.")
    return [pin.file for pin in pins] + [stray.file for stray in strays]
