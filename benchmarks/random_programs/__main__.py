"""Run parity on random programs: `python -m benchmarks.random_programs`."""

import functools
import sys

import click

from ..detection.jobs import gather, jobs_option
from .scoring import score, totals

# Caches are cleared after each batch, and programs in one batch share the compiling of their operations.
_BATCH = 20


@click.command()
@click.option("--programs", default=60, type=click.IntRange(1), show_default=True, help="How many to draw.")
@click.option("--first-seed", default=0, type=click.IntRange(0), show_default=True, help="Seeds count up.")
@click.option("--numpy-reference", is_flag=True, help="Compare with NumPy float64, rounded at the end.")
@jobs_option
def main(programs: int, first_seed: int, numpy_reference: bool, jobs: int) -> None:
    """Print each wrong verdict, then the totals. Exits with 1 on a false alarm or a miss."""
    seeds = range(first_seed, first_seed + programs)
    size = min(_BATCH, -(-programs // jobs))
    batches = [seeds[start : start + size] for start in range(0, programs, size)]
    trials = gather(functools.partial(score, numpy_reference=numpy_reference), batches, jobs)
    wrong = [trial for trial in trials if trial.problem]
    for trial in wrong:
        click.echo(f"{trial}\n")
    click.echo(
        f"{totals(trials)}\n\nThe rewrites and mutations are model-labelled, and checked in NumPy float64. "
        "Inconclusive counts as a false alarm on a rewrite, and as a miss on a mutation. A leaf counts as "
        "weakened if its check was."
    )
    if numpy_reference:
        click.echo(
            "A leaf computed in half precision and returned in a finer dtype is less precise than this "
            "reference, so a failure in those rows is not by itself a fault of parity."
        )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
