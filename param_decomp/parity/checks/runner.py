"""Running one side of a search on varied inputs, in NumPy where it can be traced, and counting the work."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Path, is_array, is_tensor
from ..engine.arithmetic import PLAIN, wide
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of
from ..engine.stepwise import run_stepwise
from ..inputs.coverage import Coverage, Undefined, WatchedRun, watch_run
from ..programs.edits import replace_ops
from ..programs.program import Op, Program
from ..programs.trace import Untraceable
from .sides import Side

Values = Mapping[Path, np.ndarray]

# A while loop may run this many times as long as on the given inputs, which themselves get a limit in steps.
_LONGER_LOOPS, _MOST_STEPS = 4, 200_000
# In the seconds of `engine/costs.py`: a trial's own overhead, tracing one operation, and a function that
# shows no operations. Watching makes a run twice as long.
_OVERHEAD, _TRACING, _OPAQUE_FIRST_CALL, _WATCHING = 1e-3, 6e-4, 0.05, 2
# A trace costs as much as this many operations more than it has.
_TRACING_OVERHEAD = 10
# No array of a run grows past this many elements, unless the given inputs made a larger one.
_MOST_ELEMENTS = 1 << 24


class TooLarge(Exception):
    """A run at other sizes would take too much memory."""


class Run(NamedTuple):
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
        self._traces: dict[Hashable, Program | None] = {}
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

    def run(self, values: Values, side: Callable[[], Side], must_watch: bool = False) -> Run:
        """Run on changed leaves. Raises `TooManySteps`, `TooLarge`, and whatever the function raises."""
        self.work += _OVERHEAD + self._run_cost
        if (program := self._program_for(values, side)) is None:
            if self.program and any(map(self._is_resized, values.items())):
                given = self._given_inputs()
                growth = max(x.size / np.size(given[path]) for path, x in values.items() if path in given)
                self.work += growth * self._run_cost + (0 if self.is_pytorch else self.first_call)
            return Run(host_arrays(side().outputs()))
        assert self.program
        is_same = program.block is self.program.block
        if self._is_compiled and is_same and not must_watch:
            outputs = map(to_host, CompiledRun(program, PLAIN)())
            return Run(_only_arrays(dict(zip(program.names, outputs, strict=True))), program)
        if not is_same and _largest_array(program) > max(_MOST_ELEMENTS, 4 * _largest_array(self.program)):
            raise TooLarge
        if self._is_compiled or not is_same:
            self.work += costs_of(program.block).with_numpy
        has_while = any(op.name == "while" for op in program.block.walk())
        watched = watch_run(program, self._max_steps if has_while else math.inf)
        return Run(_only_arrays(watched.outputs), program, watched)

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

    def run_further(self, program: Program) -> tuple[Values, Values] | None:
        """Run a program in float64, and again with one more trip of each while loop, if it has any."""
        loops = {op: _with_one_more_trip(op) for op in program.block.walk() if op.name == "while"}
        return (self.run_wide(program, {}), self.run_wide(replace_ops(program, loops), {})) if loops else None

    def undefined(self, run: Run) -> set[Undefined]:
        """Name what a run left undefined, at lines where the given inputs did not."""
        return {what for what, _ in run.watched.undefined - self._undefined} if run.watched else set()

    def _is_resized(self, item: tuple[Path, np.ndarray]) -> bool:
        assert self.program
        inputs = dict(zip(self.program.argument_paths, self.program.block.inputs, strict=False))
        return item[0] in inputs and inputs[item[0]].shape != item[1].shape

    def _program_for(self, values: Values, side: Callable[[], Side]) -> Program | None:
        if self.program is None or self.given is None or self.is_pytorch:
            return None
        given = self._given_inputs()
        numbers = {(path, x.tobytes()) for path, x in values.items() if path not in given}
        shapes = {(path, x.shape) for path, x in filter(self._is_resized, values.items())}
        if not (key := frozenset(numbers | shapes)):
            return _with_inputs(self.program, values)
        if key not in self._traces:
            self.work += _TRACING * (_TRACING_OVERHEAD + _length(self.program))
            try:
                self._traces[key] = traced = side().measurable_program(self._expected)
            except Untraceable:
                self._traces[key] = None
            else:
                self.work += _TRACING * max(_length(traced) - _length(self.program), 0)
        return (program := self._traces[key]) and _with_inputs(program, {**given, **values})

    def _given_inputs(self) -> dict[Path, Any]:
        assert self.program
        return dict(zip(self.program.argument_paths, self.program.inputs, strict=False))


def _length(program: Program) -> int:
    return sum(1 for _ in program.block.walk())


def _largest_array(program: Program) -> int:
    return max((var.size for op in program.block.walk() for var in op.outputs), default=0)


def _with_one_more_trip(loop: Op) -> list[Op]:
    state = [dataclasses.replace(var) for var in loop.outputs]
    params = {"length": 1, "reverse": False}
    trip = dataclasses.replace(
        loop, name="scan", params=params, inputs=state, bodies=loop.bodies[1:], carried=len(state)
    )
    return [dataclasses.replace(loop, outputs=state), trip]


def _with_inputs(program: Program, values: Values) -> Program:
    own = [values.get(path, x) for path, x in zip(program.argument_paths, program.inputs, strict=False)]
    return dataclasses.replace(program, inputs=[*own, *program.inputs[len(own) :]], unroll=None)


def host_arrays(leaves: Mapping[Path, Leaf]) -> Values:
    return _only_arrays({p: to_host(x) for p, (_, x) in leaves.items() if is_array(x) or is_tensor(x)})


def _only_arrays(values: Mapping[Path, Any]) -> Values:
    arrays = {path: np.asarray(x) for path, x in values.items() if isinstance(x, np.ndarray | np.generic)}
    return {path: x for path, x in arrays.items() if x.dtype.kind in "biu" or is_inexact(x.dtype)}
