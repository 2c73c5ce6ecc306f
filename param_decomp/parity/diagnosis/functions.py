"""Other functions that an expression could have been: an activation, a softmax or a reduction."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ..comparison.tolerances import is_inexact
from .changes import (
    Change,
    Rank,
    is_like,
    on_whole,
    pick,
)
from .expressions import MOST_OPERANDS, Expression

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu's tanh approximation": functools.partial(jax.nn.gelu, approximate=True),
    "gelu's sigmoid approximation": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
}
_BENDS = {"tanh", "logistic", "erf", "erfc", "exp", "expm1", "log1p", "max", "min", "sin", "select_n"}
_REDUCTIONS = {name: getattr(jnp, name) for name in ("sum", "mean", "max", "min", "var", "std")}
_REDUCTIONS["logsumexp"] = jax.nn.logsumexp
_ALONG_AXIS: dict[str, Callable[..., Any]] = {
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "cumsum": jnp.cumsum,
}


def other_functions(expression: Expression) -> Iterator[Change]:
    """Yield other functions of one operand that the whole expression could have been."""
    result, names = expression.result, set(expression.form)
    telling = (op for op in expression.ops if op.name in _BENDS or op.name.startswith("reduce_"))
    op = next(telling, expression.ops[-1])
    change = functools.partial(Change, rank=Rank.OPERATION, op=op, is_setting=True)
    reduced = [
        tuple(x.params["axes"]) for x in expression.ops if x.name.startswith("reduce_") and "axes" in x.params
    ]
    is_bent = names & _BENDS and len(expression.operands) == 1
    for i, var in enumerate(expression.operands[:MOST_OPERANDS]):
        if is_like(var, result) and len(expression.ops) > 1:
            yield change("that call left out", make=on_whole(i, pick, 0), is_setting=False)
        if not (is_inexact(var.dtype) and is_inexact(result.dtype)) or "dot_general" in names:
            continue
        axes = [axis for axis, size in enumerate(var.shape) if size > 1]
        if var.shape == result.shape and (reduced or "cumsum" in names):
            for function, axis in itertools.product(_ALONG_AXIS, axes):
                yield change(f"{function} along axis {axis}", make=on_whole(i, _along_axis, function, axis))
        elif var.shape == result.shape and (is_bent or expression.form == ("mul",)):
            for function in ACTIVATIONS:
                yield change(function, make=on_whole(i, activation_of, function))
        elif reduced and len(expression.operands) == 1:
            keeps, own = len(result.shape) == len(var.shape), reduced[0]
            others = [(axis,) for axis in axes] + [tuple(sorted({*own} ^ {axis})) for axis in axes]
            options = [
                *((function, own) for function in _REDUCTIONS),
                *itertools.product(("mean", "sum", "max", "var"), others),
            ]
            for function, over in dict.fromkeys(options):
                if over and (
                    keeps or result.shape == tuple(n for k, n in enumerate(var.shape) if k not in over)
                ):
                    words = (
                        f"{function} over axis {over[0]}"
                        if len(over) == 1
                        else f"{function} over axes {over}"
                    )
                    yield change(words, make=on_whole(i, _reduction, function, over, keeps))


def _widened(x: Any) -> Any:
    """In half precision a function's own constants would be rounded."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def activation_of(x: Any, name: str) -> Any:
    return ACTIVATIONS[name](_widened(x))


def _along_axis(x: Any, name: str, axis: int) -> Any:
    return _ALONG_AXIS[name](_widened(x), axis)


def _reduction(x: Any, name: str, axes: tuple[int, ...], keeps_axes: bool) -> Any:
    return _REDUCTIONS[name](_widened(x), axes, keepdims=keeps_axes)
