"""A cheap first look at varied inputs: do they count, and do the sides differ enough for a full check?

The traced programs run in NumPy, so that a trial compiles nothing. Only the real functions can fail it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Path
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..engine.stepwise import TooManySteps
from ..inputs.arguments import Role, with_values
from ..inputs.changes import PLANTINGS, Edit, Space, Variation
from ..inputs.coverage import Undefined
from ..programs.program import Program
from ..programs.trace import first_line
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport
from .runner import Run, Runner, TooLarge, Values, host_arrays
from .sides import Side

MakeSides = Callable[[tuple[Any, ...]], tuple[Side, Side]]
"""Gives the candidate and the reference on some arguments."""

# A difference is worth a full check from this many roundings of a leaf's largest element, and from this many
# times what the given inputs or the reference's own errors show. Half precision has less room for either.
_ROUNDINGS, _MARGIN = 64, 16
_HALF_ROUNDINGS, _HALF_MARGIN = 4, 4
# The reference is ill conditioned, or at a tie, if rounding moves it by this share of its largest element.
_MOST_MOVED, _HALF_MOST_MOVED = 1e-3, 0.05
# Changed inputs are nudged by four roundings of float32. A zero moves far enough to break a tie in float64.
_NUDGE, _NUDGE_OF_ZERO = 2.0**-22, 1e-10
# No way to break a tie explains a total that is off by this share of the largest element.
_PLAIN_EXCESS = 0.05
_NEW_INTEGERS = (Edit.SET, Edit.REDRAW, Edit.CAP, Edit.OFFSET, Edit.OFFSET_ROW, Edit.SCALE, *PLANTINGS)
# Outputs under this share of the given ones have underflowed, and their digits mean nothing.
_NEGLIGIBLE = 1e-10


class Screen:
    """Both sides' runners, and what has been tried."""

    def __init__(
        self,
        runners: Sequence[Runner],
        make_sides: MakeSides,
        args: tuple[Any, ...],
        space: Space,
        given: tuple[Side, Side],
    ) -> None:
        self._ours, self._theirs = runners
        self._make_sides, self._args, self._space = make_sides, args, space
        self._gaps: dict[Variation, float] = {}
        self.counted: list[Variation] = []
        self.rejected = 0
        self.refusals: dict[Variation, str] = {}  # What the reference raised.
        self.raised: set[Variation] = set()  # Where only the candidate did.
        # The reference's leaves that jumped, under each nudge.
        self._at_ties: dict[Variation, dict[Path, list[np.ndarray]]] = {}
        # The leaves that differ at an edge, where both programs say what happens.
        self._at_edges: dict[Variation, list[Path]] = {}
        self._options, self._expected = given[0].options, host_arrays(given[1].expected())
        self._sizes = {path: _largest(x) for path, x in self._expected.items()}
        self._given_gaps = self._relative(host_arrays(given[0].outputs()), self._expected)

    def reject(self, variation: Variation) -> None:
        """Take back an input that passed the screen, and that a full check could not judge."""
        if variation in self.counted:
            self.counted.remove(variation)
            self.rejected += 1

    def leaves_beyond_ties(self, variation: Variation, ours: Side, theirs: Side) -> Iterator[LeafReport]:
        """Yield the leaves in which the real functions differ by more than an open tie explains."""
        actual, expected = host_arrays(ours.outputs()), host_arrays(theirs.expected())
        for path, nearby in self._at_ties.get(variation, {}).items():
            if _beyond_ties(actual[path], expected[path], nearby):
                found, wanted = (f"{_without_fills(x[path]).sum():.7g}" for x in (actual, expected))
                finding = Finding(Kind.BEYOND_TIES, found=found, expected=wanted)
                yield LeafReport.broken(path, theirs.expected()[path].name, finding)
        gaps = self._relative(actual, expected)
        if paths := [p for p in self._at_edges.get(variation, ()) if gaps[p] > _MOST_MOVED]:
            leaves = ({p: side[p] for p in paths} for side in (ours.outputs(), theirs.expected()))
            if not (report := compare_leaves(*leaves)).ok:
                yield from report.leaves

    def has_tried(self, variation: Variation) -> bool:
        return variation in self._gaps

    def gap(self, variation: Variation) -> float:
        """Return how far the sides differ, as a share of a leaf's size. It is 0 if that shows nothing."""
        if variation not in self._gaps:
            values = self._space.values(variation)
            with np.errstate(all="ignore"):
                gap = self._try(variation, values) if values else 0.0
            self.rejected += gap is None
            if values and gap is not None:
                self.counted.append(variation)
            self._gaps[variation] = gap or 0.0
        return self._gaps[variation]

    def _try(self, variation: Variation, values: Values) -> float | None:
        """Return the gap, or None if the inputs do not count."""
        made: list[Side] = []

        def side(number: int) -> Side:
            made[:] = made or self._make_sides(with_values(self._args, values))
            return made[number]

        moves_indices = any(not is_inexact(x.dtype) for x in values.values())
        try:
            theirs = self._theirs.run(values, lambda: side(1), moves_indices)
        except Exception as error:  # It is the user's code, which need not take every input.
            self.refusals[variation] = first_line(error)
            return None
        # An index that the reference takes for a marker, such as -100, is masked there.
        has_marker = any(x.edit in PLANTINGS and x.amount < 0 for x in variation)
        excused = {Undefined.INDEX, Undefined.NEGATIVE_INDEX, Undefined.POSITION} if has_marker else set()
        undefined = self._theirs.undefined(theirs) - excused
        if undefined - {Undefined.MASKED_ROW} or not self._is_finite(theirs.outputs):
            return None
        try:
            ours = self._ours.run(values, lambda: side(0), moves_indices)
        except (TooManySteps, TooLarge):
            return None
        except Exception:  # The full check will call it again, and report what it raises.
            self.raised.add(variation)
            return None if undefined else math.inf
        if self._is_outside_the_candidate(variation, self._ours.undefined(ours) - excused, theirs):
            return None
        actual = ours.outputs
        if undefined or any(x.edit in (Edit.EMPTY, Edit.PLANT_ALL) for x in variation):
            actual = _where_emptiness_is_handled(actual, theirs.outputs, must_be_finite=not undefined)
        is_at_edge = self._is_at_edge(variation, ours, theirs)
        gap = self._significant_gap(variation, actual, theirs, values, is_at_edge)
        if undefined and not gap:
            return None
        for runner, run in ((self._ours, ours), (self._theirs, theirs)):
            if run.watched and gap is not None:
                runner.coverage.add(run.watched)
        return gap

    def _is_outside_the_candidate(self, variation: Variation, undefined: set[Undefined], theirs: Run) -> bool:
        """Whether the candidate shows a limit on integers that a reference's chain of `where` may hide."""
        bounded = theirs.watched.bounded if theirs.watched else set()
        has_new_integers = any(
            self._space.arguments[path].role in (Role.COUNTER, Role.INTEGERS) and path not in bounded
            for change in variation
            for path in (change.paths if change.edit in _NEW_INTEGERS else ())
        )
        # A candidate that counts from 1 takes the first row of a table for the one before it.
        has_first_row = any(
            x.edit in PLANTINGS and x.amount == 0 and (x.paths[0], 0) not in self._theirs.coverage.markers
            for x in variation
        )
        limits = {Undefined.INDEX, Undefined.NEGATIVE_INDEX} if has_first_row else {Undefined.INDEX}
        return Undefined.BROKEN_PROMISE in undefined or (has_new_integers and bool(limits & undefined))

    def _is_at_edge(self, variation: Variation, ours: Run, theirs: Run) -> bool:
        """Whether one entry lies exactly where a line of the reference decides, so that no tie is left open.

        The candidate must be on an edge too, or rounding may have moved it off. Zero has no rounding.
        A derivative at a kink is a convention, which no line has chosen.
        """
        if [x.edit for x in variation] != [Edit.EXACT]:
            return False
        if not (ours.watched and theirs.watched and self._ours.given and self._theirs.given):
            return False
        return (
            not (ours.watched.is_differentiated or theirs.watched.is_differentiated)
            and theirs.watched.edges.chosen_hits > self._theirs.given.edges.chosen_hits
            and (ours.watched.edges.hits > self._ours.given.edges.hits or variation[0].amount == 0)
        )

    def _is_finite(self, outputs: Values) -> bool:
        """A leaf may hold infinities or NaN only if it does on the given inputs too."""
        return all(
            not test(x).any() or (path in self._expected and test(self._expected[path]).any())
            for path, x in outputs.items()
            if is_inexact(x.dtype)
            for test in (np.isnan, np.isinf)
        )

    def _significant_gap(
        self, variation: Variation, actual: Values, theirs: Run, values: Values, is_at_edge: bool
    ) -> float | None:
        expected, gaps = theirs.outputs, {}
        for path, gap in self._relative(actual, expected).items():
            unit = max(_unit(actual[path]), _unit(expected[path]))
            roundings, margin = (_HALF_ROUNDINGS, _HALF_MARGIN) if unit > FLOAT32 else (_ROUNDINGS, _MARGIN)
            if gap > max(roundings * unit, margin * self._given_gaps.get(path, 0.0)):
                gaps[path] = gap, margin, _HALF_MOST_MOVED if unit > FLOAT32 else _MOST_MOVED
        if not gaps or self._is_within_fixed_tolerance(actual, expected):
            return 0.0
        # No tie explains a NaN, so for one it is enough that the reference stays finite nearby.
        is_not_finite = all(math.isinf(x[0]) for x in gaps.values())
        try:
            nearby = list(
                self._nudged_runs(theirs, values, moves_zeros=not is_not_finite, keeps_last=is_at_edge)
            )
            if is_not_finite:
                if not all(map(self._is_finite, nearby)):
                    return None
                nearby = [self._rerun(theirs, values, {})]
            moves = [self._relative(x, expected) for x in nearby] + [self._unconverged(theirs)]
        except Exception:  # A reference that cannot be nudged is not known to be well conditioned.
            return None
        moved = {path: max(x.get(path, 0.0) for x in moves) for path in gaps}
        # One leaf that jumps shows a tie, which may reach the others in ways that these nudges did not.
        if jumps := [path for path, (_, _, most) in gaps.items() if moved[path] > most]:
            ties = {p: [x[p] for x in nearby] for p in jumps}
            if excess := max(_beyond_ties(actual[p], expected[p], ties[p]) for p in jumps):
                self._at_ties[variation] = ties
            return excess or None
        if is_at_edge:
            self._at_edges[variation] = list(gaps)
        return max((gap for p, (gap, margin, _) in gaps.items() if gap > margin * moved[p]), default=0.0)

    def _unconverged(self, theirs: Run) -> dict[Path, float]:
        """Find how far a solver in the reference has stopped short, by what one more trip would change.

        A loop is taken for a solver, for a leaf, if that trip changes next to nothing on the given inputs.
        """
        moved = self._moved_by_one_more_trip(theirs.program)
        return {p: x for p, x in moved.items() if self._given_trip[p] <= _MOST_MOVED and math.isfinite(x)}

    @functools.cached_property
    def _given_trip(self) -> dict[Path, float]:
        return self._moved_by_one_more_trip(self._theirs.program)

    def _moved_by_one_more_trip(self, program: Program | None) -> dict[Path, float]:
        runs = program and self._theirs.run_further(program)
        return self._relative(runs[1], runs[0]) if runs else {}

    def _is_within_fixed_tolerance(self, actual: Values, expected: Values) -> bool:
        if not self._options.is_fixed:
            return False
        shared = actual.keys() & expected.keys()
        ours, theirs = ({path: Leaf("", side[path]) for path in shared} for side in (actual, expected))
        return compare_leaves(ours, theirs, rtol=self._options.rtol, atol=self._options.atol).ok

    def _nudged_runs(
        self, theirs: Run, values: Values, moves_zeros: bool, keeps_last: bool
    ) -> Iterator[Values]:
        """Run the reference in float64, with its changed inputs nudged both ways. An exact entry stays."""
        floats = {
            p: x for p, x in values.items() if self._space.arguments[p].role in (Role.FLOATS, Role.NUMBER)
        }
        rng = np.random.default_rng(0)
        for _ in range(2 if floats else 1):
            draws = {
                path: rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
                for path, x in floats.items()
            }
            for sign in (1, -1) if floats else (1,):
                nudged = {}
                for path, x in floats.items():
                    share = _NUDGE if theirs.program else max(_NUDGE, 2 * _unit(x))
                    of_zero = 0.0 if not moves_zeros else _NUDGE_OF_ZERO if theirs.program else share
                    exact = x.astype(np.float64)
                    draw = np.array(sign * draws[path])
                    if keeps_last:
                        draw.flat[-1] = 0
                    if "not negative" in self._space.arguments[path].structure.names:
                        draw = np.where(exact == 0, np.abs(draw), draw)
                    step = draw * np.where(exact == 0, of_zero, share * exact)
                    nudged[path] = np.where(np.isfinite(exact), exact + step, exact)
                yield self._rerun(theirs, values, nudged)

    def _rerun(self, theirs: Run, values: Values, nudged: Values) -> Values:
        if theirs.program:
            return self._theirs.run_wide(theirs.program, nudged)
        stored = {**values, **{path: x.astype(values[path].dtype) for path, x in nudged.items()}}
        return self._theirs.run(stored, lambda: self._make_sides(with_values(self._args, stored))[1]).outputs

    def _relative(self, actual: Values, expected: Values) -> dict[Path, float]:
        """Return each shared leaf's largest error, as a share of its largest element."""
        gaps = {}
        for path in (path for path in expected if path in actual):
            a, b = actual[path], expected[path]
            if a.shape != b.shape or not is_inexact(b.dtype):
                gaps[path] = math.inf if a.shape != b.shape else float((a != b).any())
                continue
            tiny = max(float(jnp.finfo(x.dtype).tiny) for x in (a, b) if is_inexact(x.dtype))
            size = max(_largest(b), _NEGLIGIBLE * self._sizes.get(path, 0.0), tiny)
            a, b = _widened(a), _widened(b)
            with np.errstate(all="ignore"):
                errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
            largest = float(errors.max(initial=0.0))
            gaps[path] = math.inf if math.isnan(largest) else largest / size
        return gaps


def _where_emptiness_is_handled(actual: Values, expected: Values, must_be_finite: bool) -> Values:
    """Keep the candidate's elements only where a row without live entries has a plain meaning.

    That is where the reference gives zero and, if it `must_be_finite`, wherever the candidate is not.
    """
    kept = dict(actual)
    for path, b in expected.items():
        if (a := actual.get(path)) is not None and a.shape == b.shape:
            is_judged = (b == 0) & is_inexact(b.dtype)
            kept[path] = np.where(is_judged | (must_be_finite & ~np.isfinite(a)), a, b.astype(a.dtype))
    return kept


def _beyond_ties(actual: np.ndarray, expected: np.ndarray, nearby: Sequence[np.ndarray]) -> float:
    """Return how far a total is off where breaking a tie only permutes the leaf, and else 0.

    A top-k keeps k entries however its ties fall, and a subgradient shares out the same total.
    """
    size = _largest(expected)
    if actual.shape != expected.shape or expected.dtype.kind == "c" or not size:
        return 0.0
    ours, theirs, *others = (np.sort(_without_fills(x), None) for x in (actual, expected, *nearby))
    excess = abs(ours.sum() - theirs.sum()) / size
    is_permuted = all(np.abs(x - theirs).sum() <= _MOST_MOVED * size for x in others)
    return float(excess) if is_permuted and excess > _PLAIN_EXCESS else 0.0


def _without_fills(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(_widened(x)) < 1e8, _widened(x), 0.0)


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _largest(x: np.ndarray) -> float:
    """Return the largest magnitude, leaving out infinities and the fills that stand for them."""
    sizes = np.abs(_widened(x))
    return float(sizes.max(initial=0.0, where=sizes < 1e30))


def _unit(x: np.ndarray) -> float:
    return unit_roundoff(x.dtype) if is_inexact(x.dtype) else 0.0
