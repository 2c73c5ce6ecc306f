"""Loading sets of bugs, and running them with a printed row for each."""

import linecache
import runpy
import textwrap
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from . import Bug, RewriteBug
from .scoring import Outcome, Score, check, score, time_first_calls

SETS = Path(__file__).parent / "sets"
Groups = dict[str, list[Bug]]


def load_set(name: str) -> list[Bug]:
    """The bugs of the set with this name under `sets/`, or at this path."""
    files = (SETS / f"{name}.py", SETS / name / "__init__.py", Path(name) / "__init__.py", Path(name))
    file = next((file.resolve() for file in files if file.is_file()), None)
    if file is None:
        raise click.UsageError(f"{name!r} is neither a set in {SETS} nor the path of one.")
    bugs = runpy.run_path(str(file))["BUGS"]
    return [replace(bug, folder=file.parent) if isinstance(bug, RewriteBug) else bug for bug in bugs]


def full_name(bug: Bug) -> str:
    return f"{bug.program}/{bug.name}"


def group_by_program(bugs: Sequence[Bug]) -> Groups:
    """One job for each program, so that only one process builds its model."""
    groups: Groups = {}
    for bug in bugs:
        groups.setdefault(bug.program, []).append(bug)
    return groups


def score_group(groups: Groups, program: str, cost: bool, verbose: bool) -> list[Score]:
    scores = []
    for bug in groups[program]:
        try:
            scores.append(_score_bug(bug, cost, verbose))
        except Exception:
            # One crash should not cost the rest of a long run.
            click.echo(f"{full_name(bug):<48} {Outcome.ERROR.value}\n{traceback.format_exc()}")
            scores.append(Score(bug.kind, Outcome.ERROR))
    return scores


def _score_bug(bug: Bug, cost: bool, verbose: bool) -> Score:
    with bug.pair() as pair:
        first_calls = f"  first calls {time_first_calls(pair):5.1f} s" if cost else ""
        start = time.process_time()
        verdict, divergence = check(pair)
        seconds = time.process_time() - start
        result = score(bug.kind, pair, verdict, divergence)
        confirmed = "confirmed" if result.confirmed else "-"
        row = f"{full_name(bug):<48} {result.outcome.value:<10} {confirmed:<9} {seconds:6.1f} s{first_calls}"
        if verbose:
            lines = [f"line {n}: {linecache.getline(str(pair.file), n).strip()}" for n in pair.lines]
            row += "\n" + textwrap.indent("\n".join([*lines, str(divergence)]), "    ") + "\n"
    click.echo(row)
    return result


def check_labels(groups: Groups, program: str) -> list[bool]:
    """For each check, whether it passed without its bug or failed with it."""
    results = []
    for name, bug, planted in _label_checks(groups[program]):
        start = time.process_time()
        try:
            with bug.pair(planted) as pair:
                verdict, _ = check(pair)
        except Exception:
            verdict = "error"
            click.echo(traceback.format_exc(limit=-3))
        results.append(verdict == ("fail" if planted else "pass"))
        label = "ok" if results[-1] else "WRONG"
        click.echo(f"{name:<48} {verdict:<12} {label:<5} {time.process_time() - start:6.1f} s")
    return results


def _label_checks(bugs: Sequence[Bug]) -> Iterator[tuple[str, Bug, bool]]:
    seen = set()
    for bug in bugs:
        if bug.pair_key not in seen:
            seen.add(bug.pair_key)
            yield f"{bug.program} without a bug", bug, False
        yield full_name(bug), bug, True
