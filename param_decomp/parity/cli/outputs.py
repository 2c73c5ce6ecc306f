"""What `parity check` and `parity merge` share: the `--json` and `--html` options, and the exit status."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ..errors import UnusableError
from ..reports import record
from ..reports.record import ProfileRun
from ..views import page, results


def file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--json` and `--html`."""
    for name, purpose in (("html", "one self-contained page"), ("json", "the record of what ran")):
        command = click.option(
            f"--{name}",
            f"{name}_file",
            type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
            callback=_writable,
            help=f"Write {purpose} to this file.",
        )(command)
    return command


def finish(runs: Sequence[ProfileRun], json_file: Path | None, html_file: Path | None) -> NoReturn:
    """Print the runs, write the files, and exit with their status."""
    results.print_all(runs)
    for file, view in ((json_file, record.to_json), (html_file, page.render)):
        if file:
            try:
                file.write_text(view(runs) + "\n", "utf-8", errors="backslashreplace")
            except OSError as error:
                raise UnusableError(f"Cannot write {file}: {error.strerror}.") from None
    raise click.exceptions.Exit(record.exit_status(runs))


def _writable(_context: click.Context, _option: Any, file: Path | None) -> Path | None:
    """Refuse a file that cannot be written now, rather than after the tests have run."""
    if file is not None and not file.exists():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.BadParameter(f"cannot make the folder {file.parent}: {error.strerror}.") from None
        if not os.access(file.parent, os.W_OK):
            raise click.BadParameter(f"cannot write in {file.parent}.")
    return file
