"""`python -m benchmarks.cost small` and `python -m benchmarks.cost large`."""

import functools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import click

from ..detection.jobs import gather, jobs_option
from . import large, small

_only = click.option("--only", "pattern", default="", help="Only the cases whose names match this.")


@click.group()
def main() -> None:
    """CPU time of `assert_parity` over that of the first calls of both programs, with nothing cached."""


@main.command("small")
@_only
@click.option("--dtype", "dtypes", multiple=True, default=("float32", "bfloat16"))
@click.option("--failures/--no-failures", default=True)
@jobs_option
def run_small(pattern: str, dtypes: tuple[str, ...], failures: bool, jobs: int) -> None:
    """The detection families and the library pairs. It needs the `bench` extra."""
    work = functools.partial(small.measure, dtypes=dtypes, with_failures=failures)
    click.echo(small.table(gather(work, [name for name in small.names() if re.search(pattern, name)], jobs)))


@main.command("large")
@_only
def run_large(pattern: str) -> None:
    """SmolLM2, a billion weights, and a network at ten times each size. It needs 16 GB."""
    click.echo("| Check | Verdict | First calls, s | Check, s | Ratio | First calls, GB | Check, GB |")
    click.echo("|---|---|" + "--:|" * 5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(large.row, [name for name in large.CASES if re.search(pattern, name)]):
            click.echo(line)


if __name__ == "__main__":
    main()
