"""Matrix products of quantised activations, with one scale for the whole tensor.

A few inputs lie on rounding boundaries, so that a harmless rewrite can put them on the other side.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import MODEL, Array, Family, Random, weights, widened


def float8_matmul(x: Array, w: Array, v: str = "") -> Array:
    wide = widened(x)
    scale = jnp.abs(wide).max() / (448 / 1.05 if v == "scale 5% off" else 448)
    levels = wide * (1 / scale) if v == "reciprocal" else wide / scale
    if v != "not quantised":
        levels = levels.astype(jnp.float8_e5m2 if v == "e5m2" else jnp.float8_e4m3fn).astype(wide.dtype)
    y = (levels * scale) @ widened(w) if v == "scaled back first" else levels @ widened(w) * scale
    return (y * 1.2 if v == "output times 1.2" else y).astype(x.dtype)


def int8_matmul(x: Array, w: Array, v: str = "") -> Array:
    wide = widened(x)
    top = 63 if v == "6 bits for 7" else 127
    scale = jnp.abs(wide).max() / (top / 1.05 if v == "scale 5% off" else top)
    levels = wide * (1 / scale) if v == "reciprocal" else wide / scale
    if v != "not quantised":
        levels = (levels if v == "truncated" else jnp.round(levels)).astype(jnp.int8).astype(wide.dtype)
    y = (levels * scale) @ widened(w) if v == "scaled back first" else levels @ widened(w) * scale
    return (y * 1.2 if v == "output times 1.2" else y).astype(x.dtype)


def reduced_matmul(x: Array, w: Array, v: str = "") -> Array:
    """A number format simulated with `reduce_precision`."""
    wide = widened(x)
    scale = jnp.abs(wide).max() / (448 / 1.05 if v == "scale 5% off" else 448)
    levels = wide * (1 / scale) if v == "reciprocal" else wide / scale
    if v != "not quantised":
        levels = lax.reduce_precision(levels, 5, mantissa_bits=6 if v == "6 bits for 7" else 7)
    y = (levels * scale) @ widened(w) if v == "scaled back first" else levels @ widened(w) * scale
    return (y * 1.2 if v == "output times 1.2" else y).astype(x.dtype)


def _arguments(boundaries: np.ndarray, rng: Random, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """`boundaries` are shares of the largest magnitude, and each goes into a row of its own."""
    x = rng.normal(size=(16, 32)).clip(-4, 4)
    x[0, 0] = rng.uniform(4, 5)
    x[1 : 1 + len(boundaries), 1] = x[0, 0] * boundaries
    return scale * x, weights(rng, 32, 8)


FAMILIES = [
    Family(
        program,
        functools.partial(_arguments, boundaries),
        rewrites=("reciprocal", "scaled back first"),
        bugs=("not quantised", "scale 5% off", "output times 1.2", *bugs),
        dtypes=MODEL,
        scales=(1e-2, 1, 100),
    )
    for program, boundaries, bugs in (
        (float8_matmul, np.arange(68, 116, 8) / 448, ("e5m2",)),
        (int8_matmul, np.arange(20.5, 56, 7) / 127, ("6 bits for 7", "truncated")),
        (reduced_matmul, np.arange(130.5, 240, 21) / 448, ("6 bits for 7",)),
    )
]
