"""The work on one pair, which prints each result as it comes."""

import itertools
from collections.abc import Sequence

import click

from .pair import AGREEMENT, Trial, difference, trial
from .pairs import PAIRS


def score(name: str, dtypes: Sequence[str]) -> list[Trial]:
    trials = []
    for dtype, is_bug in itertools.product(dtypes, (False, True)):
        trials.append(trial(PAIRS[name], dtype, is_bug))
        click.echo(trials[-1])
    return trials


def check_labels(name: str, dtypes: Sequence[str]) -> list[bool]:
    """Whether the rewrite agrees and its bug does not. bfloat16 is too coarse to tell, and is only shown."""
    held = []
    for dtype in dtypes:
        correct, buggy = (difference(PAIRS[name], dtype, is_bug) for is_bug in (False, True))
        held.append(dtype != "float32" or correct <= AGREEMENT < buggy)
        click.echo(
            f"{name:26} {dtype:8} correct {correct:.1e}  bug {buggy:.1e}{'' if held[-1] else '  WRONG LABEL'}"
        )
    return held
