"""A record on the terminal: the failures, the matrix, each profile's state and the verdict."""

import itertools
import textwrap
from collections.abc import Sequence

import click

from ..reports.record import Check, ProfileRun
from . import matrix
from .terminal import printable

# A check that uses more of its tolerance than this is shown in yellow, since another machine may double it.
_COMFORTABLE = 0.5


def print_all(runs: Sequence[ProfileRun]) -> None:
    _print_failures(runs)
    _print_matrix(runs)
    for reason, checks in matrix.weakened(runs).items():
        click.secho(printable(f"weakened: {reason}"), fg="yellow")
        click.echo(textwrap.indent(printable("\n".join(checks)), "    ") + "\n")
    for run in runs:
        _print_run(run, matrix.outcome(run))
    click.echo()
    for line in matrix.conclusion(runs):
        click.secho(printable(line), bold=True)


def print_readiness(run: ProfileRun, description: str) -> None:
    """Whether a profile that was only probed can run here."""
    state = "ready" if run.status == "passed" else "cannot run"
    _print_run(run, f"{state} ({description})" if description else state)


def print_failed_command(profile: str, status: int) -> None:
    click.secho(printable(f"{profile}: the command exited with status {status}"), fg="red", bold=True)


def _print_run(run: ProfileRun, state: str) -> None:
    """A profile's name and state, and below them whatever else there is to say of it."""
    colour = {"passed": "green", "not run": "yellow"}.get(run.status, "red")
    click.echo(f"{click.style(printable(run.profile), fg=colour, bold=True)}: {printable(state)}")
    details = [matrix.platform(run), run.problem, *(f"note: {note}" for note in run.notes)]
    for text in filter(None, details):
        click.echo(textwrap.indent(printable(text), "    "))


def _print_failures(runs: Sequence[ProfileRun]) -> None:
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


def _print_matrix(runs: Sequence[ProfileRun]) -> None:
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
    for file, group in itertools.groupby(rows, lambda row: row.file):
        click.echo()
        click.secho(
            "  ".join([*(headings[n].rjust(w) for n, w in widths.items()), printable(file)]), bold=True
        )
        members = [(printable(row.function), row) for row in group]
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
    return click.style(text, fg="yellow") if check.weakened or check.used > _COMFORTABLE else text
