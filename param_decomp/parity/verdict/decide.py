"""The one place that chooses pass, fail or inconclusive, and the factors that the choice rests on.

The limits in sigmas are measured with the noise, in `noise/limits.py`, and are stored in pins.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from enum import auto
from typing import NamedTuple

from ..comparison.trees import Path
from ..noise import limits
from ..noise.samples import SAMPLES
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report, Verdict
from .evidence import Evidence, Score
from .standard import LeafStandard, Standard

# A real program's flips are not quite those that were tried, so they may move an element this much further.
REACH_MARGIN = 3.0
# Where noise is the whole value, sigma says little about its tails. An error of this many limits is real.
SWAMPED_ROOM = 4.0
# In float64 the candidate has no rounding of its own, which is half of what a tolerance is for. So a float32
# leaf has the same formula only if it then uses half of the tolerance at most, and a faint bug still fails.
FLOAT32_FORMULA_SHARE = 0.5
# In float32 the error is taken between the two programs, so it holds the reference's too. And nothing there
# is rounded coarsely at the end, so a sound method shows its true cost: a convolution by FFT makes about 7
# roundoffs, where a short filter makes 1.4.
FLOAT32_PRECISION_ROOM = 2.0
# A long row dilutes one wrong element, so none may be off by over this many limits of its row. The largest
# of a million Gaussian errors is five times their root mean square.
ELEMENT_ROOM = 5.0
# Flips are rare. If they must explain over this share of a leaf, they could be hiding something else.
MOST_FLIPPED = 0.25
# An element is lost, whatever its row holds, if it keeps under a quarter of its digits, and the reference a
# third of them more. A convolution by FFT does not go that far. Half precision has too few digits for that.
LOST_DIGITS, LOST_BEYOND_REFERENCE, LOST_IN_HALF_PRECISION = 1 / 4, 1 / 3, 2.0**-4
# Ordinary float32 programs err by 3 to 84 times the problem's conditioning in their worst element, which is
# within this many times the limit in sigmas. A one-pass variance at a mean of 100 errs by 5,000 times.
CONDITIONING_ROOM = 8.0
# In half precision that would be a tenth of the values. So a reference that can be called gives less room,
# since it shows if it is noisier itself.
HALF_CONDITIONING_ROOM = 2.0
# A pass at a coarser resolution says nothing once it would miss an error of this share of the values.
COARSEST_RESOLUTION = 0.25
# A rounding to half precision inside a function errs by 5 to 10 times the jumps that nudging shows of it.
ROUGHNESS_ROOM = 32.0
# A fit proves little unless it has this many elements for each constant that it moves.
ELEMENTS_PER_FITTED_CONSTANT = 4
# A decay of 0.9999 cancels to a ten-thousandth, and keeps three digits. Where a constant's rounding is
# magnified more than twice that, float32 has changed the setting itself, and the effect is not allowed for.
MOST_MAGNIFIED = 2e4
# In half precision the same holds where the constants' rounding moves a leaf by over this share of it.
MOST_MOVED_BY_CONSTANTS = 2.0**-5
# The full measurement tries decisions, which a rough one does not. With none to try, the two differ by the
# luck of the draw alone, and a failure by this many tolerances is certain.
CERTAIN_FAILURE = 100.0
# A few samples can overstate an error this many times.
MOST_OVERSTATED = 8.0


class Reason(enum.Enum):
    """Why a leaf got its verdict."""

    ANOTHER_FORMULA = auto()
    LESS_PRECISE = auto()
    DIFFERS = auto()
    FORMULA_DOUBTFUL = auto()
    SWAMPED = auto()
    FORMULA_FLIPPED = auto()
    AGREES = auto()
    ONLY_FLIPS = auto()
    FLIPPED = auto()


class Decision(NamedTuple):
    verdict: Verdict
    reason: Reason
    used: float


class _Case(NamedTuple):
    """A leaf's evidence, in the terms of the table."""

    formula: Score  # Zero where the question was not asked.
    outputs: Score  # The precision score where that stands in for the direct one, and else the direct one.
    is_precision: bool
    is_doubtful: bool
    is_swamped: bool
    may_flip: bool


# The first row that holds decides. A score is over its limit above 1.
_TABLE: Sequence[tuple[Callable[[_Case], bool], Verdict, Reason]] = (
    (lambda c: c.formula.used_without_flips > 1,                    "fail",         Reason.ANOTHER_FORMULA),
    (lambda c: c.outputs.used_without_flips > 1 and c.is_precision, "fail",         Reason.LESS_PRECISE),
    (lambda c: c.outputs.used_without_flips > 1,                    "fail",         Reason.DIFFERS),
    (lambda c: c.formula.used > 1,                                  "inconclusive", Reason.FORMULA_FLIPPED),
    (lambda c: c.is_doubtful,                                       "inconclusive", Reason.FORMULA_DOUBTFUL),
    (lambda c: c.is_swamped,                                        "inconclusive", Reason.SWAMPED),
    (lambda c: c.outputs.used <= 1,                                 "pass",         Reason.AGREES),
    (lambda c: c.may_flip,                                          "pass",         Reason.ONLY_FLIPS),
    (lambda c: True,                                                "inconclusive", Reason.FLIPPED),
)  # fmt: skip


def decide(evidence: Evidence, leaf: LeafStandard, allow_less_precise: float = 1.0) -> Decision:
    """Choose the verdict on one leaf."""
    formula, precision, is_doubtful = evidence.formula, evidence.precision, evidence.is_formula_doubtful
    # Rows say more than elements only of the same formula. Half precision's elements never say enough.
    by_rows = formula is not None and (leaf.is_half_precision or is_same_formula(formula, leaf))
    case = _Case(
        formula=formula or Score(0.0, 0.0),
        outputs=_loosen(precision, allow_less_precise) if precision and by_rows else evidence.direct,
        is_precision=bool(precision and by_rows and formula and formula.used <= 1 and not is_doubtful),
        is_doubtful=is_doubtful,
        is_swamped="swamped" in (leaf.noise.standing, leaf.truth_noise.standing),
        may_flip=by_rows and _may_fall_either_way(leaf),
    )
    verdict, reason = next(row[1:] for row in _TABLE if row[0](case))
    return Decision(verdict, reason, _share_used(case, reason))


def is_same_formula(formula: Score, leaf: LeafStandard) -> bool:
    """Whether wide runs agree so well that no other reading of the programs need be tried."""
    return formula.used <= (1.0 if leaf.is_half_precision else FLOAT32_FORMULA_SHARE)


def formula_score_of(reason: Reason, used: float) -> Score:
    """Say what the decision on a leaf, in a check on wider arguments, shows of its formula."""
    if reason in (Reason.ANOTHER_FORMULA, Reason.DIFFERS):
        return Score(used, used)
    if reason in (Reason.FORMULA_FLIPPED, Reason.FLIPPED):
        return Score(used, 0.0)
    return Score(used, used) if used <= 1 else Score(0.0, 0.0)


def _loosen(precision: Score, factor: float) -> Score:
    """No factor excuses an infinity or a NaN."""
    return Score(
        *(x if math.isinf(x) else x / factor for x in (precision.used, precision.used_without_flips))
    )


def _may_fall_either_way(leaf: LeafStandard) -> bool:
    """A quantiser or a solver allows for either side of its boundary.

    Other decisions matter to the caller, except for floats in half precision, where every sizeable program
    flips some.
    """
    causes, is_half_float = leaf.noise.causes, leaf.is_half_precision and leaf.noise.sigma is not None
    return bool(causes) and ("branch" not in causes or is_half_float)


def _share_used(case: _Case, reason: Reason) -> float:
    if reason in (Reason.ANOTHER_FORMULA, Reason.FORMULA_FLIPPED):
        return case.formula.used
    is_without_flips = reason in (Reason.ONLY_FLIPS, Reason.LESS_PRECISE)
    scores = case.formula, case.outputs
    return max(score.used_without_flips if is_without_flips else score.used for score in scores)


def cannot_judge(
    *findings: Finding, path: Path = (), name: str = "the check", used: float = math.inf
) -> LeafReport:
    """Make the report of a check, or of one leaf, whose preconditions do not hold."""
    return LeafReport(path, name, "inconclusive", used, findings=findings)


def require_evidence(report: Report, why: Finding) -> Report:
    """Make a check inconclusive whose leaves all passed, but would have for a wrong program too."""
    if report.bad_leaves:
        return report
    return dataclasses.replace(report, leaves=(*report.leaves, cannot_judge(why, used=0.0)))


def require_resolution(report: Report) -> Report:
    """Make a weakened pass inconclusive if the smallest error that it would have seen is gross."""
    smallest = max((x.details["smallest"] for x in report.caveats if "smallest" in x.details), default=0.0)
    if smallest <= COARSEST_RESOLUTION:
        return report
    return require_evidence(report, Finding(Kind.TOO_COARSE, smallest=smallest))


def is_settled(report: Report, rough: Standard) -> bool:
    """Whether the full measurement would give the verdict that a rough standard gave."""
    assert rough.rough_samples is not None
    if report.ok:
        return report.used <= limits.share_with(rough.rough_samples)
    # With fewer samples, a leaf near its limit could still fall on either side.
    is_near = (limits.share_with(rough.rough_samples) < x.used <= CERTAIN_FAILURE for x in report.leaves)
    is_plain = rough.rough_samples == SAMPLES or (rough.rough_samples >= SAMPLES // 2 and not any(is_near))
    return report.verdict == "fail" and _is_gross(report, rough) and is_plain


def could_settle(report: Report, rough: Standard) -> bool:
    """Whether a rough standard from more samples could settle what this one has not."""
    return report.used < MOST_OVERSTATED or _is_gross(report, rough)


def _is_gross(report: Report, rough: Standard) -> bool:
    return report.used > CERTAIN_FAILURE and not rough.has_untried_decisions
