"""Hypothesis strategies for inputs on which rounding stays small. Needs the `hypothesis` extra.

Hypothesis picks a shape and a seed, and the values follow from the seed. Left to choose each element, it
would go straight for ties, zeros and overflow, where two correct programs may differ. Shapes are few,
because each new one is compiled.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .comparison.trees import flatten, is_array, rebuild

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError(
        "parity.strategies needs Hypothesis: install param-decomp-parity[hypothesis]."
    ) from error

__all__ = ["arrays", "layer_stacks", "matrices"]

_WIDTH = 8
_GENERATORS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def arrays(*shapes: tuple[int, ...], dtype: DTypeLike = "float32") -> st.SearchStrategy[jax.Array]:
    """Draw arrays of one of `shapes`, by default (1, 8) or (3, 8), with either sign and magnitudes in [1/4,
    2].
    """
    _require_inexact(dtype)
    if any(np.ndim(shape) != 1 for shape in shapes):
        raise ValueError("arrays takes each shape as a tuple: write arrays((3, 4)), and not arrays(3, 4).")

    def build(shape: tuple[int, ...], rng: np.random.Generator) -> jax.Array:
        directions = _normal(rng, shape, dtype)
        return jnp.array(directions / np.abs(directions) * rng.uniform(0.25, 2, shape), dtype)

    return st.builds(build, st.sampled_from(shapes or [(1, _WIDTH), (3, _WIDTH)]), _GENERATORS)


def matrices(
    *shapes: tuple[int, int], dtype: DTypeLike = "float32", condition: float = 4.0
) -> st.SearchStrategy[jax.Array]:
    """Draw matrices of one of `shapes`, by default (8, 8), with singular values in [1 / condition, 1]."""
    _require_inexact(dtype)
    if not 1 <= condition < math.inf or any(np.shape(shape) != (2,) for shape in shapes):
        raise ValueError("matrices takes shapes with two axes, and a finite condition number of 1 or more.")
    return st.builds(
        lambda shape, rng: jnp.array(_matrix(rng, shape, dtype, condition), dtype),
        st.sampled_from(shapes or [(_WIDTH, _WIDTH)]),
        _GENERATORS,
    )


def layer_stacks(layer: Any = None, *, depths: Sequence[int] = (1, 2, 3)) -> st.SearchStrategy[list[Any]]:
    """Draw lists of layers like `layer`, by default {"w": float32[8,8], "b": float32[8]}, for `parity.stack`.

    Each floating-point array is drawn anew. One with two axes or more is as from `matrices`, over its last
    two. One with fewer lies in [1/4, 1], which suits a gain or a variance as well as a bias.
    """
    if not depths or min(depths) < 1:
        raise ValueError(f"depths must list numbers of layers, each 1 or more, not {depths!r}.")
    if layer is None:
        layer = {"w": np.empty((_WIDTH, _WIDTH), np.float32), "b": np.empty(_WIDTH, np.float32)}
    flatten(layer)  # This refuses a tree that is too deep now, and not at the first draw.

    def draw(leaf: Any, rng: np.random.Generator) -> Any:
        if not is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        values = (
            _matrix(rng, leaf.shape, leaf.dtype, 4.0) if leaf.ndim > 1 else rng.uniform(0.25, 1, leaf.shape)
        )
        return jnp.array(values, leaf.dtype)

    def build(depth: int, rng: np.random.Generator) -> list[Any]:
        return [rebuild(layer, lambda _, leaf: draw(leaf, rng)) for _ in range(depth)]

    return st.builds(build, st.sampled_from(depths), _GENERATORS)


def _matrix(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, condition: float) -> Any:
    left, singular, right = np.linalg.svd(_normal(rng, shape, dtype), full_matrices=False)
    return (left * rng.uniform(1 / condition, 1, singular.shape)[..., None, :]) @ right


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    real = rng.normal(size=shape)
    return real + 1j * rng.normal(size=shape) if jnp.issubdtype(dtype, jnp.complexfloating) else real


def _require_inexact(dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"dtype must be floating-point or complex, not {jnp.dtype(dtype)}.")
