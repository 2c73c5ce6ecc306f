"""The widths of floats, and the ways to compute an operation in a wider one than it was traced for."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from ...comparison.tolerances import is_inexact
from ...programs.program import Op

Widths = Mapping[Any, np.dtype]
"""The dtype in which a run holds each dtype that it widens."""
Widen = Callable[[Op, Sequence[Any], Widths], Sequence[Any]]
"""Gives an operation's results for operands that are held wider."""

HALF = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
# float8 and narrower. A cast to one of these is a quantiser, and not an accident of rounding.
TINY = tuple(np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith("float"))
TO_FLOAT32: Widths = dict.fromkeys((*HALF, *TINY), np.dtype(np.float32))
TO_FLOAT64: Widths = {
    **dict.fromkeys((*TO_FLOAT32, np.dtype(np.float32)), np.dtype(np.float64)),
    np.dtype(np.complex64): np.dtype(np.complex128),
}


@functools.cache
def unit_roundoff(dtype: Any) -> float:
    """Return half the distance from 1 to the next number."""
    return float(jnp.finfo(dtype).eps) / 2


FLOAT32 = unit_roundoff(np.float32)


def roundoff_of(op: Op) -> float:
    """Return the unit roundoff of an operation's result, or of its operands if no result is inexact."""
    dtype = next((var.dtype for var in (*op.outputs, *op.inputs) if is_inexact(var.dtype)), None)
    return 0.0 if dtype is None else unit_roundoff(dtype)


def with_wider_dtypes(op: Op, operands: Sequence[Any], widths: Widths, **changes: Any) -> Sequence[Any]:
    """Apply the same primitive, with any dtype among its parameters widened too."""
    params = {key: widths.get(x, x) if isinstance(x, np.dtype) else x for key, x in op.params.items()}
    return op.primitive(operands, params | changes)


def as_traced(op: Op, operands: Sequence[Any], widths: Widths) -> Sequence[Any]:
    """Narrow the operands again, for an operation that reads their bits or hands them to other code."""
    narrowed = [
        lax.convert_element_type(operand, var.dtype) if var.dtype in widths else operand
        for operand, var in zip(operands, op.inputs, strict=True)
    ]
    return op.primitive(narrowed, op.params)


def names_algorithm(op: Op) -> bool:
    """Return whether a product's `precision` is a dot algorithm, which says how its operands round."""
    precision = op.params.get("precision")
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return is_algorithm and precision != lax.DotAlgorithmPreset.DEFAULT


def at_highest_precision(op: Op, operands: Sequence[Any], widths: Widths) -> Sequence[Any]:
    """Multiply at the highest precision, since the product's own could round the operands again."""
    return with_wider_dtypes(op, operands, widths, precision=(lax.Precision.HIGHEST,) * 2)


def cast(op: Op, operands: Sequence[Any], widths: Widths) -> Sequence[Any]:
    """Drop a cast between ordinary floats, and keep one to float8 or narrower."""
    if op.outputs[0].dtype not in TINY:
        return with_wider_dtypes(op, operands, widths)
    # XLA may skip a cast down that a cast up follows.
    return [lax.optimization_barrier(op.primitive(operands, op.params)[0])]


def drops_bits(op: Op) -> bool:
    """Return whether a `reduce_precision` does anything. `jax.checkpoint` adds some that keep every bit."""
    own = jnp.finfo(op.inputs[0].dtype)
    return bool(op.params["mantissa_bits"] < own.nmant or op.params["exponent_bits"] < own.nexp)


def reduce_precision(op: Op, operands: Sequence[Any], widths: Widths) -> Sequence[Any]:
    return with_wider_dtypes(op, operands, widths) if drops_bits(op) else operands


def scatter(function: Callable[..., Any]) -> Widen:
    """Return a `Widen` that rebuilds a scatter with `function`, as its combiner has only one dtype."""

    def widen(op: Op, operands: Sequence[Any], widths: Widths) -> Sequence[Any]:
        if op.name == "scatter" and op.hidden:
            return as_traced(op, operands, widths)
        options = {key: op.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return [function(*operands, op.params["dimension_numbers"], **options)]

    return widen
