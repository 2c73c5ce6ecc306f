"""Running a changed candidate, and seeing what that does to its outputs and to the values on the way.

A run takes from the candidate's trail every value that the change does not reach, and may stop as soon as
the change has had its chance. So an experiment costs a few operations, however large the program is.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..comparison.host import rms
from ..comparison.tolerances import is_inexact
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of
from ..engine.interpreter import Interpreter
from ..engine.numpy_ops import numpy_op_for
from ..engine.stepwise import RunValue, StepwiseRunner
from ..programs.program import Op, Program, Var
from .budget import Budget
from .fingerprints import Fingerprint, fingerprint_of, finite_norm
from .frontier import Frontier
from .goal import Goal, Outputs
from .matches import MATCH
from .nodes import Node
from .trail import Trail, compared_elements

# Seconds, for setting up a run, for each operation in the program, and for each one that is recalled.
_RUN_WORK, _OP_WORK, _RECALL_WORK = 4e-4, 3e-6, 5e-6
# For each operation that is computed, with half as much again for each loop around it, and for each element
# that it reads or writes.
STEP_WORK, ELEMENT_WORK = 5e-5, 1.5e-9
# For compiling one operation, and a whole `shard_map`.
COMPILE_WORK, _SHARDED_WORK = 0.015, 0.04
# A value is compared with this many of the reference's that have its norm.
_MOST_CLOSE = 16


@dataclasses.dataclass
class Outcome:
    """What one experiment showed. It has no `outputs` if it was stopped early, or could not run."""

    outputs: Outputs | None = None
    residual: np.ndarray | None = None
    # The reference's values that the candidate lacked and now has, and how many it had and now lacks.
    gained: set[Node] = dataclasses.field(default_factory=set)
    lost: int = 0
    # The candidate's values that have become the reference's, in order.
    mended: list[Node] = dataclasses.field(default_factory=list)
    # What is gained and lost of masks and indices, which are equal by chance too often to prove anything.
    gained_integers: set[Node] = dataclasses.field(default_factory=set)
    lost_integers: int = 0
    # How many values were changed that lay as the reference's do.
    displaced: int = 0
    # How many were changed that agreed, whether or not they became others of the reference's.
    disturbed: int = 0
    watched: Fingerprint | None = None
    has_effect: bool = True

    @property
    def likeness(self) -> int:
        """How many more values the two runs have in common than before."""
        return len(self.gained) + len(self.gained_integers) - self.lost - self.lost_integers

    @property
    def misfit(self) -> float:
        return math.inf if self.residual is None else rms(self.residual)


@dataclasses.dataclass(frozen=True)
class Stop:
    """When to give up on a change that has gained nothing: past a value, or after changing so many."""

    after: Node | None = None
    patience: float = math.inf
    # Stop at `after` whatever was gained, and give its fingerprint.
    is_watching: bool = False
    # Stop once one of these is gained.
    enough: frozenset[Node] = frozenset()


class _Stopped(Exception):
    """An experiment has shown all that was asked of it."""


class Laboratory:
    """Runs variations of one program, whose own run left the `trail`."""

    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        trail: Trail,
        frontier: Frontier | None,
        goal: Goal,
        budget: Budget,
    ) -> None:
        self.program, self.trail, self.frontier, self.goal, self.budget = (
            program,
            trail,
            frontier,
            goal,
            budget,
        )
        self._arithmetic, self._runner = (
            arithmetic,
            _RecallingRunner(program, arithmetic, trail, frontier, budget),
        )
        self._size = sum(1 for _ in program.block.walk())
        self._compiled: set[Any] = set()

    def run(
        self, program: Program, stop: Stop | None = None, splice: Mapping[Node, np.ndarray] | None = None
    ) -> Outcome:
        """Run an edited program. `splice` gives other values to some nodes of the trail."""
        self.budget.work += _RUN_WORK + _OP_WORK * self._size
        outcome = self._runner.start(program, stop or Stop(), splice or {})
        try:
            if stop is None and not self.trail.outputs:
                outputs = outputs_of(program, self._arithmetic, self.budget, self._compiled)
            else:
                outputs = dict(zip(program.names, (x.value for x in self._runner.run(program)), strict=True))
            if all(np.shape(outputs[p]) == np.shape(x.value) for p, x in self.goal.standard.expected.items()):
                outcome.outputs, outcome.residual = outputs, self.goal.residual(outputs)
        except Exception:  # Besides being stopped, an edit may be nonsense that no operation accepts.
            pass
        return outcome


def outputs_of(program: Program, arithmetic: Arithmetic, budget: Budget, compiled: set[Any]) -> Outputs:
    """Run a whole program the cheapest way. The signatures of the blocks that are `compiled` are kept there.

    An edit can make a while loop endless, and only a stepwise run can be stopped.
    """
    costs, has_while = costs_of(program.block), any(op.name == "while" for op in program.block.walk())
    cost = costs.running + costs.compiling * (program.block.signature not in compiled)
    if has_while or costs.with_numpy < cost:
        runner = _RecallingRunner(program, arithmetic, None, None, budget)
        runner.start(program, Stop(), {})
        return dict(zip(program.names, (x.value for x in runner.run(program)), strict=True))
    budget.work += cost
    compiled.add(program.block.signature)
    return dict(zip(program.names, map(np.asarray, CompiledRun(program, arithmetic)()), strict=True))


class _RecallingRunner(StepwiseRunner):
    """Annotates each value with its node in the trail, or with None if the change has reached it."""

    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        trail: Trail | None,
        frontier: Frontier | None,
        budget: Budget,
    ) -> None:
        super().__init__(arithmetic, use_numpy=True)
        self._inputs, self._masks = (
            dict(zip(program.block.inputs, program.inputs, strict=True)),
            program.masks,
        )
        self._frontier, self._budget = frontier, budget
        self._twins: dict[Var, list[Node]] = collections.defaultdict(list)
        for node in trail.nodes if trail else ():
            self._twins[node.var].append(node)
        self._last = trail.nodes[-1] if trail and not trail.outputs else None
        self._targets = _Targets(frontier) if frontier else None
        self._signatures = {op.signature for op in program.block.walk() if not numpy_op_for(op)}
        self._needs_compiling: dict[Op, bool] = {}

    def start(self, program: Program, stop: Stop, splice: Mapping[Node, np.ndarray]) -> Outcome:
        """Prepare for a run, and return the outcome that it will fill in."""
        self._stop, self._splice, self._outcome = stop, splice, Outcome(has_effect=False)
        self._counts: dict[Var, int] = collections.defaultdict(int)
        self._changed_values, self._work_at_start = 0, self._budget.work
        given = zip(program.block.inputs, program.inputs, strict=True)
        self._new_inputs = {var for var, value in given if self._inputs.get(var) is not value}
        return self._outcome

    def operation(self, op: Op, operands: list[RunValue]) -> Sequence[RunValue]:
        parents, twins = [x.annotation for x in operands], [self._twin(var) for var in op.outputs]
        if all(x and x.op is op and x.parents == parents and x.value is not None for x in twins):
            self._budget.work += _RECALL_WORK
            return [self.show(op, x.var, x.value[None], parents) for x in twins if x]
        self._budget.work += STEP_WORK * (1 + len(self.trips) / 2) + ELEMENT_WORK * sum(
            var.size for var in (*op.inputs, *op.outputs)
        )
        if op not in self._needs_compiling:
            self._needs_compiling[op] = not numpy_op_for(op)
        if self._needs_compiling[op] and op.signature not in self._signatures:
            self._signatures.add(op.signature)
            self._budget.work += COMPILE_WORK
        if self._budget.work - self._work_at_start > self._budget.allowance:
            raise _Stopped
        return super().operation(op, operands)

    def control(
        self, op: Op, operands: list[RunValue], interpreter: Interpreter[RunValue]
    ) -> Sequence[RunValue]:
        self._budget.work += _SHARDED_WORK * (op.name == "shard_map")
        return super().control(op, operands, interpreter)

    def show(self, op: Op | None, var: Var, lanes: Any, parents: Sequence[Any]) -> RunValue:
        twin = self._twin(var)
        self._counts[var] += 1
        if twin and twin in self._splice:
            lanes = self._splice[twin][None]
        elif twin and self._is_unchanged(twin, op, lanes, parents):
            self._pass(twin, lanes)
            return RunValue(lanes, twin)
        if twin:
            self._outcome.has_effect = True
            self._compare(twin, lanes[0, ...])
            self._pass(twin, lanes)
        return RunValue(lanes, None)

    def _twin(self, var: Var) -> Node | None:
        """Return the node that the candidate's own run had in the place of this variable's next value."""
        twins, count = self._twins.get(var, ()), self._counts[var]
        return twins[count] if count < len(twins) else None

    def _is_unchanged(self, twin: Node, op: Op | None, lanes: Any, parents: Sequence[Any]) -> bool:
        if op is None:
            return twin.var not in self._new_inputs
        is_same_loop = op.bodies and twin.op and twin.op.params == op.params
        if (twin.op is op or is_same_loop) and twin.parents == parents:
            return True
        value = twin.value
        return (
            isinstance(value, np.ndarray) and value.dtype == lanes.dtype and np.array_equal(value, lanes[0])
        )

    def _compare(self, twin: Node, value: Any) -> None:
        if not (self._frontier and self._targets) or not isinstance(value, np.ndarray):
            return
        self._outcome.displaced += self._frontier.matcher.in_place(twin)
        if is_inexact(value.dtype) and twin.is_copied:
            return
        outcome, equal = self._outcome, self._targets.equal_to(value, self._masks)
        if is_inexact(value.dtype):
            self._changed_values += 1
            outcome.disturbed += twin in self._frontier.settled
            outcome.gained.update(*equal)
            outcome.mended += [twin] if any(equal) else []
            if not equal and twin in self._frontier.settled:
                # A part of one of the reference's values may have become another part.
                matcher, elements = self._frontier.matcher, compared_elements(value, self._masks)
                outcome.lost += bool(matcher.matches(twin)) or not matcher.has_as_part(twin, elements)
        else:
            outcome.gained_integers.update(*equal)
            outcome.lost_integers += (
                not equal and twin.fingerprint.is_varied and self._frontier.matcher.agrees(twin)
            )

    def _pass(self, twin: Node, lanes: Any) -> None:
        stop, outcome = self._stop, self._outcome
        if twin is stop.after and stop.is_watching:
            outcome.watched = fingerprint_of(
                compared_elements(lanes[0, ...], self._masks), 0.0, (), 1.0, False
            )
            raise _Stopped
        is_hopeless = not outcome.gained and (twin is stop.after or self._changed_values > stop.patience)
        if is_hopeless or twin is self._last or not stop.enough.isdisjoint(outcome.gained):
            raise _Stopped


class _Targets:
    """The reference's distinct values. Their norms rule out nearly all at little cost."""

    def __init__(self, frontier: Frontier) -> None:
        groups: dict[tuple[int, bool], dict[bytes, Node]] = collections.defaultdict(dict)
        # For each distinct value, the nodes that have it and that the candidate lacks.
        self._unmatched: dict[Node, list[Node]] = collections.defaultdict(list)
        unmatched = set(frontier.unmatched)
        for node in frontier.reference.nodes:
            is_float, fingerprint = is_inexact(node.var.dtype), node.fingerprint
            if not (is_float and node.is_copied) and fingerprint.is_varied:
                first = groups[fingerprint.family[0], is_float].setdefault(fingerprint.bins.tobytes(), node)
                self._unmatched[first] += [node] if node in unmatched else []
        self._groups: dict[tuple[int, bool], tuple[list[Node], np.ndarray, np.ndarray]] = {}
        for key, group in groups.items():
            nodes = list(group.values())
            self._groups[key] = (
                nodes,
                np.array([x.fingerprint.norm for x in nodes]),
                np.array([*map(_room, nodes)]),
            )

    def equal_to(self, value: np.ndarray, masks: Sequence[np.ndarray]) -> list[list[Node]]:
        """List the unmatched nodes of each of the reference's values that equals this one."""
        if (key := (value.size, is_inexact(value.dtype))) not in self._groups:
            return []
        (nodes, norms, room), elements = self._groups[key], compared_elements(value, masks)
        close = np.flatnonzero(np.abs(norms - finite_norm(elements)) <= room)
        if not close.size:
            return []
        own = fingerprint_of(elements, 0.0, (), 1.0, False)
        equal = (nodes[i] for i in close[:_MOST_CLOSE] if own.sigmas_from(nodes[i].fingerprint) <= MATCH)
        return [self._unmatched[node] for node in equal]


def _room(node: Node) -> float:
    """Return how far rounding may move a value's norm."""
    return (
        MATCH * node.fingerprint.mean_noise * math.sqrt(node.fingerprint.family[0])
        + 1e-9 * node.fingerprint.norm
    )
