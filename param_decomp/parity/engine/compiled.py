"""The runner that compiles a whole program once, to run it many times. A scan stays a scan."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from cachetools.keys import hashkey
from jax import lax

from ..comparison.tolerances import is_inexact
from ..programs.jax_internals import known_options
from ..programs.program import Block, Op, Program, Var
from ..progress import advance, run_interruptibly, stage
from .arithmetic import Arithmetic
from .host import default_device, host_for
from .interpreter import Interpreter, branch_for_platform, engine_settings
from .lanes import lane_zero

# jaxlib 0.10.2 miscompiles some batched reductions in its YNN fusions. A run that is meant to catch that
# in the reference cannot use them.
_NO_YNN_FUSIONS = (("xla_cpu_experimental_ynn_fusion_type", ""),)
# These halve the time to compile, and cost little when the program runs.
_FAST_COMPILE = (("xla_cpu_use_fusion_emitters", False), ("xla_llvm_disable_expensive_passes", True))
_OPTIMISED = (("xla_backend_optimization_level", 1),)
# Unoptimised code compiles in a quarter of the time and runs at half the speed or less.
_UNOPTIMISED = (("xla_backend_optimization_level", 0), ("xla_cpu_parallel_codegen_split_count", 1))
# Optimising takes about as long for each operation as unoptimised code loses on this many elements.
_OPTIMISE_FROM_ELEMENTS = 3e4
# A lane that decides for itself may need longer to converge than lane 0, or never do so. It is stopped at
# twice lane 0's trips and this many more, which is room for a line search that lane 0 ended at once.
_EXTRA_TRIPS = 16
# Each compiled program holds megabytes of code. A check uses up to four, and its neighbour often the same.
_KEPT_PROGRAMS = 16

_executables: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class CompiledRun:
    """A program in some arithmetic, ready to be called with the arithmetic's controls."""

    def __init__(self, program: Program, arithmetic: Arithmetic) -> None:
        self._x64, self._host = program.x64 or arithmetic.bits == 64, host_for(program)
        inputs = [
            x if isinstance(x, jax.Array) else np.asarray(x, arithmetic.input_dtype(var))
            for x, var in zip(program.inputs, program.block.inputs, strict=True)
        ]
        with engine_settings(self._x64, self._host):
            self._function = jit_block(program.block, arithmetic)
            self.inputs = [
                x if isinstance(x, jax.Array) and not self._host else jax.device_put(x, self._host)
                for x in inputs
            ]

    def __call__(self, controls: Any = None) -> list[Any]:
        """Run the program and return its outputs. Under noise each has a leading axis of lanes."""
        with engine_settings(self._x64, self._host):
            given = self.inputs, controls
            key = jax.tree.structure(given), *map(_type_and_placement, jax.tree.leaves(given))
            known = _executables.setdefault(self._function, {})
            if key not in known:
                with stage("compiling"):
                    known[key] = run_interruptibly(self._function.lower(*given).compile)  # type: ignore[attr-defined]
            outputs = known[key](*given)
            return list(run_interruptibly(lambda: jax.block_until_ready(outputs)))


def _type_and_placement(value: Any) -> Hashable:
    return jax.typeof(value), getattr(value, "sharding", None), getattr(value, "committed", None)


def _cache_key(block: Block, arithmetic: Arithmetic, lanes: Sequence[bool] = ()) -> Hashable:
    return hashkey(block.signature, arithmetic.key, default_device().platform, tuple(lanes))


@cachetools.cached(cachetools.LRUCache(_KEPT_PROGRAMS), key=_cache_key, lock=threading.Lock())
def jit_block(block: Block, arithmetic: Arithmetic, lanes: Sequence[bool] = ()) -> Callable[..., Any]:
    """Return a jitted function of the inputs and the controls. `lanes` says which inputs have a lane axis."""

    def run(inputs: list[Any], controls: Any) -> list[Any]:
        return _TracingRunner(arithmetic, controls).run(block, inputs)

    axes = [0 if has_lanes else None for has_lanes in lanes] or None
    operations = sum(not op.bodies for op in block.walk())
    # Tracing one lane first and batching that is faster than tracing under vmap.
    function = jax.vmap(jax.jit(run), (axes, 0)) if arithmetic.noise else run
    return jit_for_few_runs(function, sum(_elements_per_op(block)) / max(operations, 1))


def jit_for_few_runs(function: Callable[..., Any], elements: float) -> Callable[..., Any]:
    """Jit a function with options that favour compiling quickly over running quickly.

    `elements` is the mean number of elements that one of its operations writes.
    """
    if default_device().platform != "cpu":
        return jax.jit(function)
    effort = _UNOPTIMISED if elements < _OPTIMISE_FROM_ELEMENTS else _OPTIMISED
    return jax.jit(function, compiler_options=known_options(*_NO_YNN_FUSIONS, *_FAST_COMPILE, *effort))


def _elements_per_op(block: Block) -> Iterator[float]:
    """Yield the number of elements that each operation writes, over all the trips of its bodies."""
    for op in block.ops:
        inner = sum(sum(_elements_per_op(body)) for body in op.bodies)
        yield sum(var.size for var in op.outputs) + op.likely_trips * inner


def _has_io(op: Op) -> bool:
    """Return whether control flow contains an effect, in which case all lanes must follow lane 0.

    Lanes that take different branches all run both of them, which must not happen to an effect.
    """
    return any(each.name == "io_callback" for body in op.bodies for each in body.walk())


class _TracingRunner:
    """A `Runner` whose values are tracers, and whose control flow is JAX's."""

    def __init__(self, arithmetic: Arithmetic, controls: Any) -> None:
        self.arithmetic, self.controls = arithmetic, controls
        self.interpreter = Interpreter[Any](self)

    def run(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        return [self.arithmetic.widen(output) for output in self.interpreter.run(block, inputs)]

    def literal(self, var: Var) -> Any:
        # A Python scalar would take its dtype from the x64 setting, which may not be that of the trace.
        return np.asarray(var.literal, var.dtype)

    def operation(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        advance()
        override = self.arithmetic.override_for(op)
        return self.arithmetic.apply(
            op, override, operands, override and self.arithmetic.controls_for(op, self.controls)
        )

    def control(self, op: Op, operands: list[Any], interpreter: Interpreter[Any]) -> Sequence[Any]:
        methods = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        with op.primitive.context():
            return methods[op.name](op, operands)

    def _scan(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(op.bodies[0], [*carry, *xs])
            return results[: op.carried], results[op.carried :]

        start = [self.arithmetic.widen(operand) for operand in operands[: op.carried]]
        if noise := self.arithmetic.noise:
            # A carry that only gains its lanes inside the body would have vmap go over the body twice.
            start = [
                jnp.where(self.controls.seed > 0, x, x)
                if var in noise.facts.noisy and is_inexact(var.dtype)
                else x
                for x, var in zip(start, op.bodies[0].inputs, strict=False)
            ]
        carry, ys = lax.scan(body, start, operands[op.carried :], **op.params)
        return [*carry, *ys]

    def _while(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        test, body = op.bodies

        def should_continue(state: tuple[Any, Any, list[Any]]) -> Any:
            active, trips = jnp.any(state[0]), state[1]
            if not self.arithmetic.noise:
                return active
            if _has_io(op):
                return lane_zero(active)
            return active & (lane_zero(active) | (trips < 2 * lane_zero(trips) + _EXTRA_TRIPS))

        def trip(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            active, trips, carry = state
            results = self.run(body, carry)
            if np.ndim(active):  # A vmapped loop has a predicate for each row, and finished rows stand still.
                results = [
                    lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
                    for new, old in zip(results, carry, strict=True)
                ]
            return self.run(test, results)[0], trips + 1, results

        start = [self.arithmetic.widen(operand) for operand in operands]
        return lax.while_loop(should_continue, trip, (self.run(test, start)[0], np.int32(0), start))[2]

    def _cond(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        simulation = self.arithmetic.simulation
        if branch := branch_for_platform(op, simulation.platform if simulation else None):
            return self.run(branch, [])
        if not (self.arithmetic.noise and _has_io(op)):
            return list(
                lax.switch(operands[0], [functools.partial(self.run, each, []) for each in op.bodies])
            )
        # JAX cannot batch a cond that has effects. It can batch a loop of one trip or none.
        results = [self.arithmetic.widen(jnp.zeros(var.shape, var.dtype)) for var in op.outputs]
        for number, each in enumerate(op.bodies):
            trips = (lane_zero(operands[0]) == number).astype(np.int32)
            results = lax.fori_loop(0, trips, lambda *_, body=each: self.run(body, []), results)
        return results

    def _shard_map(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """Run a shard_map. Outputs of its body that have no spec get a leading axis of shards."""
        specs, count = op.params["out_specs"], len(op.params["out_specs"])
        across = jax.sharding.PartitionSpec(tuple(sorted(op.params["axis_names"])))

        def body(*shards: Any) -> tuple[Any, ...]:
            results = list(map(jnp.asarray, self.run(op.bodies[0], shards)))
            return (*results[:count], *(result[None] for result in results[count:]))

        options = {**op.params, "out_specs": (*specs, *[across] * (len(op.outputs) - count))}
        # The stepwise runner's values come from the host, and have lost any explicit sharding.
        shardings = [var.type.sharding for var in op.inputs]  # type: ignore[attr-defined]
        operands = [
            jax.sharding.reshard(x, to) if any(to.spec) else x
            for x, to in zip(operands, shardings, strict=True)
        ]
        return list(jax.shard_map(body, **options)(*operands))
