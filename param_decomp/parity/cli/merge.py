"""`parity merge`: one matrix from the reports of several machines."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import click

from ..errors import UnusableError
from ..reports import record
from . import results as reporting


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@reporting.file_options
def command(files: tuple[Path, ...], json_file: Path | None, html_file: Path | None) -> None:
    """Join reports that `parity check --json` wrote into one matrix.

    Each column is named after its file and its profile. The exit status is that of the worst report.
    """
    runs = [
        dataclasses.replace(run, profile=f"{label}/{run.profile}" if label else run.profile)
        for file, label in zip(files, _labels(files), strict=True)
        for run in record.read(file)
    ]
    names = [run.profile for run in runs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UnusableError(f"Two columns would be named {repeated!r}. Give each file once, by its own name.")
    reporting.finish(runs, json_file, html_file)


def _labels(files: Sequence[Path]) -> list[str]:
    """The parts in which the paths differ, so that both arm.json and arm/report.json give "arm"."""
    paths = [[*Path(os.path.abspath(file)).parent.parts, file.stem] for file in files]
    shared = set.intersection(*map(set, paths))
    return ["/".join(part for part in parts if part not in shared) for parts in paths]
