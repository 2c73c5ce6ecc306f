"""The one place that chooses pass, fail or inconclusive, and the factors that the choice rests on.

The limits in sigmas are measured with the noise, in `noise/limits.py`, and are stored in pins.
"""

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
# A flip moves a value by a whole step, and a reach is that of a few flips together. An error under this
# share of it is something else.
LEAST_FLIP = 0.1
# A fit proves little unless it has this many elements for each constant that it moves.
ELEMENTS_PER_FITTED_CONSTANT = 4
# A decay of 0.9999 cancels to a ten-thousandth, and keeps three digits. Where a constant's rounding is
# magnified more than twice that, float32 has changed the setting itself, and the effect is not allowed for.
MOST_MAGNIFIED = 2e4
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
    SWAMPED = auto()
    FORMULA_FLIPPED = auto()
    AGREES = auto()
    ONLY_FLIPS = auto()
    RESEMBLES_FLIPS = auto()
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
    is_swamped: bool
    may_flip: bool


# The first row that holds decides. A score is over its limit above 1.
_TABLE: Sequence[tuple[Callable[[_Case], bool], Verdict, Reason]] = (
    (lambda c: c.formula.used_without_flips > 1,                     "fail",         Reason.ANOTHER_FORMULA),
    (lambda c: c.outputs.used_without_flips > 1 and c.is_precision,  "fail",         Reason.LESS_PRECISE),
    (lambda c: c.outputs.used_without_flips > 1,                     "fail",         Reason.DIFFERS),
    (lambda c: c.formula.used > 1 and not c.formula.resembles_flips, "inconclusive", Reason.FORMULA_FLIPPED),
    (lambda c: c.is_swamped,                                         "inconclusive", Reason.SWAMPED),
    (lambda c: c.formula.used > 1,                                   "pass",         Reason.RESEMBLES_FLIPS),
    (lambda c: c.outputs.used <= 1,                                  "pass",         Reason.AGREES),
    (lambda c: c.may_flip,                                           "pass",         Reason.ONLY_FLIPS),
    (lambda c: c.outputs.resembles_flips,                            "pass",         Reason.RESEMBLES_FLIPS),
    (lambda c: True,                                                 "inconclusive", Reason.FLIPPED),
)  # fmt: skip


def decide(evidence: Evidence, leaf: LeafStandard) -> Decision:
    """Choose the verdict on one leaf."""
    direct, formula, precision = evidence.direct, evidence.formula, evidence.precision
    # Rows say more than elements only of the same formula. Half precision's elements never say enough.
    is_same = formula is not None and (leaf.wide is not None or _agrees_but_for_flips(formula, leaf))
    case = _Case(
        formula=formula or Score(0.0, 0.0),
        outputs=precision if precision and is_same else direct,
        is_precision=bool(precision and is_same),
        is_swamped=(leaf.truth_noise if formula else leaf.noise).standing == "swamped",
        may_flip=is_same and _may_fall_either_way(leaf),
    )
    if formula and not is_same:
        case = case._replace(outputs=Score(direct.used, direct.used_without_flips))
    verdict, reason = next(row[1:] for row in _TABLE if row[0](case))
    return Decision(verdict, reason, _share_used(case, reason))


def is_same_formula(formula: Score, leaf: LeafStandard) -> bool:
    """Whether wide runs agree so well that no other reading of the programs need be tried."""
    return formula.used <= _formula_limit(leaf)


def _formula_limit(leaf: LeafStandard) -> float:
    return FLOAT32_FORMULA_SHARE if leaf.wide is None else 1.0


def _agrees_but_for_flips(formula: Score, leaf: LeafStandard) -> bool:
    return (formula.used_without_flips if formula.resembles_flips else formula.used) <= _formula_limit(leaf)


def _may_fall_either_way(leaf: LeafStandard) -> bool:
    """A quantiser or a solver allows for either side of its boundary.

    Other decisions matter to the caller, except for floats in half precision, where every sizeable program
    flips some.
    """
    causes, is_half_float = leaf.noise.causes, leaf.wide is not None and leaf.noise.sigma is not None
    return bool(causes) and ("branch" not in causes or is_half_float)


def _share_used(case: _Case, reason: Reason) -> float:
    if reason in (Reason.ANOTHER_FORMULA, Reason.FORMULA_FLIPPED):
        return case.formula.used
    is_without_flips = reason in (Reason.ONLY_FLIPS, Reason.RESEMBLES_FLIPS, Reason.LESS_PRECISE)
    scores = case.formula, case.outputs
    return max(score.used_without_flips if is_without_flips else score.used for score in scores)


def cannot_judge(
    *findings: Finding, path: Path = (), name: str = "the check", used: float = math.inf
) -> LeafReport:
    """Make the report of a check, or of one leaf, whose preconditions do not hold."""
    return LeafReport(path, name, "inconclusive", used, findings=findings)


def require_evidence(report: Report) -> Report:
    """Make a check inconclusive if its leaves passed only because each is nothing but noise."""
    if (
        report.bad_leaves
        or any(leaf.size for leaf in report.leaves)
        or Kind.VANISHING_LEAF not in report.kinds
    ):
        return report
    return Report((*report.leaves, cannot_judge(Finding(Kind.ONLY_NOISE), used=0.0)), report.caveats)


def is_settled(report: Report, rough: Standard) -> bool:
    """Whether the full measurement would give the verdict that a rough standard gave."""
    assert rough.rough_samples is not None
    if report.ok:
        return report.used <= limits.share_with(rough.rough_samples)
    return report.verdict == "fail" and _is_gross(report, rough) and rough.rough_samples == SAMPLES


def could_settle(report: Report, rough: Standard) -> bool:
    """Whether a rough standard from more samples could settle what this one has not."""
    return report.used < MOST_OVERSTATED or _is_gross(report, rough)


def _is_gross(report: Report, rough: Standard) -> bool:
    return report.used > CERTAIN_FAILURE and not rough.has_untried_decisions
