"""Running many edits of a program at once, each in a lane of its own, to see which deserve a run alone.

On small arrays an operation takes about as long for a hundred lanes as for one.
"""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.arithmetic import Arithmetic
from ..engine.costs import costs_of
from ..engine.interpreter import Interpreter
from ..engine.numpy_ops import numpy_op_for
from ..engine.stepwise import RunValue, StepwiseRunner
from ..programs.edits import replace_ops
from ..programs.program import Op, Program, Var
from .budget import Budget
from .changes import Edit
from .experiments import COMPILE_WORK, ELEMENT_WORK, STEP_WORK
from .goal import Goal

# A batch has this many lanes at most, and no value in it has more than so many elements.
_MOST_LANES, _MOST_ELEMENTS = 96, 1 << 20
# With fewer lanes little is saved.
_FEWEST_LANES = 8
# A run with one lane may take this share of what a diagnosis is allowed.
_SHARE_OF_A_RUN = 1 / 16
# Seconds, for making an edit and measuring its errors.
_EDIT_WORK = 4e-4
# So many calls of an operation take as long as compiling it for all lanes at once.
_CALLS_PER_COMPILE = 400
# All lanes would follow lane 0 through these.
_UNSCREENED = frozenset({"while", "shard_map"})
_TAKE_INDICES_FROM_LANE_0 = frozenset({"dynamic_slice", "dynamic_update_slice"})


class Screen:
    """Gives the errors of a program's outputs under each of up to `size` edits."""

    def __init__(self, program: Program, arithmetic: Arithmetic, goal: Goal, budget: Budget) -> None:
        self._program, self._goal, self._budget = program, goal, budget
        ops = list(program.block.walk())
        largest = max((var.size for op in ops for var in op.outputs), default=1)
        lanes = min(_MOST_LANES, _MOST_ELEMENTS // max(largest, 1))
        self.is_usable = (
            lanes >= _FEWEST_LANES
            and _UNSCREENED.isdisjoint(op.name for op in ops)
            and costs_of(program.block).with_numpy < _SHARE_OF_A_RUN * budget.allowance
        )
        self.size = lanes if self.is_usable else 1
        self._runner = _LaneRunner(program, arithmetic, budget, self.size)

    def residuals(self, edits: Sequence[Edit]) -> list[np.ndarray | None]:
        """Return each edit's errors in sigmas, or None for one that can only be run alone."""
        if not (self.is_usable and edits):
            return [None] * len(edits)
        self._budget.work += _EDIT_WORK * len(edits)
        try:
            outputs = dict(zip(self._program.names, self._runner.run_edits(edits), strict=True))
        except Exception:  # One edit may make a value that a later operation refuses.
            return [None] * len(edits)
        return [
            None
            if lane in self._runner.dropped
            else self._goal.residual({path: _lane_of(x.lanes, lane)[0, ...] for path, x in outputs.items()})
            for lane in range(1, len(edits) + 1)
        ]


class _LaneRunner(StepwiseRunner):
    """Lane 0 is the program as it is. Any other has one edit's operations in the place of some."""

    def __init__(self, program: Program, arithmetic: Arithmetic, budget: Budget, most_edits: int) -> None:
        super().__init__(arithmetic, use_numpy=True)
        self._program, self._budget, self._most = program, budget, most_edits
        self._calls = collections.Counter[Hashable]()
        ops = list(program.block.walk())
        self._known = {*program.block.inputs, *(var for op in ops for var in (*op.inputs, *op.outputs))}
        self._known |= {var for op in ops for body in op.bodies for var in body.inputs}
        self._signatures = {op.signature for op in ops if not numpy_op_for(op)}
        self._is_in_numpy: dict[Op, bool] = {}

    def run_edits(self, edits: Sequence[Edit]) -> list[RunValue]:
        """Run the program with an edit in each lane. The lanes in `dropped` then mean nothing."""
        self._edits = dict(enumerate(edits, 1))
        self.dropped = {lane for lane, edit in self._edits.items() if any(op.bodies for op in edit.ops)}
        # The values that only one lane's operations make or read.
        self._private: dict[int, dict[Var, Any]] = collections.defaultdict(dict)
        self._inputs: dict[Var, dict[int, Any]] = collections.defaultdict(dict)
        lanes: dict[Op, list[int]] = collections.defaultdict(list)
        for lane, edit in ((i, x) for i, x in self._edits.items() if i not in self.dropped):
            for op in edit.ops:
                lanes[op].append(lane)
            for var, value in edit.inputs.items():
                held = np.asarray(value, self.arithmetic.input_dtype(var))[None]
                if var in self._known:
                    self._inputs[var][lane] = held
                else:
                    self._private[lane][var] = held
        self._edited = {self._reading_all(op, some): (op, some) for op, some in lanes.items()}
        return self.run(replace_ops(self._program, {op: [new] for new, (op, _) in self._edited.items()}))

    def _reading_all(self, op: Op, lanes: Sequence[int]) -> Op:
        """Copy an operation, with all that its replacements read from the program as further inputs."""
        read = dict.fromkeys(var for lane in lanes for new in self._edits[lane].ops[op] for var in new.inputs)
        further = [var for var in read if var in self._known and var not in op.outputs]
        return dataclasses.replace(op, inputs=[*op.inputs, *further])

    def show(self, op: Op | None, var: Var, lanes: Any, parents: Sequence[Any]) -> RunValue:
        return RunValue(self._with_lanes(lanes, self._inputs[var]) if var in self._inputs else lanes, None)

    def operation(self, op: Op, operands: list[RunValue]) -> Sequence[RunValue]:
        values = [x.lanes for x in operands]
        if op not in self._edited:
            return [RunValue(x, None) for x in self._apply(op, values)]
        own, lanes = self._edited[op]
        shared, replaced = dict(zip(op.inputs, values, strict=True)), {}
        for lane in (x for x in lanes if x not in self.dropped):
            try:
                replaced[lane] = self._apply_replacement(own, lane, shared)
            except Exception:  # An edit may be nonsense that no operation accepts.
                self.dropped.add(lane)
        return [
            RunValue(self._with_lanes(result, {lane: x[i] for lane, x in replaced.items()}), None)
            for i, result in enumerate(self._apply(own, values[: len(own.inputs)]))
        ]

    def control(
        self, op: Op, operands: list[RunValue], interpreter: Interpreter[RunValue]
    ) -> Sequence[RunValue]:
        if op.name == "cond":
            self.dropped.update(_lanes_that_differ([operands[0].lanes]))
        return super().control(op, operands, interpreter)

    def _apply_replacement(self, op: Op, lane: int, shared: Mapping[Var, Any]) -> list[Any]:
        private = self._private[lane]

        def read(var: Var) -> Any:
            if var in shared:
                return _lane_of(shared[var], lane)
            return private[var] if var.literal is None else self.literal(var).lanes

        for new in self._edits[lane].ops[op]:
            private.update(zip(new.outputs, self._apply(new, [*map(read, new.inputs)]), strict=True))
        return [private[var] for var in op.outputs]

    def _apply(self, op: Op, values: list[Any]) -> list[Any]:
        """Carry out an operation for all lanes: at once in NumPy, or else for each that is unlike lane 0."""
        if op not in self._is_in_numpy:
            self._is_in_numpy[op] = bool(numpy_op_for(op))
            if not self._is_in_numpy[op] and op.signature not in self._signatures:
                self._signatures.add(op.signature)
                self._budget.work += COMPILE_WORK
        is_at_once = self._is_in_numpy[op] and op.name not in _TAKE_INDICES_FROM_LANE_0
        if is_at_once or all(len(x) == 1 for x in values):
            results = [x.lanes for x in super().operation(op, [RunValue(x, None) for x in values])]
            self._budget.work += STEP_WORK / 2 + ELEMENT_WORK * sum(x.size for x in results)
            return results
        others = [lane for lane in _lanes_that_differ(values) if lane not in self.dropped]
        self._calls[op.signature] += len(others)
        if self._calls[op.signature] > _CALLS_PER_COMPILE and not self._is_in_numpy[op]:
            return self._apply_compiled(op, values)
        each = {lane: self._apply(op, [_lane_of(x, lane) for x in values]) for lane in (0, *others)}
        self._budget.work += STEP_WORK / 2 * len(each)
        return [self._with_lanes(x, {lane: each[lane][i] for lane in others}) for i, x in enumerate(each[0])]

    def _apply_compiled(self, op: Op, values: list[Any]) -> list[Any]:
        """Carry out an operation that is compiled for the most lanes, so that every batch can use it."""
        if (key := (op.signature, *(len(x) > 1 for x in values))) not in self._signatures:
            self._signatures.add(key)
            self._budget.work += 2 * COMPILE_WORK
        rows = np.arange(self._most + 1).clip(max=len(self._edits))
        results = super().operation(op, [RunValue(x[rows] if len(x) > 1 else x, None) for x in values])
        self._budget.work += 4 * STEP_WORK + ELEMENT_WORK * sum(x.lanes.size for x in results)
        return [x.lanes[: len(self._edits) + 1] for x in results]

    def _with_lanes(self, lanes: Any, others: Mapping[int, Any]) -> Any:
        """Put other values in some lanes, and drop each lane whose value is of another type."""
        fitting = {
            lane: x
            for lane, x in others.items()
            if isinstance(x, np.ndarray) and (x.dtype, x.shape[1:]) == (lanes.dtype, lanes.shape[1:])
        }
        self.dropped.update(others.keys() - fitting.keys())
        if not fitting:
            return lanes
        result = np.broadcast_to(lanes, (len(self._edits) + 1, *lanes.shape[1:])).copy()
        for lane, value in fitting.items():
            result[lane] = value[0]
        return result


def _lane_of(lanes: Any, lane: int) -> Any:
    return lanes if len(lanes) == 1 else lanes[lane : lane + 1]


def _lanes_that_differ(values: Sequence[Any]) -> list[int]:
    differing = ((x != x[:1]).reshape(len(x), -1).any(1) for x in values if len(x) > 1)
    return sorted({int(lane) for x in differing for lane in np.flatnonzero(x) if lane})
