"""Layers of Haiku."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from ...detection.family import Array, weights, widened
from ..pair import Pair


def _apply(forward: Callable[[], Any], params: Any) -> Any:
    return hk.transform(forward).apply(params, None)


def _haiku_lstm(w: Array, b: Array, xs: Array) -> Array:
    start = hk.LSTMState(*jnp.zeros((2, xs.shape[1], 8), xs.dtype))
    return _apply(lambda: hk.dynamic_unroll(hk.LSTM(8), xs, start)[0], {"lstm/linear": {"w": w, "b": b}})


def haiku_lstm(w: Array, b: Array, xs: Array, v: str = "") -> Array:
    def step(state: Any, projected: Array) -> Any:
        h, c = state
        i, g, f, o = jnp.split(projected + h @ w[4:], 4, -1)
        forget = jax.nn.sigmoid(f if v == "no forget bias" else f + 1)
        c = forget * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], 8), xs.dtype),) * 2, xs @ w[:4] + b)[1]


def _haiku_depthwise(w: Array, b: Array, x: Array) -> Array:
    forward = lambda: jax.nn.hard_swish(hk.DepthwiseConv2D(1, 3, name="conv")(x))
    return _apply(forward, {"conv": {"w": w, "b": b}})


def haiku_depthwise(w: Array, b: Array, x: Array, v: str = "") -> Array:
    """A depthwise convolution and a hard swish, as in MobileNet."""
    padded = jnp.pad(widened(x), ((0, 0), (1, 1), (1, 1), (0, 0)))
    y = sum(padded[:, i : i + 6, j : j + 6] * w[i, j, 0] for i in range(3) for j in range(3))
    y = y.astype(x.dtype) + b
    return y * jnp.clip(y + 3, 0, 6) * (0.167 if v == "a sixth as 0.167" else 1 / 6)


def _haiku_quantiser(codes: Array, x: Array) -> Any:
    forward = lambda: hk.nets.VectorQuantizer(4, 12, 0.25, x.dtype, name="vq")(x, is_training=True)
    result = _apply(forward, {"vq": {"embeddings": codes}})
    return result["quantize"], result["loss"]


def haiku_quantiser(codes: Array, x: Array, v: str = "") -> Any:
    """The nearest codes of a VQ-VAE, and its loss."""
    distances = jnp.square(x[:, :, None] - codes).sum(1)
    nearest = codes.T[distances.argmin(1)]
    loss = jnp.square(nearest - x).mean() * (1.2 if v == "commitment cost 0.2" else 1.25)
    return x + lax.stop_gradient(nearest - x), loss


PAIRS = [
    Pair(
        _haiku_lstm,
        haiku_lstm,
        lambda rng: (weights(rng, 12, 32), rng.normal(0, 0.1, 32), rng.normal(size=(5, 2, 4))),
        "no forget bias",
    ),
    Pair(
        _haiku_depthwise,
        haiku_depthwise,
        lambda rng: (weights(rng, 3, 3, 1, 4), rng.normal(0, 0.1, 4), rng.normal(0, 2, (2, 6, 6, 4))),
        "a sixth as 0.167",
        library_is_candidate=True,
    ),
    Pair(
        _haiku_quantiser,
        haiku_quantiser,
        lambda rng: (rng.normal(size=(4, 12)), rng.normal(size=(16, 4))),
        "commitment cost 0.2",
    ),
]
