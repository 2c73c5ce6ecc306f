"""The runner that does one operation at a time, with loops unrolled, and shows each value to a watcher.

Each kind of operation is compiled once for its shapes, however often it occurs and in whichever program.
Where the caller allows it, the commonest run in NumPy and are not compiled at all.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from cachetools.keys import hashkey

from ..programs.jax_internals import is_reduced
from ..programs.program import Block, Op, Program, Var
from ..progress import advance
from .arithmetic import Arithmetic, Override
from .compiled import jit_block, jit_for_few_runs
from .host import default_device, host_for
from .interpreter import Interpreter, branch_for_platform, engine_settings
from .noise_model import OpNoise
from .numpy_noise import NumpyNoise, with_noise
from .numpy_ops import KEEP_DTYPE, numpy_op_for
from .rules.widths import TO_FLOAT32

# A transformer and its gradients have about 300 kinds of operation, and each takes some 100 kB compiled.
_KEPT_OPERATIONS = 2048
# The clock is read after this many operations, which on small arrays take about a millisecond.
_STEPS_PER_CLOCK_READ = 32

_Plan = Callable[[list[Any]], Sequence[Any]]
"""One operation of one run, from the lanes of its operands to those of its results."""


class TooManySteps(Exception):
    """A loop has run for longer than was guessed, and the program is better compiled."""


class Trip(NamedTuple):
    """One trip of a scan or a while loop."""

    loop: Op
    number: int


class SeenValue(NamedTuple):
    """A value as the watcher sees it. Inputs and constants have no `op`."""

    op: Op | None
    var: Var
    trips: tuple[Trip, ...]
    value: Any
    noisy_values: Sequence[Any]  # The same value in each noisy lane; none if noise has not moved it.
    parents: list[Any]  # What the watcher returned for the values that this one was made from.


class RunValue(NamedTuple):
    """A value of the run, on the host. Its `annotation` is what the watcher returned for it."""

    lanes: Any  # With a leading axis, of length 1 unless noise has moved the value.
    annotation: Any
    # For a scan's stacked output, the annotation of the value that each row came from.
    row_annotations: Sequence[Any] = ()

    @property
    def value(self) -> Any:
        return self.lanes[0, ...]


def run_stepwise(
    program: Program,
    arithmetic: Arithmetic,
    controls: Any = None,
    watch: Callable[[SeenValue], Any] | None = None,
    *,
    use_numpy: bool = False,
    max_steps: float = math.inf,
) -> list[RunValue]:
    """Run a program and return its outputs. Raise `TooManySteps` after `max_steps` operations.

    Under noise, `use_numpy` needs lanes that all replay the decisions of lane 0.
    """
    return StepwiseRunner(arithmetic, controls, watch, use_numpy, max_steps).run(program)


def _to_numpy(value: Any, dtype: Any = None) -> Any:
    """Convert to NumPy, which slices and stacks without compiling. Typed keys must stay with JAX."""
    return (
        np.asarray(value, dtype) if isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype) else value
    )


class StepwiseRunner:
    """A `Runner` whose values are concrete, and whose control flow is Python's."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        controls: Any = None,
        watch: Callable[[SeenValue], Any] | None = None,
        use_numpy: bool = False,
        max_steps: float = math.inf,
    ) -> None:
        self.arithmetic, self.controls, self.watch = arithmetic, controls, watch
        self.trips: tuple[Trip, ...] = ()
        self.platform = ""
        self._use_numpy, self._max_steps, self._steps = use_numpy, max_steps, 0
        self._noise = NumpyNoise(controls) if use_numpy and arithmetic.noise else None
        self._plans: dict[Op, _Plan] = {}

    def run(self, program: Program) -> list[RunValue]:
        """Run a program and return its outputs. A later run reuses the plans of the operations it shares."""
        arithmetic, self.trips, self._steps = self.arithmetic, (), 0
        with (
            engine_settings(program.x64 or arithmetic.bits == 64, host := host_for(program)),
            np.errstate(all="ignore"),
        ):
            self.platform = default_device().platform
            values = jax.device_put(program.inputs, host) if host else program.inputs
            given = [
                self.show(None, var, _to_numpy(x, arithmetic.input_dtype(var))[None], [])
                for x, var in zip(values, program.block.inputs, strict=True)
            ]
            outputs = Interpreter(self).run(program.block, given)
            return [output._replace(lanes=arithmetic.widen(output.lanes)) for output in outputs]

    def show(self, op: Op | None, var: Var, lanes: Any, parents: Sequence[Any]) -> RunValue:
        """Show a value to the watcher, and keep what that returns."""
        if self.watch is None:
            return RunValue(lanes, None)
        return RunValue(
            lanes, self.watch(SeenValue(op, var, self.trips, lanes[0, ...], lanes[1:], list(parents)))
        )

    def literal(self, var: Var) -> RunValue:
        return self.show(None, var, np.asarray(var.literal, var.dtype)[None], [])

    def operation(self, op: Op, operands: list[RunValue]) -> Sequence[RunValue]:
        self._steps += 1
        if self._steps % _STEPS_PER_CLOCK_READ == 0:
            advance()
            if self._steps > self._max_steps:
                raise TooManySteps
        if op not in self._plans:
            self._plans[op] = (self._numpy_plan(op) if self._use_numpy else None) or self._compiled_plan(op)
        results, annotations = self._plans[op]([x.lanes for x in operands]), [x.annotation for x in operands]
        return [
            self.show(op, var, lanes, annotations) for var, lanes in zip(op.outputs, results, strict=True)
        ]

    def _numpy_plan(self, op: Op) -> _Plan | None:
        """Return a plan that runs the operation in NumPy, or None if it needs JAX."""
        function, override, noise = numpy_op_for(op), self.arithmetic.override_for(op), self._noise
        if function is None or (override and not isinstance(override, OpNoise)):
            return None
        if op.name in KEEP_DTYPE and not override:
            return lambda operands: _as_list(function(op, *operands))
        widths = self.arithmetic.widths
        given = [widths.get(var.dtype) or TO_FLOAT32.get(var.dtype, var.dtype) for var in op.inputs]
        dtype = widths.get(op.outputs[0].dtype, op.outputs[0].dtype)

        def compute(operands: Sequence[Any]) -> list[Any]:
            return [x.astype(dtype, copy=False) for x in _as_list(function(op, *operands))]

        run: _Plan | None = compute
        if isinstance(override, OpNoise):
            run = with_noise(op, override, noise, compute) if noise else None
        if run is None:
            return None
        return lambda operands: run(
            [x.astype(wanted, copy=False) for x, wanted in zip(operands, given, strict=True)]
        )

    def _compiled_plan(self, op: Op) -> _Plan:
        override, bits = self.arithmetic.override_for(op), self.arithmetic.bits
        op_controls = override and self.arithmetic.controls_for(op, self.controls)

        def plan(operands: list[Any]) -> list[Any]:
            lanes = tuple(len(x) > 1 for x in operands)
            is_batched = any(lanes) or bool(override and self.arithmetic.noise)
            function = jit_op(op, bits, override, lanes if is_batched else None, self.platform)
            results = map(_to_numpy, function(_drop_single_lanes(operands), op_controls))
            return [_merge_equal_lanes(result) if is_batched else result[None] for result in results]

        return plan

    def control(
        self, op: Op, operands: list[RunValue], interpreter: Interpreter[RunValue]
    ) -> Sequence[RunValue]:
        if op.name == "cond":
            index = int(np.clip(operands[0].value, 0, len(op.bodies) - 1))
            return interpreter.run(branch_for_platform(op) or op.bodies[index], [])
        if op.name == "shard_map":
            return self._shard_map(op, [*operands, *map(interpreter.read, op.bodies[0].free)])
        outside = self.trips

        def trip(number: int, block: Block, inputs: Sequence[RunValue]) -> list[RunValue]:
            self.trips = (*outside, Trip(op, number))
            results = interpreter.run(block, inputs)
            self.trips = outside
            return results

        return (self._scan if op.name == "scan" else self._while)(op, operands, trip)

    def _scan(
        self, op: Op, operands: list[RunValue], trip: Callable[..., list[RunValue]]
    ) -> Sequence[RunValue]:
        (body,), carry = op.bodies, operands[: op.carried]
        stacks = [_Stack(var) for var in op.outputs[op.carried :]]
        for number in range(op.params["length"])[:: -1 if op.params["reverse"] else 1]:
            xs = [
                RunValue(x.lanes[:, number], x.row_annotations[number])
                if x.row_annotations
                else self.show(op, var, x.lanes[:, number], [x.annotation])
                for x, var in zip(operands[op.carried :], body.inputs[op.carried :], strict=True)
            ]
            results = trip(number, body, [*carry, *xs])
            carry = results[: op.carried]
            for stack, row in zip(stacks, results[op.carried :], strict=True):
                stack.put(number, self.arithmetic.widen(row.lanes), row.annotation)
        return [
            *carry,
            *(
                self.show(op, s.var, s.lanes, s.annotations)._replace(row_annotations=s.annotations)
                for s in stacks
            ),
        ]

    def _while(
        self, op: Op, operands: list[RunValue], trip: Callable[..., list[RunValue]]
    ) -> Sequence[RunValue]:
        """Run a while loop. Every lane makes as many trips as lane 0."""
        (test, body), number = op.bodies, 0
        while (active := trip(number, test, operands)[0].value).any():
            results = trip(number, body, operands)
            # A vmapped loop has a predicate for each row, and finished rows stand still.
            if not active.all():
                outside, self.trips = self.trips, (*self.trips, Trip(op, number))
                for i, (var, new, old) in enumerate(zip(op.outputs, results, operands, strict=True)):
                    rows = active.reshape(active.shape + (1,) * (len(var.shape) - active.ndim))
                    lanes = _to_numpy(jnp.where(rows, *self._align_lanes([new, old])))
                    results[i] = self.show(op, var, lanes, [new.annotation, old.annotation])
                self.trips = outside
            operands, number = results, number + 1
        return operands

    def _shard_map(self, op: Op, given: list[RunValue]) -> Sequence[RunValue]:
        """Compile a shard_map whole, as its devices run together, and expose each inner result."""
        (body,), count = op.bodies, len(op.outputs)
        inner = [(each, var) for each in body.ops for var in each.outputs if isinstance(var.dtype, np.dtype)]
        inner = [(each, var) for each, var in inner if not is_reduced(var.type)]  # JAX cannot stack those.
        exposed = [var for _, var in inner]
        outputs = [*op.outputs, *map(dataclasses.replace, exposed)]
        whole = dataclasses.replace(
            op, outputs=outputs, bodies=(Block(body.inputs, body.ops, [*body.outputs, *exposed]),)
        )
        # One variable may be two of the operands, so each gets one of its own.
        whole.inputs = [dataclasses.replace(var, literal=None) for var in op.inputs]
        block = Block([*whole.inputs, *body.free], [whole], outputs)
        function = jit_block(block, self.arithmetic, [len(x.lanes) > 1 for x in given])
        results = [
            _to_numpy(x) for x in function(_drop_single_lanes([x.lanes for x in given]), self.controls)
        ]
        results = [_merge_equal_lanes(x) if self.arithmetic.noise else x[None] for x in results]
        annotations = {var: x.annotation for var, x in zip([*body.inputs, *body.free], given, strict=True)}
        for (each, var), lanes in zip(inner, results[count:], strict=True):
            shards = lanes[:, :1] if (lanes[0] == lanes[0, :1]).all() else lanes
            annotations[var] = self.show(
                each, var, shards, [annotations[read] for read in each.reads if read in annotations]
            ).annotation
        return [
            self.show(op, var, lanes, [annotations[source]] if source in annotations else [])
            for var, source, lanes in zip(op.outputs, body.outputs, results, strict=False)
        ]

    def _align_lanes(self, values: Sequence[RunValue]) -> list[Any]:
        """Return the values in one dtype, and with equally many lanes."""
        count = max(len(x.lanes) for x in values)
        return [
            self.arithmetic.widen(x.lanes if len(x.lanes) == count else x.lanes.repeat(count, 0))
            for x in values
        ]


class _Stack:
    """A scan's stacked output. Rows go in as they are made, since a stack of gradients is a model's size."""

    def __init__(self, var: Var) -> None:
        self.var, self.annotations = var, [None] * var.shape[0]
        self._numpy: Any = np if isinstance(var.dtype, np.dtype) else jnp
        self.lanes = self._numpy.zeros((1, 0, *var.shape[1:]), var.dtype)

    def put(self, number: int, lanes: Any, annotation: Any) -> None:
        if not self.lanes.shape[1]:
            self.lanes = self._numpy.zeros((len(lanes), *self.var.shape), lanes.dtype)
        elif len(self.lanes) < len(lanes):
            self.lanes = self.lanes.repeat(len(lanes), 0)
        if self._numpy is np:
            self.lanes[:, number] = lanes
        else:
            self.lanes = self.lanes.at[:, number].set(lanes)
        self.annotations[number] = annotation


@cachetools.cached(
    cachetools.LRUCache(_KEPT_OPERATIONS),
    key=lambda op, *others: hashkey(op.signature, *others),
    lock=threading.Lock(),
)
def jit_op(
    op: Op, bits: int, override: Override | None, lanes: tuple[bool, ...] | None, platform: str, /
) -> Callable[..., Any]:
    """Return one operation as a jitted function, which holds on to nothing of the run that asked for it.

    The compiler's options depend on the `platform`, so that is part of the cache's key.
    """
    apply = Arithmetic(bits).apply
    function: Callable[..., Any] = lambda values, op_controls: list(apply(op, override, values, op_controls))
    if lanes is not None:
        function = jax.vmap(function, ([0 if has_lanes else None for has_lanes in lanes], 0))
    return jit_for_few_runs(function, sum(var.size for var in op.outputs))


def _drop_single_lanes(operands: Sequence[Any]) -> list[Any]:
    return [lanes if len(lanes) > 1 else lanes[0, ...] for lanes in operands]


def _merge_equal_lanes(lanes: Any) -> Any:
    """Keep only one lane if noise has moved nothing."""
    are_equal = isinstance(lanes, np.ndarray) and all(np.array_equal(lane, lanes[0]) for lane in lanes[1:])
    return lanes[:1] if are_equal else lanes


def _as_list(results: Any) -> list[Any]:
    return results if isinstance(results, list) else [results]
