"""A family: one program, its harmless rewrites and its planted bugs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

HALF = ("float16", "bfloat16")
FULL = ("float32", "float64")
MODEL = ("bfloat16", "float32")
COMPLEX = ("complex64", "complex128")

Kind = Literal["rewrite", "formula", "precision"]
Array = jax.Array
Random = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Family:
    """`program(*args, v="")` is the reference, and any other `v` names a variant of it.

    `arguments(rng, scale)` gives NumPy arrays, whose inexact ones are rounded to each dtype in turn.
    `port` is the same program in NumPy. Below double precision, every family is also rewritten in two
    general ways: run eagerly, and run in double precision with the outputs rounded.

    `bugs` change the formula. `precision_bugs` keep it, and only lose precision. A bug that is planted in
    a rewrite, and not in the reference, is named "rewrite: bug". The rewrites of a family that
    `is_piecewise` do in pieces what its reference does at once.
    """

    program: Callable[..., Any]
    arguments: Callable[[Random, float], tuple[Any, ...]]
    rewrites: tuple[str, ...]
    bugs: tuple[str, ...]
    dtypes: tuple[str, ...]
    scales: tuple[float, ...]
    port: Callable[..., Any] | None = None
    precision_bugs: tuple[str, ...] = ()
    is_piecewise: bool = False

    @property
    def name(self) -> str:
        return self.program.__name__

    @property
    def variants(self) -> tuple[str, ...]:
        return (*self.rewrites, *self.bugs, *self.precision_bugs)

    def kind(self, variant: str) -> Kind:
        if variant in self.precision_bugs:
            return "precision"
        return "formula" if variant in self.bugs else "rewrite"


def weights(rng: Random, *shape: int) -> np.ndarray:
    """Normal weights of variance 1 / fan-in, with the outputs on the last axis."""
    return rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))


def narrowed(x: Array) -> Array:
    """`x` after a stray cast to bfloat16."""
    return x.astype(jnp.bfloat16).astype(x.dtype)


def widened(x: Array) -> Array:
    """`x` in float32, unless it is wider already."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
