"""Run the libraries benchmark: `python -m benchmarks.libraries`."""

import functools
import sys

import click

from ..detection.jobs import gather, jobs_option
from .pair import totals
from .pairs import PAIRS
from .scoring import check_labels, score

_DTYPES = ("float32", "bfloat16")


@click.command()
@click.option("--pair", "names", multiple=True, type=click.Choice(list(PAIRS)), help="Default: all.")
@click.option(
    "--dtype", "dtypes", multiple=True, type=click.Choice(_DTYPES), default=_DTYPES, help="Default: both."
)
@click.option("--labels-only", is_flag=True, help="Check the labels with NumPy, and do not run parity.")
@jobs_option
def main(names: tuple[str, ...], dtypes: tuple[str, ...], labels_only: bool, jobs: int) -> None:
    """Print a line for each check, then the totals. Exits with 1 on a false alarm or a crash."""
    if labels_only:
        sys.exit(not all(gather(functools.partial(check_labels, dtypes=dtypes), names or PAIRS, jobs)))
    trials = gather(functools.partial(score, dtypes=dtypes), names or PAIRS, jobs)
    click.echo(
        f"\n{totals(trials)}\n\nThe rewrites and their bugs are model-labelled. Inconclusive counts as a "
        "false alarm on a correct rewrite, and as a miss on a bug. Lines are counted for the caught bugs."
    )
    sys.exit(any(t.verdict == "crash" or (not t.is_bug and t.verdict != "pass") for t in trials))


if __name__ == "__main__":
    main()
