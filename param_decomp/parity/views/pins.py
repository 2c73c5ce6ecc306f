"""What `parity regen`, `parity audit` and `parity show` print."""

import collections
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from ..diagnosis.audit import LineAudit
from ..files.arrays import read_arrays
from ..files.description import describe_arrays, describe_pin
from ..regen.discovery import Discovery
from ..regen.outcomes import EXIT_STATUS, PinOutcome, no_generators, seen_lines
from ..reports.paths import display_path
from ..reports.text import printable

_ADVICE = {
    "missing": "Run `parity regen` to write the missing pins.",
    "rearranged": "Run `parity regen` to carry the rearranged pins over.",
    "carried": "A carried pin holds the new layout, so take any convert= for the old one out of its checks.",
    "moved": "Moved pins were left as they are. If a change is intended, run `parity regen NAME --accept`.",
    "orphan": "If an orphan's generator was renamed, move the file to the new name. If it was deleted, move "
    "the file out of pins/ and check it with parity.frozen, or remove it with --prune.",
}


def print_regeneration(reached: Iterable[PinOutcome], found: Discovery, check: bool) -> list[PinOutcome]:
    """Print each outcome as it is reached, then the totals and what to do next. Returns the outcomes."""
    outcomes = []
    for outcome in reached:
        outcomes.append(outcome)
        if outcome.status != "current":
            click.echo(_format_outcome(outcome), file=sys.stdout)  # Above the line of progress.
    counts = collections.Counter[str](outcome.status for outcome in outcomes)
    if counts:
        _print_lines(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    for status in filter(counts.get, _ADVICE):
        _print_lines(_ADVICE[status])
    if not check and (note := no_generators(found)):  # Under --check it is an error.
        _print_lines(note)
    return outcomes


def print_audit(reached: Iterable[PinOutcome]) -> list[PinOutcome]:
    """Print each pin's lines as they are reached, then those that no pin sees. Returns the outcomes."""
    outcomes = []
    for outcome in reached:
        outcomes.append(outcome)
        if outcome.status == "audited":
            blind = sum(line.is_blind for line in outcome.lines)
            _print_lines(
                f"{outcome.name}: blind to {blind} of {len(outcome.lines)} lines", map(_row, outcome.lines)
            )
        else:
            _print_lines(f"{outcome.name}: not audited", outcome.details or [outcome.headline])
    seen = seen_lines(outcomes)
    if unseen := [line for line, is_seen in seen.items() if not is_seen]:
        advice = "Change the generators' inputs so that these lines matter to the outputs."
        _print_lines(f"No pin sees {len(unseen)} of {len(seen)} lines. {advice}", unseen)
    elif seen:
        _print_lines(
            f"Each of {len(seen)} lines is seen by a pin." if len(seen) > 1 else "A pin sees the one line."
        )
    return outcomes


def print_files(files: Sequence[Path]) -> None:
    """Print what each pin or array file holds, under its path if there are several."""
    for file in files:
        contents = read_arrays(file)
        text = describe_pin(contents.record) if contents.record else describe_arrays(contents.arrays)
        click.echo(printable(f"{display_path(file)}\n{text}\n" if len(files) > 1 else text))


def _format_outcome(outcome: PinOutcome) -> str:
    colour = {1: "yellow", 2: "red"}.get(EXIT_STATUS.get(outcome.status, 0))
    headline = f"{outcome.name}: {outcome.headline}" if outcome.headline else outcome.name
    lines = [headline, *(textwrap.indent(detail, "    ") for detail in outcome.details)]
    return f"{click.style(f'{outcome.status:<9}', fg=colour, bold=True)} " + printable("\n".join(lines))


def _row(line: LineAudit) -> str:
    if not line.is_blind:
        return f"seen   {line.source.position}  {line.smallest}"
    finding = "; ".join(line.idle) if line.smallest else "no fault is caught"
    return f"BLIND  {line.source.position}  {finding}\n         {line.source.text}"


def _print_lines(headline: str, details: Iterable[str] = ()) -> None:
    """Print above the line of progress, which has replaced `sys.stdout` for as long as it shows."""
    lines = [headline, *(textwrap.indent(detail, "  ") for detail in details)]
    click.echo(printable("\n".join(lines).rstrip()), file=sys.stdout)
