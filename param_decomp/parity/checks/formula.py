"""Is it the same formula? Both programs run wider, and their difference is judged by float32's noise."""

import dataclasses
from collections.abc import Callable

import msgspec
import numpy as np

from ..comparison.host import widened
from ..comparison.trees import Leaf, Leaves
from ..noise import constants
from ..noise.baseline import Baseline, judge_leaves
from ..noise.constants import Restored, Scalar
from ..noise.levels import Noise
from ..noise.wide import NoWideRun, wide_outputs
from ..programs.program import Program
from ..reports.report import LeafReport, Report

# Values on the other side of a quantiser's boundary are rare. If over this share of a leaf differs, flips
# cannot be told from another formula.
_FLIPPED_SHARE = 0.25
# A fit proves little unless it has this many elements for each constant that it moves.
_ELEMENTS_PER_UNKNOWN = 4


@dataclasses.dataclass(frozen=True)
class Formula:
    """The verdict on the wide results. It was reached by `baseline`, with the constants of `sides`."""

    report: Report
    baseline: Baseline
    sides: list[Restored]


def compare_formulas(
    candidate: Program, truth: Baseline, find_reference: Callable[[], Program | None], is_narrow: bool
) -> Formula:
    """`truth` is the reference's result at float32 or better, and its noise. Raises `NoWideRun`.

    `find_reference` is called only if the candidate does not simply agree with that.
    """
    assert truth.noise is not None
    sides = [Restored("candidate", candidate)]
    first = _attempt(sides, truth, truth.noise, 32 if is_narrow else 64)
    if first.report.ok or (
        first.report.verdict == "fail" and not (is_narrow or constants.holds_half(candidate))
    ):
        return first
    own = constants.constants_of(candidate)
    if (reference := find_reference()) is not None:
        sides.append(Restored("reference", reference))
    others = constants.constants_of(reference) if reference else {Scalar(*c[:2]) for c in truth.constants}
    constants.restore_scalars(sides, own, others)
    if reference is None:
        tables = [
            constants.lone_tables(candidate, None) if truth.tables[0] != constants.digest(candidate) else []
        ]
    else:
        tables = [constants.lone_tables(candidate, reference), constants.lone_tables(reference, candidate)]
        for side, other, lone in zip(sides, sides[::-1], tables, strict=True):
            side.tables = constants.unrounded_tables(lone, other.applied())
    # In float64 a candidate that is merely unstable in float32 agrees too.
    try:
        bits, best = 64, _attempt(sides, truth, truth.noise, 64)
    except NoWideRun:
        bits, best = 32, _attempt(sides, truth, truth.noise, 32)
    if best.report.ok:
        return best
    trial = [dataclasses.replace(side, scalars=dict(side.scalars)) for side in sides]
    if fitted := _with_freer_constants(trial, tables, truth, bits):
        return fitted
    if reference is None:
        _require_reference_unneeded(best, truth, own, candidate)
    return best


def _with_freer_constants(
    sides: list[Restored], tables: list[constants.Tables], truth: Baseline, bits: int
) -> Formula | None:
    """A pass, if the rounding of constants that could not be restored outright explains the difference."""
    assert truth.noise is not None
    noise, weakened = truth.noise, []
    for side, lone in zip(sides, tables, strict=True):
        if left := [(var, table) for var, table in lone if id(table) not in side.tables]:
            noise = constants.with_table_noise(noise, side, left, bits)
            weakened.append(
                f"only the {side.role} holds {constants.described(left[0][0], side.program)}. Its "
                "rounding counts as noise, which limits the check of the formula; store it in float32"
            )
    if unknowns := sum(len(side.scalars) for side in sides):
        elements = constants.fit(sides, truth.expected, noise, bits)
        if elements < _ELEMENTS_PER_UNKNOWN * unknowns:
            weakened.append(
                "the outputs are too few to tell a constant that only one side rounds from a small bug; "
                "return more than a sum, or write the constants alike"
            )
    if not (unknowns or weakened) or not (result := _attempt(sides, truth, noise, bits)).report.ok:
        return None
    return dataclasses.replace(result, report=dataclasses.replace(result.report, weakened=tuple(weakened)))


def _require_reference_unneeded(best: Formula, truth: Baseline, own: set[Scalar], candidate: Program) -> None:
    """The constants of a reference that is gone cannot be restored. Raises `NoWideRun` if that matters."""
    reach = sum(constant.reach for constant in truth.constants if Scalar(*constant[:2]) not in own)
    reach += truth.tables[1] * (truth.tables[0] != constants.digest(candidate))
    assert truth.noise is not None
    if best.report.verdict == "fail" and best.report.used * truth.noise.element_limit <= 4 * reach:
        raise NoWideRun("the pinned reference rounds constants that the candidate does not, and it is gone")


def _attempt(sides: list[Restored], truth: Baseline, noise: Noise, bits: int) -> Formula:
    def outputs(side: Restored) -> Leaves:
        leaves = wide_outputs(side.applied(), bits)
        with np.errstate(over="ignore"):
            return {p: Leaf(name, leaves[p].value.astype(x.dtype)) for p, (name, x) in truth.expected.items()}

    actual, *theirs = map(outputs, sides)
    baseline = Baseline(theirs[0] if theirs else truth.expected, noise)

    def settled(leaf: LeafReport) -> LeafReport:
        own = noise.leaves[leaf.path]
        if leaf.verdict != "inconclusive" or leaf.used <= 1:
            return leaf
        if own.causes == ("solver",) and theirs and bits == 64:
            # Rounding is too faint in float64 to change where a solver stops.
            return msgspec.structs.replace(leaf, verdict="fail", findings=leaf.findings[:2])
        off = np.abs(widened(actual[leaf.path].value) - widened(baseline.expected[leaf.path].value))
        beyond = off > (noise.element_limit * own.sigma.flat() if own.sigma else 0)
        if own.causes == ("quantiser",) and beyond.mean() <= _FLIPPED_SHARE:
            return msgspec.structs.replace(leaf, verdict="pass", used=0.0, findings=(), error_map=None)
        return leaf

    leaves = tuple(map(settled, judge_leaves(actual, baseline, allow_nan=True).leaves))
    return Formula(Report(leaves, tuple(note for side in sides for note in side.notes())), baseline, sides)
