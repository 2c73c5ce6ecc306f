"""Is it the same formula? Both programs run wider, and their difference is judged by float32's noise."""

import dataclasses
import functools
import math
from collections.abc import Callable

import msgspec
import numpy as np

from ..comparison.host import widened
from ..comparison.trees import Leaf, Leaves
from ..noise import constants, tables
from ..noise.baseline import Baseline, judge_leaves, without_flips
from ..noise.boundaries import NUDGES, fragile_quantisers
from ..noise.constants import Restored, Scalar
from ..noise.estimate import rms
from ..noise.levels import Noise
from ..noise.wide import NoWideRun, wide_outputs
from ..programs.program import Program
from ..reports.report import LeafReport, Report

# A fit proves little unless it has this many elements for each constant that it moves.
_ELEMENTS_PER_UNKNOWN = 4
# Arrays that were drawn on another CPU differ in a few roundings, which changes their norm by less than this.
_SAME_NORM = 1e-4


class LostTables(NoWideRun):
    """A pinned reference is gone, and arrays that only it held rounded could explain the difference."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """The verdict on the wide results. `actual` was held to `baseline`, with the constants of `sides`."""

    report: Report
    actual: Leaves
    baseline: Baseline
    sides: list[Restored]

    def with_report(self, report: Report) -> "Formula":
        return dataclasses.replace(self, report=report)


@dataclasses.dataclass(frozen=True)
class WideTrial:
    """What wide runs are held to. `truth` is the reference's result at float32 or better, with its `noise`.

    `untouched` are arguments that the reference changes and the candidate does not.
    """

    truth: Baseline
    noise: Noise
    untouched: Leaves

    def attempt(self, sides: list[Restored], bits: int) -> Formula:
        """Hold the first side to the second or, without one, to `truth`."""
        runs = [self._run(sides, bits)]
        report = self._judged(runs)
        if len(sides) == 1:
            return Formula(report, runs[0][0], Baseline(runs[0][1], self.noise), sides)
        if not report.ok and any(fragile_quantisers(side.program) for side in sides):
            for share in NUDGES:
                sides = [dataclasses.replace(side, nudge=share) for side in sides]
                runs.append(self._run(sides, bits))
                if (report := self._judged(runs)).ok:
                    break
        if bits == 64:
            leaves = tuple(self._settled(leaf, runs) for leaf in report.leaves)
            report = dataclasses.replace(report, leaves=leaves)
        return Formula(report, runs[-1][0], Baseline(runs[-1][1], self.noise), sides)

    def _run(self, sides: list[Restored], bits: int) -> tuple[Leaves, Leaves]:
        def outputs(side: Restored) -> Leaves:
            leaves = self.untouched | wide_outputs(side.applied(), bits)
            with np.errstate(over="ignore"):
                expected = self.truth.expected.items()
                return {p: Leaf(name, np.asarray(leaves[p].value, x.dtype)) for p, (name, x) in expected}

        return outputs(sides[0]), outputs(sides[1]) if len(sides) == 2 else self.truth.expected

    def _judged(self, runs: list[tuple[Leaves, Leaves]]) -> Report:
        """Each element is taken from the run in which it agrees best."""
        actual, expected = map(dict, runs[-1])
        for path, (name, _) in self.truth.expected.items() if len(runs) > 1 else ():
            ours, theirs = (np.stack([run[side][path].value for run in runs]) for side in (0, 1))
            with np.errstate(all="ignore"):
                off = np.nan_to_num(np.abs(widened(ours) - widened(theirs)), nan=np.inf)
            best = off.reshape(ours.shape).argmin(0, keepdims=True)
            actual[path], expected[path] = (Leaf(name, np.choose(best, x)[0, ...]) for x in (ours, theirs))
        return Report(judge_leaves(actual, Baseline(expected, self.noise), allow_nan=True).leaves)

    def _settled(self, leaf: LeafReport, runs: list[tuple[Leaves, Leaves]]) -> LeafReport:
        """In float64, rounding cannot stop a solver, or flip a quantiser alike under each nudge."""
        if (
            leaf.verdict != "inconclusive"
            or leaf.used <= 1
            or "branch" in self.noise.leaves[leaf.path].causes
        ):
            return leaf
        with np.errstate(all="ignore"):
            off = [widened(ours[leaf.path].value) - widened(theirs[leaf.path].value) for ours, theirs in runs]
        if len(off) > 1 and rms(off[-1] - off[-2]) > rms(off[-1]) / 2:
            return leaf
        return msgspec.structs.replace(leaf, verdict="fail", findings=leaf.findings[:2])


def compare_formulas(
    candidate: Program, trial: WideTrial, find_reference: Callable[[], Program | None], is_narrow: bool
) -> Formula:
    """Raises `NoWideRun`. `find_reference` is called only if the candidate does not simply agree."""
    sides = [Restored("candidate", candidate)]
    first = trial.attempt(sides, 32 if is_narrow else 64)
    may_be_constants = is_narrow or constants.holds_half(candidate)
    if first.report.ok or (first.report.verdict == "fail" and not may_be_constants):
        return first
    truth, own = trial.truth, constants.constants_of(candidate)
    if (reference := find_reference()) is None:
        others = {Scalar(*constant) for constant in truth.constants}
        lone = [tables.lone_tables(candidate, None) if _may_differ_in_tables(candidate, truth) else []]
    else:
        sides.append(Restored("reference", reference))
        others, lone = constants.constants_of(reference), tables.lone_on_each_side(candidate, reference)
    constants.restore_scalars(sides, own, others)
    for side, other, some in zip(sides, sides[::-1], lone, strict=True) if reference else ():
        side.tables = tables.unrounded_tables(some, other.applied())
    # In float64 a candidate that is merely unstable in float32 agrees too.
    try:
        bits, best = 64, trial.attempt(sides, 64)
    except NoWideRun:
        bits, best = 32, trial.attempt(sides, 32)
    if not best.report.ok:
        freer = functools.partial(_with_freer_constants, sides, lone, trial, bits)
        best = freer(with_ones=False) or freer(with_ones=True) or best
    if reference is None and not best.report.ok:
        best = _without_the_reference(best, trial, own, others)
    notes = [note for side in best.sides for note in side.notes(with_guesses=best.report.ok)]
    return best.with_report(best.report.with_notes(*notes))


def _with_freer_constants(
    sides: list[Restored], lone: list[tables.Tables], trial: WideTrial, bits: int, with_ones: bool
) -> Formula | None:
    """A pass, if the rounding of constants that could not be restored outright explains the difference."""
    sides = [dataclasses.replace(side, scalars=dict(side.scalars), free=dict(side.free)) for side in sides]
    noise, weakened = trial.noise, []
    if with_ones:
        weakened = [
            f"the {side.role} multiplies by 1 ({place}), which was taken for a number that rounds to 1. "
            "If it is a decay, half precision has lost it; if not, a faint wrong factor has passed"
            for side, other in zip(sides, sides[::-1], strict=True)
            for place in constants.free_factors_of_one(side, other)
        ]
        if not weakened:
            return None
    for side, some in zip(sides, lone, strict=True):
        if left := [(var, table) for var, table in some if id(table) not in side.tables]:
            noise = constants.with_table_noise(noise, side, left, bits)
            weakened.append(
                f"only the {side.role} holds {tables.described(left[0][0], side.program)}. Its "
                "rounding counts as noise, which limits the check of the formula; store it in float32"
            )
    if unknowns := sum(len(side.free) for side in sides):
        elements = constants.fit(sides, trial.truth.expected, noise, bits)
        if elements < _ELEMENTS_PER_UNKNOWN * unknowns:
            weakened.append(
                "the outputs are too few to tell a constant that only one side rounds from a small bug; "
                "return more than a sum, or write the constants alike"
            )
    if not (unknowns or weakened):
        return None
    result = dataclasses.replace(trial, noise=noise).attempt(sides, bits)
    report = dataclasses.replace(result.report, weakened=tuple(weakened))
    return result.with_report(report) if report.ok else None


def _may_differ_in_tables(candidate: Program, truth: Baseline) -> bool:
    """False if it closes over the pinned reference's arrays, or over as many values with another norm."""
    ours, theirs = tables.summary(candidate), truth.tables
    has_other_values = ours.size == theirs.size and not math.isclose(
        ours.norm, theirs.norm, rel_tol=_SAME_NORM
    )
    return ours.digest != theirs.digest and not has_other_values


def _without_the_reference(best: Formula, trial: WideTrial, own: set[Scalar], others: set[Scalar]) -> Formula:
    """A pinned reference that is gone cannot be restored or nudged. Raises `LostTables`."""
    truth, candidate = trial.truth, best.sides[0]
    is_faint = best.report.used * trial.noise.element_limit <= 4 * truth.tables.reach
    if is_faint and _may_differ_in_tables(candidate.program, truth):
        raise LostTables(
            "the pinned reference, which is gone, held rounded arrays that the candidate does not"
        )
    report = without_flips(best.report, best.actual, best.baseline)
    lone = [scalar for scalar in constants.lone_scalars(others, own) if not scalar.is_plain]
    if lone and report.verdict == "fail":
        report = report.with_notes(
            f"the pinned reference rounded constants that the candidate lacks "
            f"({', '.join(f'{scalar.size:.6g}' for scalar in lone)}). Without its code they cannot be "
            "restored, so an error of a few tenths of a percent may be theirs"
        )
    return best.with_report(report)
