"""Routines that come with JAX: jax.scipy, and Pallas's attention kernel in interpret mode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.gpu import attention
from jax.scipy import fft, linalg, ndimage

from ...detection.family import Array, weights, widened
from ..pair import Pair

_BLOCKS = attention.BlockSizes(*[16] * 6)


def scipy_expm(a: Array, v: str = "") -> Array:
    """A Taylor series, with scaling and squaring."""
    term = total = jnp.eye(len(a))
    for k in range(1, 9):
        term = term @ a / (4 * (min(k, 3) if v == "factorial stops at 3" else k))
        total = total + term
    return jnp.linalg.matrix_power(total, 4)


def scipy_dct(x: Array, v: str = "") -> Array:
    n = x.shape[-1]
    basis = np.cos(np.pi * np.outer(np.arange(n) + 0.5, np.arange(n)) / n)
    scaled = (x @ basis).at[:, 0].multiply(0.707 if v == "root of a half as 0.707" else 0.5**0.5)
    return scaled * (2 / n) ** 0.5


def _scipy_interpolation(image: Array, points: Array) -> Array:
    return ndimage.map_coordinates(image, list(widened(points)), order=1, mode="nearest")


def scipy_interpolation(image: Array, points: Array, v: str = "") -> Array:
    """Bilinear interpolation, with the edges extended."""
    points = jnp.clip(widened(points), 0, len(image) - (1.001 if v == "kept off the far edge" else 1))
    low = jnp.minimum(jnp.floor(points), len(image) - 2)
    (i, j), (down, across) = low.astype(int), points - low
    top = image[i, j] * (1 - across) + image[i, j + 1] * across
    bottom = image[i + 1, j] * (1 - across) + image[i + 1, j + 1] * across
    return (top * (1 - down) + bottom * down).astype(image.dtype)


def _pallas_causal(q: Array, k: Array, values: Array) -> Array:
    return attention.mha(q, k, values, None, sm_scale=0.25, causal=True, block_sizes=_BLOCKS, interpret=True)


def pallas_causal(q: Array, k: Array, values: Array, v: str = "") -> Array:
    scores = jnp.einsum("bthe,bshe->bhts", widened(q), widened(k)) / 4
    scores = 50 * jnp.tanh(scores / 50) if v == "scores capped at 50" else scores
    shares = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhts,bshe->bthe", shares, widened(values)).astype(q.dtype)


def _pallas_segments(q: Array, k: Array, values: Array, segments: Array) -> Array:
    return attention.mha(q, k, values, segments, sm_scale=0.25, block_sizes=_BLOCKS, interpret=True)


def pallas_segments(q: Array, k: Array, values: Array, segments: Array, v: str = "") -> Array:
    """Attention within each of the documents that are packed into a row."""
    scores = widened(jnp.einsum("bthe,bshe->bhts", q, k)) * 0.25
    together = segments[:, None, :, None] == segments[:, None, None, :]
    shares = jax.nn.softmax(jnp.where(together, scores, -5 if v == "mask of -5" else -1e9))
    return jnp.einsum("bhts,bshe->bthe", shares.astype(q.dtype), values)


def _heads(rng: np.random.Generator) -> tuple[Any, ...]:
    return tuple(rng.normal(size=(3, 1, 32, 2, 16)))


PAIRS = [
    Pair(
        linalg.expm,
        scipy_expm,
        lambda rng: (weights(rng, 6, 6),),
        "factorial stops at 3",
        "LAPACK has no bfloat16",
    ),
    Pair(
        lambda x: fft.dct(x, norm="ortho"),
        scipy_dct,
        lambda rng: (rng.normal(1, size=(4, 16)),),
        "root of a half as 0.707",
        "XLA's FFT has no bfloat16",
    ),
    Pair(
        _scipy_interpolation,
        scipy_interpolation,
        lambda rng: (rng.normal(size=(8, 8)), rng.uniform(-1, 8, (2, 40))),
        "kept off the far edge",
    ),
    Pair(_pallas_causal, pallas_causal, _heads, "scores capped at 50", library_is_candidate=True),
    Pair(
        _pallas_segments,
        pallas_segments,
        lambda rng: (*_heads(rng), np.repeat([0, 1, 2], [10, 15, 7])[None]),
        "mask of -5",
    ),
]
