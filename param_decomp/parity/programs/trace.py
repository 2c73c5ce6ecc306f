"""A user's function as a `Program`: what `observe` would gather, with the arguments' arrays as inputs."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path, is_array, rebuild
from ..reports.ledger import muted
from .calls import Call, differentiate, observe
from .jax_internals import has_custom_vjp, is_unreduced, without_refs
from .jaxprs import Definitions, from_jaxpr
from .program import Program

NARROWED = "narrowed argument"
"""The name that marks a 64-bit argument as rounded to 32 bits on entry."""


class Untraceable(Exception):
    """JAX cannot follow a function. The message is the reason, in one line."""


def trace(call: Call, definitions: Definitions, *, x64: bool = False) -> Program:
    """Trace a call without touching its arguments. Raises `Untraceable`."""
    x64 = x64 or bool(jax.config.read("jax_enable_x64"))
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.check_tracer_leaks(False), muted():
        try:
            jaxpr, arrays, names = _jaxpr(call, integers=True)
        except Untraceable as error:
            if "compiler_options" in str(error) and hasattr(call.fn, "__wrapped__"):
                # JAX cannot nest a jit that has options, but it can trace the function inside.
                return trace(dataclasses.replace(call, fn=call.fn.__wrapped__), definitions, x64=x64)
            try:
                # Integers that index a NumPy table or steer Python can stay concrete, as they have no noise.
                jaxpr, arrays, names = _jaxpr(call, integers=False)
            except Untraceable:
                raise error from None
        jaxpr, held = without_refs(jaxpr)

    def program(roll: bool) -> Program:
        with jax.enable_x64(x64):
            block, constants = from_jaxpr(jaxpr, definitions, roll=roll)
        if any(is_unreduced(var.type) for op in block.walk() for var in op.outputs):
            raise Untraceable("JAX allows only linear operations on an unreduced value, and noise is not one")
        block = dataclasses.replace(block, outputs=block.outputs[: len(names)])
        unroll = (lambda: program(roll=False)) if roll else None
        return Program(
            block, [*arrays, *held, *constants], len(arrays), names, x64, unroll, tuple(call.where.values())
        )

    return program(roll=True)


def first_line(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(".: ")


def _jaxpr(call: Call, integers: bool) -> tuple[Any, list[Any], dict[Path, str]]:
    """The jaxpr, the arrays that it takes, and the names of its outputs."""
    arrays: dict[Path, Any] = {}
    names: dict[Path, str] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if _is_numeric(leaf) and (integers or is_inexact(leaf.dtype)):
            arrays[path] = _accepted(leaf)
        return leaf

    def guarded(*args: Any) -> Any:
        try:
            return call.fn(*args)
        except (
            Exception
        ) as error:  # The user's function ran on real arrays, so it is tracers that it refuses.
            raise Untraceable(first_line(error)) from None

    def program(*values: Any) -> list[Any]:
        given = {
            path: checkpoint_name(value, NARROWED) if _is_rounded(array, value.dtype) else value
            for (path, array), value in zip(arrays.items(), values, strict=True)
        }
        traced = dataclasses.replace(call, fn=guarded, args=rebuild(call.args, given.get))
        leaves = differentiate(traced) if is_one_pass else observe(traced)
        names.update((path, leaf.name) for path, leaf in leaves.items() if _is_numeric(leaf.value))
        return [_accepted(leaves[path].value) for path in names]

    rebuild(call.args, collect)
    # One forward pass serves outputs and gradients, but a custom_vjp's forward rule need not be its function.
    is_one_pass = call.grad and not has_custom_vjp(_jaxpr(dataclasses.replace(call, grad=False), integers)[0])
    try:
        return jax.make_jaxpr(program)(*arrays.values()), list(arrays.values()), names
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        # A custom derivative runs outside the function's own call.
        raise Untraceable(first_line(error)) from None


def _accepted(array: Any) -> Any:
    try:
        jax.typeof(array)
    except (TypeError, ValueError):
        raise Untraceable(f"JAX has no arrays like this {type(array).__name__} of {array.dtype}") from None
    return array


def _is_rounded(array: Any, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return is_inexact(dtype) and dtype != array.dtype and not np.array_equal(array.astype(dtype), array)


def _is_numeric(leaf: Any) -> bool:
    if not is_array(leaf):
        return False
    dtype = leaf.dtype
    return not isinstance(dtype, np.dtype) or is_inexact(dtype) or dtype.kind == "b" or "int" in dtype.name
