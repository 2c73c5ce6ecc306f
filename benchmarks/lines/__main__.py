"""Run the benchmark of named lines: `python -m benchmarks.lines SET...`."""

import functools
import os
import sys

import click

from benchmarks.detection.jobs import gather, jobs_option

from . import zoo
from .running import check_labels, full_name, group_by_program, load_set, score_group
from .scoring import Outcome, totals_table


@click.command()
@click.argument("sets", nargs=-1, required=True)
@click.option("-k", "substrings", multiple=True, help="Only bugs with one of these in `program/name`.")
@click.option("--kind", type=click.Choice(["zoo", "rewrites"]), help="Default: both.")
@click.option("--labels", is_flag=True, help="Only see that each pair passes, and fails with its bug.")
@click.option("--cost", is_flag=True, help="Also time a first call of both sides, with no cache on disk.")
@click.option("-v", "--verbose", is_flag=True, help="Print the faulty line and the divergence.")
@jobs_option
def main(
    sets: tuple[str, ...],
    substrings: tuple[str, ...],
    kind: str | None,
    labels: bool,
    cost: bool,
    verbose: bool,
    jobs: int,
) -> None:
    """Score the lines that failed checks name. Each of SETS is a name under `sets/`, or a path.

    Times are CPU seconds. Exits with 1 on a crash or a wrong label.
    """
    bugs = [bug for name in sets for bug in load_set(name) if kind in (None, bug.kind)]
    if substrings:
        bugs = [bug for bug in bugs if any(part in full_name(bug) for part in substrings)]
    if not bugs:
        raise click.UsageError("No bug matches these options.")
    if any(bug.kind == "zoo" for bug in bugs):
        # Here, so that the jobs do not race to install it.
        zoo.install()
    groups = group_by_program(bugs)
    if labels:
        os.environ["PARITY_LOCATE"] = "off"
        results = gather(functools.partial(check_labels, groups), groups, jobs)
        click.echo(f"\n{sum(results)} of {len(results)} verdicts are as labelled.")
        sys.exit(not all(results))
    if cost:
        os.environ["PARITY_CACHE"] = "off"
    scores = gather(functools.partial(score_group, groups, cost=cost, verbose=verbose), groups, jobs)
    click.echo(f"\n{totals_table(scores)}")
    sys.exit(any(score.outcome is Outcome.ERROR for score in scores))


if __name__ == "__main__":
    main()
