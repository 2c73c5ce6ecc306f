"""Try to prove every rewrite and every bug: `python -m benchmarks.proofs`."""

import functools
import sys

import click

from ..detection.jobs import gather, jobs_option
from ..detection.programs import FAMILIES
from .trials import Trial, family_trials, generated_trials, library_trials

_SETS = ("families", "libraries", "mutants")
# Caches are cleared after each batch.
_BATCH = 100


def totals(trials: list[Trial]) -> str:
    lines = ["| Pairs | Proved | Of | Largest chance | Longest, CPU s |", "|---|--:|--:|--:|--:|"]
    for name in dict.fromkeys(trial.group for trial in trials):
        group = [trial for trial in trials if trial.group == name]
        chances = [trial.proof.chance for trial in group if trial.proof.proved]
        largest, longest = f"{max(chances):.0e}" if chances else "", max(trial.seconds for trial in group)
        lines.append(f"| {name} | {len(chances)} | {len(group)} | {largest} | {longest:.1f} |")
    return "\n".join(lines)


@click.command()
@click.argument("sets", nargs=-1, type=click.Choice(_SETS))
@click.option("--dtype", "dtypes", multiple=True, default=["float32"], show_default=True, help="Of families.")
@click.option("--mutants", default=2000, type=click.IntRange(1), show_default=True, help="How many to draw.")
@click.option("--first-seed", default=0, type=click.IntRange(0), show_default=True, help="Seeds count up.")
@click.option("--rewrites", is_flag=True, help="Try a rewrite of each generated program too.")
@jobs_option
def main(
    sets: tuple[str, ...], dtypes: tuple[str, ...], mutants: int, first_seed: int, rewrites: bool, jobs: int
) -> None:
    """Print each rewrite that is not proved and each bug that is, then the totals.

    Exits with 1 if a bug that changes the formula is proved.
    """
    trials, sets = [], sets or _SETS
    if "families" in sets:
        trials += gather(functools.partial(family_trials, dtypes=dtypes), FAMILIES, jobs)
    if "libraries" in sets:
        from ..libraries.pairs import PAIRS  # They need the `bench` extra.

        trials += gather(library_trials, PAIRS, jobs)
    if "mutants" in sets:
        seeds = range(first_seed, first_seed + mutants)
        batches = [seeds[start : start + _BATCH] for start in range(0, mutants, _BATCH)]
        trials += gather(functools.partial(generated_trials, rewrites=rewrites), batches, jobs)
    for trial in trials:
        if trial.proof.proved == trial.is_bug:
            click.echo(f"{'BUG PROVED' if trial.is_bug else 'not proved'}: {trial}")
    click.echo(f"\n{totals(trials)}\n\nThe rewrites and bugs are model-labelled.")
    sys.exit(any(x.is_bug and x.proof.proved and "precision" not in x.group for x in trials))


if __name__ == "__main__":
    main()
