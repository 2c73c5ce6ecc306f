"""How `parity check` and `parity merge` end: failures and the matrix on the terminal, then the files."""

import os
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ..errors import UnusableError
from ..reports import record
from ..reports.record import Check, Run
from ..views import matrix, page
from ..views.terminal import printable

# The share of its tolerance that a portable check should stay under.
_COMFORTABLE = 0.5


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


def finish(runs: Sequence[Run], json_file: Path | None, html_file: Path | None) -> NoReturn:
    """Print the runs, write the files, and exit with their status."""
    _print_failures(runs)
    _print_matrix(runs)
    for run in runs:
        print_run(run, matrix.outcome(run))
    click.echo()
    for line in matrix.conclusion(runs):
        click.secho(printable(line), bold=True)
    for file, view in ((json_file, record.to_json), (html_file, page.render)):
        if file:
            try:
                file.write_text(view(runs) + "\n", "utf-8", errors="backslashreplace")
            except OSError as error:
                raise UnusableError(f"Cannot write {file}: {error.strerror}.") from None
    raise click.exceptions.Exit(record.exit_status(runs))


def print_run(run: Run, state: str) -> None:
    """A profile's name and state, and below them whatever else there is to say of it."""
    colour = {"passed": "green", "not run": "yellow"}.get(run.status, "red")
    click.echo(f"{click.style(printable(run.profile), fg=colour, bold=True)}: {printable(state)}")
    details = [matrix.platform(run), run.problem, *(f"note: {note}" for note in run.notes)]
    for text in filter(None, details):
        click.echo(textwrap.indent(printable(text), "    "))


def _print_failures(runs: Sequence[Run]) -> None:
    """Each failed test once, as it failed under the first profile."""
    failed: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for failure in run.failures:
            failed.setdefault(failure.test, {}).setdefault(run.profile, []).append(failure.text)
    for test, texts in failed.items():
        first, *others = texts
        also = f" (and under {', '.join(others)})" if others else ""
        click.secho(printable(f"FAILED {test} under {first}{also}"), fg="red", bold=True)
        click.echo(textwrap.indent(printable("\n".join(texts[first])), "    ") + "\n")


def _print_matrix(runs: Sequence[Run]) -> None:
    """The figures come first in each line, so that long names are never cut and never push them apart."""
    rows, columns = matrix.rows(runs), matrix.columns(runs)
    if not rows:
        return
    headings = {run.profile: printable(matrix.heading(run)) for run in columns}
    widths = {
        name: max(len(heading), *(len(matrix.cell(row.cells.get(name))) for row in rows))
        for name, heading in headings.items()
    }
    click.echo("Share of its tolerance that each check used")
    for file in dict.fromkeys(row.test.partition("::")[0] for row in rows):
        click.echo()
        click.secho(
            "  ".join([*(headings[n].rjust(w) for n, w in widths.items()), printable(file)]), bold=True
        )
        members = [
            (printable(r.test.partition("::")[2]), r) for r in rows if r.test.partition("::")[0] == file
        ]
        longest = max(len(test) for test, _ in members)
        for test, row in members:
            figures = [_styled(row.cells.get(name), width) for name, width in widths.items()]
            click.echo("  ".join([*figures, test.ljust(longest), printable(row.label)]))
    click.echo()


def _styled(check: Check | None, width: int) -> str:
    text = matrix.cell(check).rjust(width)
    if check is None or check.expected:
        return click.style(text, dim=True)
    if check.verdict != "pass":
        return click.style(text, fg="red", bold=True)
    return click.style(text, fg="yellow") if check.share > _COMFORTABLE else text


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
