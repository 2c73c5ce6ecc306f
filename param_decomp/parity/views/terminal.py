"""What the terminal shows: work that is under way, a record of runs, and pytest's closing summary."""

import contextlib
import itertools
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import click

from ..reports.record import Check, ProfileRun
from ..reports.text import count_of, printable
from . import matrix

# A check that uses more of its tolerance than this is shown in yellow, since another machine may double it.
_COMFORTABLE = 0.5

# Enough to show where the margin is thin without burying pytest's own summary.
_CLOSEST_SHOWN = 5


@contextlib.contextmanager
def status_line(first: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that sets a status line.

    The line shows only on a terminal, and is erased afterwards.
    """
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        yield lambda text: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(soft_wrap=True).status(Text(first)) as status:
        yield lambda text: status.update(Text(printable(text)))


@contextlib.contextmanager
def profile_status_line() -> Iterator[Callable[[str, str], None]]:
    """Yield a function that shows a profile's state on a terminal.

    Within the context, SIGTERM acts like Ctrl-C.
    """
    states: dict[str, str] = {}

    def show(name: str, state: str) -> None:
        states[name] = state
        announce("   ".join(f"{name}: {state}" for name, state in dict(states).items() if state))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        announce = stack.enter_context(status_line(""))
        yield show


def output_printer(verbose: bool, is_one_of_several: bool) -> Callable[[str, str], None]:
    """Return a function to call with a profile's name and pytest's output, once its tests have ended."""
    start = time.monotonic()

    def print_output(name: str, output: str) -> None:
        if verbose:
            click.echo(printable(f"pytest under {name}:\n{output}"))
        elif is_one_of_several and not sys.stderr.isatty():
            # A CI log has no progress line, and an emulated profile takes minutes.
            click.echo(f"{name} has finished, {time.monotonic() - start:.0f} s into the run", err=True)

    return print_output


def print_step(profile: str, step: str) -> None:
    """Print one step of a profile's set-up."""
    click.echo(f"{profile}: {step}...", file=sys.stderr)


def print_runs(runs: Sequence[ProfileRun]) -> None:
    """Print the failures, the matrix, each profile's state and the verdict."""
    _print_failures(runs)
    _print_matrix(runs)
    for (kind, text), checks in matrix.checks_by_remark(runs).items():
        click.secho(printable(f"{kind}: {text}").replace("\n", "\n  "), fg="yellow")
        click.echo(textwrap.indent(printable("\n".join(checks)), "    ") + "\n")
    for run in runs:
        _print_run(run, matrix.outcome(run))
    click.echo()
    for line in matrix.conclusion(runs):
        click.secho(printable(line), bold=True)


def print_readiness(run: ProfileRun, description: str) -> None:
    """Print whether a profile that was only probed can run here."""
    state = "ready" if run.status == "passed" else "cannot run"
    _print_run(run, f"{state} ({description})" if description else state)


def print_device(name: str, description: str) -> None:
    """Print a simulated device. It is always ready, since it needs nothing that `native` does not."""
    click.echo(
        f"{click.style(printable(name), bold=True)} (simulated): {printable(description or 'your own')}"
    )


def print_failed_command(profile: str, status: int) -> None:
    click.secho(printable(f"{profile}: the command exited with status {status}"), fg="red", bold=True)


def _print_run(run: ProfileRun, state: str) -> None:
    """Print a profile's name and state, and below them its platform, problem and notes."""
    colour = {"passed": "green", "not run": "yellow"}.get(run.status, "red")
    click.echo(
        f"{click.style(printable(matrix.profile_label(run)), fg=colour, bold=True)}: {printable(state)}"
    )
    details = [matrix.platform(run), run.problem, *(f"note: {note}" for note in run.notes)]
    for text in filter(None, details):
        click.echo(textwrap.indent(printable(text), "    "))


def _print_failures(runs: Sequence[ProfileRun]) -> None:
    """Print each failed test once, as it failed under the first profile."""
    failed: dict[str, dict[str, list[str]]] = {}
    for run in runs:
        for failure in run.failures:
            failed.setdefault(failure.test, {}).setdefault(matrix.profile_label(run), []).append(failure.text)
    for test, texts in failed.items():
        first, *others = texts
        also = f" (and under {', '.join(others)})" if others else ""
        click.secho(printable(f"FAILED {test} under {first}{also}"), fg="red", bold=True)
        click.echo(textwrap.indent(printable("\n".join(texts[first])), "    ") + "\n")


def _print_matrix(runs: Sequence[ProfileRun]) -> None:
    """Print the table of checks by profiles.

    The figures come first in each line, so that long names are never cut and never push them apart.
    """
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
            figures = [_format_cell(row.cells.get(name), width) for name, width in widths.items()]
            proved = ["(proved)"] if all(check.proved for check in row.cells.values()) else []
            click.echo("  ".join([*figures, test.ljust(longest), printable(row.label), *proved]))
    click.echo()


def _format_cell(check: Check | None, width: int) -> str:
    text = matrix.cell(check).rjust(width)
    if check is None or check.expected or matrix.is_unsimulated(check):
        return click.style(text, dim=True)
    if check.verdict != "pass":
        return click.style(text, fg="red", bold=True)
    return click.style(text, fg="yellow") if check.weakened or check.used > _COMFORTABLE else text


def summary_title(checks: Sequence[Check]) -> str:
    made = count_of(sum(check.count for check in checks if not matrix.is_unsimulated(check)), "check")
    # A suite may choose a device for some of its tests only.
    names = {check.simulated for check in checks if not check.unsimulated}
    devices = ", ".join(sorted(names)) if all(names) else ""
    if devices:
        made += f" on a simulated {devices}"
    return printable(f"parity: {made}, closest to their limit first")


def summary_lines(checks: Sequence[Check]) -> list[str]:
    """Return pytest's closing lines: the checks closest to their limit, and the reasons for weaker rules."""
    ranked = sorted(
        checks, key=lambda check: (check.verdict == "pass", -check.used, not check.has_tolerance, check.test)
    )
    closest = [check for check in ranked if not matrix.is_unsimulated(check)][:_CLOSEST_SHOWN]
    shown = [_summary_line(check) + ("  (weakened)" if check.weakened else "") for check in closest]
    by_remark: dict[str, list[str]] = {}
    for check in ranked:
        for kind, text in matrix.remarks(check):
            if kind != "warning":  # pytest lists those itself.
                by_remark.setdefault(f"{kind}: {text}", []).append(_summary_line(check))
        if check.looser > 1:
            by_remark.setdefault("held to a looser limit than on a CPU:", []).append(_summary_line(check))
    for remark, lines in by_remark.items():
        shown += [remark, *lines[:_CLOSEST_SHOWN]]
        if rest := lines[_CLOSEST_SHOWN:]:
            shown.append(f"{'':>12}  and {len(rest)} more")
    return [printable(line) for line in shown]


def _summary_line(check: Check) -> str:
    share = f"{check.used:.1%}" if check.verdict == "pass" and check.has_tolerance else check.verdict
    share = matrix.ABSENT if matrix.is_unsimulated(check) else share
    what = check.name or (f"line {check.line}" if check.line else "")
    details = ["proved"] if check.proved else []
    if check.simulated:
        details.append(f"simulated {check.simulated}")
    if check.looser > 1:
        details.append(f"limit {matrix.format_multiple(check.looser)} the CPU's")
    line = f"{share:>12}  {check.test}  {what}".rstrip()
    return f"{line}  ({', '.join(details)})" if details else line
