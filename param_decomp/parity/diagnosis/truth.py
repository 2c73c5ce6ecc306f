"""Which side of a mismatch is nearer the truth, as a float64 run tells it."""

from typing import Any

import numpy as np

from ..comparison.host import widened
from ..comparison.trees import Path
from ..noise.estimate import rms
from ..noise.wide import in_float64
from ..programs.program import Program


def nearer_the_truth(
    path: Path, actual: np.ndarray, expected: np.ndarray, candidate: Program | None, reference: Program | None
) -> str | None:
    """A sentence on one leaf; None where neither program can run in float64."""
    ours, theirs = (_exact(program, path, expected.shape) for program in (candidate, reference))
    truth, program = (theirs, reference) if theirs is not None else (ours, candidate)
    if truth is None or program is None:
        return None
    off = {"candidate": _distance(actual, truth), "reference": _distance(expected, truth)}
    nearer = min(off, key=off.__getitem__)
    verdict = (
        f"the {nearer} is nearer the truth" if max(off.values()) > 2 * off[nearer] else "neither is nearer"
    )
    sentence = (
        f"against the {'reference' if program is reference else 'candidate'} run in float64, "
        f"{program.names[path]} is off by {off['candidate']:.2g} in the candidate and {off['reference']:.2g} "
        "in the reference (root mean square)"
    )
    if theirs is None:
        # A program is always near its own float64 run, so that run cannot speak for it.
        return f"{sentence}: " + (
            verdict if nearer == "reference" else "its own rounding does not explain the gap"
        )
    if ours is None:
        return f"{sentence}: {verdict}"
    if _distance(ours, theirs) < 0.1 * _distance(actual, expected):
        return (
            f"{sentence}: {verdict}. In float64 the two agree, so the formula is right and precision is lost"
        )
    return f"{sentence}: {verdict}. They differ in float64 too, so they compute different things"


def _exact(program: Program | None, path: Path, shape: tuple[int, ...]) -> Any:
    outputs = in_float64(program) if program and path in program.names else None
    return outputs[path] if outputs and outputs[path].shape == shape else None


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return rms(widened(one) - widened(other))
