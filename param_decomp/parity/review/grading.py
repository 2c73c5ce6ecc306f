"""Grading the tolerance of a comparison whose two sides are as close as they are meant to be."""

import math

import numpy as np

from ..noise.samples import distance
from ..reports.review import RTOLS, Assessment, Need
from ..reports.text import percent, two_digits
from .approximations import TYPED
from .comparisons import Comparison
from .measurement import Case, Elements

LOOSE = 100.0
"""An assertion is loose if it allows this many times what rounding needs, at a typical element."""
# No machine moves an element by more than this share of what any correct rewrite may need.
_REACH_OF_A_MACHINE = 0.5
# The largest error among many elements varies twofold between machines, so a few that pass narrowly show that
# others would fail.
_CLOSE_CALL, _ELEMENTS_OF_A_CLOSE_CALL = 0.5, 256
# The noise of an exact zero is the smallest normal number, and what it needs is under this.
_NO_NEED = 1e-35


def grade(case: Case, elements: Elements, approximation: str) -> Assessment:
    """Call a tolerance empty, flaky, loose or sound. What the `elements` need includes any approximation."""
    trusted = 1 - case.tested_side
    is_more_than_noise = (np.abs(elements[trusted]) > elements.needed).any()
    if is_more_than_noise and (finding := find_empty(case.comparison, trusted)):
        return finding
    if any(case.programs) and (finding := _find_flaky(case)):
        return finding
    if (looseness := looseness_of(elements)) > LOOSE and approximation in ("", TYPED):
        need = "its last digits need" if approximation else "rounding needs"
        reason = f"It allows {two_digits(looseness)} times what {need}."
        return Assessment(
            "loose",
            f"{reason} The smallest error that it would see is {_smallest_seen(elements)}.",
            looseness,
        )
    if approximation:
        return Assessment("sound", f"It is meant to be approximate, since it rests on {approximation}.")
    used = percent(largest_ratio(elements.error, elements.allowed))
    return Assessment("sound", f"It uses {used} of its tolerance, which fits its rounding.", looseness)


def find_empty(comparison: Comparison, trusted: int) -> Assessment | None:
    """Put zeros in the place of the side that is not trusted, and see whether they pass."""
    values = comparison.side(trusted)
    if not (np.abs(values) <= comparison.allowed(values if trusted else np.zeros(values.size))).all():
        return None
    sizes = f"the values reach {np.abs(values).max():.2g}, under {comparison.tolerance}"
    return Assessment("empty", f"An output of zeros would pass: {sizes}.")


def looseness_of(elements: Elements) -> float:
    """Find how many times what rounding needs is allowed at a typical element, leaving out exact zeros."""
    at = np.isfinite(elements.expected) & (elements.needed > _NO_NEED)
    at &= elements.is_noisy | (elements.expected != 0)
    return float(np.median(elements.allowed[at] / elements.needed[at])) if at.any() else 0.0


def need_of(comparison: Comparison, elements: Elements) -> Need | None:
    """Find the tolerances that cover each element's error and its rounding."""
    at = np.isfinite(elements.expected)
    sizes, needed = np.abs(elements.expected[at]), (elements.needed + elements.error)[at]
    if not at.any() or not np.isfinite(needed).all():
        return None
    real, atols = sizes[sizes > elements.needed[at]], []
    for rtol in RTOLS:
        # An element that one rtol covers is covered by all larger ones.
        is_short = needed > np.maximum(rtol * sizes, _NO_NEED)
        sizes, needed = sizes[is_short], needed[is_short]
        left = needed if comparison.tolerance.style == "larger" else needed - rtol * sizes
        atols.append(float(left.max(initial=0)))
    return Need(tuple(atols), tuple(np.quantile(real, [0.1, 0.5, 0.9]).tolist()) if real.size else ())


def largest_ratio(amounts: np.ndarray, limits: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.fmax.reduce(np.where(amounts > 0, amounts / limits, 0), initial=0))


def _find_flaky(case: Case) -> Assessment | None:
    """Try a comparison on other machines, if rounding could bring it near its tolerance."""
    comparison, here = case.comparison, case.elements
    if not (here.error + _REACH_OF_A_MACHINE * here.needed > here.allowed).any():
        return None
    failures, moves = [(0.0, "")], [(0.0, "")]
    for machine, actual, expected in case.sides_elsewhere():
        allowed, moved = (
            comparison.allowed(expected),
            distance(actual - expected, here.actual - here.expected),
        )
        failures.append((largest_ratio(distance(actual, expected), allowed), machine))
        moves.append((largest_ratio(moved, allowed), machine))
    times, machine = max(failures)
    if times > 1:
        by = f"by {two_digits(times)} times its tolerance" if times < math.inf else "since it allows no error"
        return Assessment("flaky", f"It fails {machine}, {by}.", times)
    share, machine = max(moves)
    if share > _CLOSE_CALL and here.error.size >= _ELEMENTS_OF_A_CLOSE_CALL:
        reason = f"It moves by {percent(share)} of its tolerance {machine}, and a machine may double that."
        return Assessment("flaky", reason, share)
    return None


def _smallest_seen(elements: Elements) -> str:
    if not (sharpness := largest_ratio(np.abs(elements.expected), elements.allowed)):
        return f"{elements.allowed.min():.2g}"
    return f"{percent(1 / sharpness)} of every value"
