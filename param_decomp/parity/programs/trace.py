"""A user's function as a program: what `observe` would gather, with the arguments' arrays as inputs."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path, is_array, rebuild
from ..engine.compiled import compiled, own_settings
from ..engine.interpreter import TO_FLOAT64, Interpreter
from ..reports.ledger import muted
from .calls import Arguments, Function, differentiate, observe
from .program import Block, from_jaxpr

NARROWED = "narrowed argument"
"""The name that marks a 64-bit argument as rounded to 32 bits on entry."""


class Untraceable(Exception):
    """JAX cannot follow a function. The message is the reason, in one line."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """A program, the values of its inputs, and the path and name of each output."""

    block: Block
    inputs: list[Any]
    names: dict[Path, str]
    x64: bool
    jaxpr: Any

    def unrolled(self) -> "Traced":
        """The same program with every call of a jitted function in its own place, as the user wrote it."""
        block, constants = from_jaxpr(self.jaxpr)
        arguments = self.inputs[: len(block.inputs) - len(constants)]
        return dataclasses.replace(self, block=block, inputs=[*arguments, *constants])

    def context(self) -> Any:
        """The settings under which the program must run."""
        return own_settings(self.x64)

    def in_float64(self) -> dict[Path, Any] | None:
        """The outputs when nothing is rounded below float64; None where that cannot run, or is no wider."""
        if not any(var.dtype in TO_FLOAT64 for op in self.block.walk() for var in op.outputs):
            return None
        try:
            with own_settings(x64=True):
                run = compiled(lambda inputs: Interpreter(TO_FLOAT64).run(self.block, inputs), hasty=False)
                return dict(zip(self.names, jax.block_until_ready(run(self.inputs)), strict=True))
        except Exception:  # Any operation or device may lack float64, each with an error of its own.
            return None


def trace(fn: Function, args: Arguments, *, grad: bool = False, x64: bool = False) -> Traced:
    """Trace `fn` without touching `args`. Raises `Untraceable`."""
    x64 = x64 or bool(jax.config.read("jax_enable_x64"))
    with jax.enable_x64(x64), jax.transfer_guard("allow"), muted():
        try:
            return _trace(fn, args, grad, x64, integers=True)
        except Exception as error:  # The function ran on real arrays, so whatever fails now is the tracing.
            reason = first_line(error)
        if "compiler_options" in reason and hasattr(fn, "__wrapped__"):
            return trace(fn.__wrapped__, args, grad=grad, x64=x64)  # JAX cannot nest such a jit.
        try:
            # Integers that index a NumPy table or steer Python can stay concrete, as they have no noise.
            return _trace(fn, args, grad, x64, integers=False)
        except Exception:
            raise Untraceable(reason) from None


def first_line(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(".: ")


def _trace(fn: Function, args: Arguments, grad: bool, x64: bool, integers: bool) -> Traced:
    arrays: dict[Path, Any] = {}
    names: dict[Path, str] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if _is_input(leaf) and (integers or is_inexact(leaf.dtype)):
            arrays[path] = leaf
        return leaf

    def program(*values: Any) -> list[Any]:
        given = {
            path: checkpoint_name(value, NARROWED) if _is_rounded(array, value.dtype) else value
            for (path, array), value in zip(arrays.items(), values, strict=True)
        }
        traced_args = rebuild(tuple(args), lambda path, leaf: given.get(path, leaf))
        leaves = differentiate(fn, traced_args) if grad else observe(fn, traced_args)
        names.update((path, leaf.name) for path, leaf in leaves.items() if _is_input(leaf.value))
        return [leaves[path].value for path in names]

    rebuild(tuple(args), collect)
    jaxpr = jax.make_jaxpr(program)(*arrays.values())
    block, constants = from_jaxpr(jaxpr, roll=True)
    return Traced(block, [*arrays.values(), *constants], names, x64, jaxpr)


def _is_rounded(array: Any, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return is_inexact(dtype) and dtype != array.dtype and not np.array_equal(array.astype(dtype), array)


def _is_input(leaf: Any) -> bool:
    if not is_array(leaf):
        return False
    dtype = leaf.dtype
    return not isinstance(dtype, np.dtype) or is_inexact(dtype) or dtype.kind == "b" or "int" in dtype.name
