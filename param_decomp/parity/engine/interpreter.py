"""The one interpreter. It evaluates a `Block` through JAX; subclasses change what single operations do."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from ..programs import jax_internals as versions
from ..programs.program import Block, Op, Var

Widening = Mapping[Any, np.dtype]

NARROW = (
    np.dtype(np.float16),
    *(np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))),
)
TO_FLOAT32: Widening = dict.fromkeys(NARROW, np.dtype(np.float32))
TO_FLOAT64: Widening = dict.fromkeys((*NARROW, np.dtype(np.float32)), np.dtype(np.float64)) | {
    np.dtype(np.complex64): np.dtype(np.complex128)
}

# These read the bits of their operands, or hand them to code that we cannot see.
_OPAQUE = frozenset(
    "bitcast_convert_type nextafter pure_callback io_callback ffi_call call_exported rng_bit_generator "
    "rng_uniform random_gamma new_ref empty_ref get swap addupdate freeze".split()
)
# A scatter holds its combiner as a jaxpr typed for one dtype, so it is rebuilt for a wider one.
_SCATTERS: Mapping[str, Callable[..., Any]] = {
    "scatter": lax.scatter,
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}


class Interpreter:
    """Evaluates a program, holding the dtypes in `widening` wider and unrounded. A scan stays a scan."""

    def __init__(self, widening: Widening | None = None) -> None:
        self.widening = widening or {}
        self.values: dict[Var, Any] = {}

    def run(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        """The block's outputs."""
        self.values.update(zip(block.inputs, inputs, strict=True))
        for op in block.ops:
            with op.eqn.ctx.manager:
                results = self.step(op, [self.read(var) for var in op.inputs])
            self.values.update(zip(op.outputs, results, strict=True))
            for var in block.last_reads[op]:
                del self.values[var]
        return [self.wide(self.read(var)) for var in block.outputs]

    def step(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """One operation's results, control flow included."""
        if op.bodies:
            rule: Callable[[Op, list[Any]], Sequence[Any]] = getattr(self, f"run_{op.name}")
            return rule(op, operands)
        return self.apply(op, [self.wide(operand) for operand in operands])

    def apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """The results of an operation that is not control flow. This is the method to override."""
        return self.compute(op, operands)

    def compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """What JAX gives for the operation on these widened operands."""
        params = op.params
        if self.widening and op.name == "reduce_precision" and _keeps_range(op):
            return list(operands)
        if not any(var.dtype in self.widening for var in (*op.inputs, *op.outputs)):
            return versions.bind(op.eqn.primitive, operands, params)
        if op.name in _SCATTERS and (op.name != "scatter" or params["update_jaxpr"] is None):
            options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
            return [_SCATTERS[op.name](*operands, params["dimension_numbers"], **options)]
        if op.name in _OPAQUE or versions.sub_programs(op.eqn):
            operands = [
                lax.convert_element_type(operand, var.dtype) if var.dtype in self.widening else operand
                for operand, var in zip(operands, op.inputs, strict=True)
            ]
        else:
            params = {k: self.widening.get(v, v) if isinstance(v, np.dtype) else v for k, v in params.items()}
        return [self.wide(result) for result in versions.bind(op.eqn.primitive, operands, params)]

    def read(self, var: Var) -> Any:
        if var.literal is None:
            return self.values[var]
        # A Python scalar would take its dtype from the x64 setting, which may not be that of the trace.
        return np.asarray(var.literal, var.dtype)

    def wide(self, value: Any) -> Any:
        dtype = self.widening.get(getattr(value, "dtype", None))
        return value if dtype is None or not hasattr(value, "astype") else value.astype(dtype)

    def keeps_going(self, predicate: Any, trips: Any) -> Any:
        """Whether a while loop makes another trip."""
        return predicate

    def run_scan(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(op.bodies[0], [*carry, *xs])
            return results[: op.carried], results[op.carried :]

        start = [self.wide(operand) for operand in operands[: op.carried]]
        carry, ys = lax.scan(
            body, start, operands[op.carried :], length=op.params["length"], reverse=op.params["reverse"]
        )
        return [*carry, *ys]

    def run_while(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        test, body = op.bodies

        def trip(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
            active, trips, carry = state
            results = self.run(body, carry)
            if np.ndim(active):  # A vmapped loop has a predicate for each row, and finished rows stand still.
                results = [
                    lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
                    for new, old in zip(results, carry, strict=True)
                ]
            return self.run(test, results)[0], trips + 1, results

        start = [self.wide(operand) for operand in operands]
        state = self.run(test, start)[0], np.int32(0), start
        return lax.while_loop(lambda now: self.keeps_going(jnp.any(now[0]), now[1]), trip, state)[2]

    def run_cond(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if platforms := op.params.get("branches_platforms"):
            # Branches for other platforms may hold operations that cannot be compiled here.
            backend = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
            chosen = next(i for i, names in enumerate(platforms) if names is None or backend in names)
            return self.run(op.bodies[chosen], [])
        branches = [functools.partial(self.run, branch, []) for branch in op.bodies]
        return list(lax.switch(operands[0], branches))

    def run_shard_map(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        return mapped(op, lambda shards: self.run(op.bodies[0], shards), operands, op.params["out_specs"])


def mapped(
    op: Op, body: Callable[[Sequence[Any]], Sequence[Any]], operands: Sequence[Any], out_specs: Sequence[Any]
) -> list[Any]:
    """The shard_map `op`, around another body."""
    function: Callable[..., Any] = jax.shard_map(
        lambda *shards: tuple(map(jnp.asarray, body(shards))),
        mesh=op.params["mesh"],
        in_specs=tuple(op.params["in_specs"]),
        out_specs=tuple(out_specs),
        axis_names=versions.manual_axes(op.params),
        check_vma=op.params["check_vma"],
    )
    return list(function(*operands))


def _keeps_range(op: Op) -> bool:
    """Whether a `reduce_precision` only rounds, and does not also overflow early."""
    return bool(op.params["exponent_bits"] >= jnp.finfo(op.inputs[0].dtype).nexp)
