"""`parity merge`: one matrix from the reports of several machines."""

from pathlib import Path

import click

from ..reports import record
from . import outputs


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@outputs.file_options
def command(files: tuple[Path, ...], json_file: Path | None, html_file: Path | None) -> None:
    """Join reports that `parity check --json` wrote into one matrix.

    Each column is named after its file and its profile. The exit status is that of the worst report.
    """
    outputs.finish(record.merged(files), json_file, html_file)
