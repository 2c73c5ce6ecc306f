"""A cheap first look at varied inputs: do they count, and do the sides differ enough for a full check?

The traced programs run in NumPy, so that a trial compiles nothing. Only a full check can fail a candidate.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.host import to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Path, is_array, is_tensor
from ..engine.arithmetic import PLAIN, wide
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..engine.stepwise import TooManySteps, run_stepwise
from ..inputs.arguments import Role, with_values
from ..inputs.changes import Edit, Space, Variation
from ..inputs.coverage import Coverage, WatchedRun, watch_run
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from .sides import Side

MakeSides = Callable[[tuple[Any, ...]], tuple[Side, Side]]
"""Gives the candidate and the reference on some arguments."""
Values = Mapping[Path, np.ndarray]

# A difference is worth a full check from this many roundings of a leaf's largest element, and from this many
# times what the given inputs or the reference's own errors show. Half precision has less room for either.
_ROUNDINGS, _MARGIN = 64, 16
_HALF_ROUNDINGS, _HALF_MARGIN = 4, 4
# The reference is ill conditioned, or at a tie, if rounding moves it by this share of its largest element.
_MOST_MOVED, _HALF_MOST_MOVED = 1e-3, 0.05
# Changed inputs are nudged by four roundings of float32. A zero moves far enough to break a tie in float64,
# or, where the candidate is not finite and no tie could explain that, by less than any epsilon.
_NUDGE, _NUDGE_OF_ZERO, _LEAST_NUDGE = 2.0**-22, 1e-10, 1e-30
# Outputs under this share of the given ones have underflowed, and their digits mean nothing.
_NEGLIGIBLE = 1e-10
# A while loop may run this many times as long as on the given inputs, which themselves get a limit in steps.
_LONGER_LOOPS, _MOST_STEPS = 4, 200_000
# In the seconds of `engine/costs.py`: a trial's own overhead, tracing one operation, and a function that
# shows no operations. Watching makes a run twice as long.
_OVERHEAD, _TRACING, _OPAQUE_FIRST_CALL, _WATCHING = 1e-3, 6e-4, 0.05, 2


class _Run(NamedTuple):
    outputs: Values
    program: Program | None = None
    watched: WatchedRun | None = None


class Runner:
    """Runs one side on varied inputs: by its program where that holds for them, and else by calling it."""

    def __init__(self, side: Side, reference: Side) -> None:
        self.coverage, self.work, self._expected = Coverage(), 0.0, reference.expected()
        self.program, self.obstacle = None, ""
        try:
            self.program = side.measurable_program(self._expected)
        except Untraceable as error:
            self.obstacle = str(error)
        # A recording of PyTorch holds only the branches that Python took on the given inputs.
        self.is_pytorch = bool(self.program and any(op.origin for op in self.program.block.walk()))
        self.first_call, self._run_cost, self._is_compiled = _OPAQUE_FIRST_CALL, _OVERHEAD, False
        self._max_steps, self.given, self._undefined = _MOST_STEPS, None, set[Any]()
        if self.program:
            self._estimate(self.program)
            try:
                self.given = watch_run(self.program, _MOST_STEPS)
            except Exception:  # Any operation may refuse to run alone, and the function can still be called.
                return
            self.coverage.add(self.given)
            self._max_steps, self._undefined = _LONGER_LOOPS * self.given.steps + 1000, self.given.undefined

    def _estimate(self, program: Program) -> None:
        costs, idle = costs_of(program.block), costs_of(program.block, runs=0)
        self.first_call, self._run_cost = costs.compiled, _WATCHING * (costs.with_numpy - idle.with_numpy)
        self.work += idle.with_numpy + self._run_cost
        # A long scan is far cheaper compiled. A while loop is not compiled, since it might never end.
        if self._run_cost > costs.compiled and all(op.name != "while" for op in program.block.walk()):
            self._is_compiled, self._run_cost = True, costs.running
            self.work += costs.compiling

    def run(self, values: Values, side: Callable[[], Side], must_watch: bool = False) -> _Run:
        """Run on changed leaves. Raises `TooManySteps`, and whatever the function raises."""
        self.work += _OVERHEAD + self._run_cost
        if (program := self._program_for(values, side)) is None:
            if self.program and any(map(self._is_resized, values.items())):
                self.work += 0 if self.is_pytorch else self.first_call
            return _Run(_arrays(side().outputs()))
        assert self.program
        is_same = program.block is self.program.block
        if self._is_compiled and is_same and not must_watch:
            outputs = map(to_host, CompiledRun(program, PLAIN)())
            return _Run(_only_arrays(dict(zip(program.names, outputs, strict=True))), program)
        if self._is_compiled or not is_same:
            self.work += costs_of(program.block).with_numpy
        has_while = any(op.name == "while" for op in program.block.walk())
        watched = watch_run(program, self._max_steps if has_while else math.inf)
        return _Run(_only_arrays(watched.outputs), program, watched)

    def run_wide(self, program: Program, values: Values) -> Values:
        """Run a program in float64, with some inputs replaced."""
        self.work += _OVERHEAD + self._run_cost
        program = _with_inputs(program, values)
        if self._is_compiled:
            outputs = list(map(to_host, CompiledRun(program, wide(64))()))
        else:
            outputs = [
                x.value for x in run_stepwise(program, wide(64), use_numpy=True, max_steps=_MOST_STEPS)
            ]
        return _only_arrays(dict(zip(program.names, outputs, strict=True)))

    def undefined(self, run: _Run) -> set[str]:
        """Name what a run left undefined, at lines where the given inputs did not."""
        return {what for what, _ in run.watched.undefined - self._undefined} if run.watched else set()

    def _is_resized(self, item: tuple[Path, np.ndarray]) -> bool:
        assert self.program
        inputs = dict(zip(self.program.argument_paths, self.program.block.inputs, strict=False))
        return item[0] in inputs and inputs[item[0]].shape != item[1].shape

    def _program_for(self, values: Values, side: Callable[[], Side]) -> Program | None:
        if self.program is None or self.given is None or self.is_pytorch:
            return None
        if values.keys() <= set(self.program.argument_paths) and not any(
            map(self._is_resized, values.items())
        ):
            return _with_inputs(self.program, values)
        self.work += _TRACING * sum(1 for _ in self.program.block.walk())
        try:
            return side().measurable_program(self._expected)
        except Untraceable:
            return None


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
        self._options, self._expected = given[0].options, _arrays(given[1].expected())
        self._sizes = {path: _largest(x) for path, x in self._expected.items()}
        self._given_gaps = self._relative(_arrays(given[0].outputs()), self._expected)

    def reject(self, variation: Variation) -> None:
        """Take back an input that passed the screen, and that a full check could not judge."""
        if variation in self.counted:
            self.counted.remove(variation)
            self.rejected += 1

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
        has_marker = any(x.edit is Edit.PLANT and x.amount < 0 for x in variation)
        excused = {"index"} if has_marker else set()
        if self._theirs.undefined(theirs) - excused or not self._is_finite(theirs.outputs):
            return None
        try:
            ours = self._ours.run(values, lambda: side(0), moves_indices)
        except TooManySteps:
            return None
        except Exception:  # The full check will call it again, and report what it raises.
            return math.inf
        # A reference may use as a one-hot what the candidate uses as an index.
        is_free = any(x.edit in (Edit.SET, Edit.PLANT, Edit.REDRAW) for x in variation) and moves_indices
        if is_free and "index" in self._ours.undefined(ours) - excused:
            return None
        gap = self._significant_gap(ours.outputs, theirs, values)
        for runner, run in ((self._ours, ours), (self._theirs, theirs)):
            if run.watched and gap is not None:
                runner.coverage.add(run.watched)
        return gap

    def _is_finite(self, outputs: Values) -> bool:
        """A leaf may hold infinities or NaN only if it does on the given inputs too."""
        return all(
            not test(x).any() or (path in self._expected and test(self._expected[path]).any())
            for path, x in outputs.items()
            if is_inexact(x.dtype)
            for test in (np.isnan, np.isinf)
        )

    def _significant_gap(self, actual: Values, theirs: _Run, values: Values) -> float | None:
        expected, gaps = theirs.outputs, {}
        for path, gap in self._relative(actual, expected).items():
            unit = max(_unit(actual[path]), _unit(expected[path]))
            roundings, margin = (_HALF_ROUNDINGS, _HALF_MARGIN) if unit > FLOAT32 else (_ROUNDINGS, _MARGIN)
            if gap > max(roundings * unit, margin * self._given_gaps.get(path, 0.0)):
                gaps[path] = gap, margin, _HALF_MOST_MOVED if unit > FLOAT32 else _MOST_MOVED
        if not gaps or self._is_within_fixed_tolerance(actual, expected):
            return 0.0
        try:
            moved = self._movement(theirs, values, all(math.isinf(x[0]) for x in gaps.values()))
        except Exception:  # A reference that cannot be nudged is not known to be well conditioned.
            return None
        # One leaf that jumps shows a tie, which may reach the others in ways that these nudges did not.
        if any(moved[path] > most for path, (_, _, most) in gaps.items()):
            return None
        return max((gap for p, (gap, margin, _) in gaps.items() if gap > margin * moved[p]), default=0.0)

    def _is_within_fixed_tolerance(self, actual: Values, expected: Values) -> bool:
        if not self._options.is_fixed:
            return False
        shared = actual.keys() & expected.keys()
        ours, theirs = ({path: Leaf("", side[path]) for path in shared} for side in (actual, expected))
        return compare_leaves(ours, theirs, rtol=self._options.rtol, atol=self._options.atol).ok

    def _movement(self, theirs: _Run, values: Values, is_not_finite: bool) -> dict[Path, float]:
        """Find how far the reference moves in float64, and when its changed inputs are nudged both ways."""
        floats = {
            p: x for p, x in values.items() if self._space.arguments[p].role in (Role.FLOATS, Role.NUMBER)
        }
        rng, moved = np.random.default_rng(0), dict.fromkeys(theirs.outputs, 0.0)
        for _ in range(2 if floats else 1):
            draws = {
                path: rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
                for path, x in floats.items()
            }
            for sign in (1, -1) if floats else (1,):
                nudged = {}
                for path, x in floats.items():
                    share = _NUDGE if theirs.program else max(_NUDGE, 2 * _unit(x))
                    of_zero = _LEAST_NUDGE if is_not_finite else _NUDGE_OF_ZERO if theirs.program else share
                    draw, exact = sign * draws[path], x.astype(np.float64)
                    if "not negative" in self._space.arguments[path].structure.names:
                        draw = np.where(exact == 0, np.abs(draw), draw)
                    nudged[path] = np.asarray(exact + draw * np.where(exact == 0, of_zero, share * exact))
                for path, gap in self._relative(self._rerun(theirs, values, nudged), theirs.outputs).items():
                    moved[path] = max(moved[path], gap)
        return moved

    def _rerun(self, theirs: _Run, values: Values, nudged: Values) -> Values:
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


def _with_inputs(program: Program, values: Values) -> Program:
    own = [values.get(path, x) for path, x in zip(program.argument_paths, program.inputs, strict=False)]
    return dataclasses.replace(program, inputs=[*own, *program.inputs[len(own) :]], unroll=None)


def _arrays(leaves: Mapping[Path, Leaf]) -> Values:
    return _only_arrays({p: to_host(x) for p, (_, x) in leaves.items() if is_array(x) or is_tensor(x)})


def _only_arrays(values: Mapping[Path, Any]) -> Values:
    arrays = {path: np.asarray(x) for path, x in values.items() if isinstance(x, np.ndarray | np.generic)}
    return {path: x for path, x in arrays.items() if x.dtype.kind in "biu" or is_inexact(x.dtype)}


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _largest(x: np.ndarray) -> float:
    """Return the largest magnitude, leaving out infinities and the fills that stand for them."""
    sizes = np.abs(_widened(x))
    return float(sizes.max(initial=0.0, where=sizes < 1e30))


def _unit(x: np.ndarray) -> float:
    return unit_roundoff(x.dtype) if is_inexact(x.dtype) else 0.0
