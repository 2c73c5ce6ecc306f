"""A family: one program, its harmless rewrites and its planted bugs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HALF = ("float16", "bfloat16")
FULL = ("float32", "float64")
COMPLEX = ("complex64", "complex128")

Array = jax.Array
Random = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Family:
    """`program(*args, v="")` is the reference, and any other `v` names a variant of it.

    `arguments(rng, scale)` gives NumPy arrays, whose inexact ones are rounded to each dtype in turn.
    `port` is the same program in NumPy. Below double precision, every family is also rewritten in two
    general ways: run eagerly, and run in double precision with the outputs rounded.
    """

    program: Callable[..., Any]
    arguments: Callable[[Random, float], tuple[Any, ...]]
    rewrites: tuple[str, ...]
    bugs: tuple[str, ...]
    dtypes: tuple[str, ...]
    scales: tuple[float, ...]
    port: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.program.__name__


def weights(rng: Random, *shape: int) -> np.ndarray:
    """Normal weights of variance 1 / fan-in, with the outputs on the last axis."""
    return rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))


def narrowed(x: Array) -> Array:
    """`x` with the precision of bfloat16, as after a stray cast. XLA may drop a plain pair of casts."""
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, mantissa_bits=7)
