"""Convolution, pooling and normalisation, on images of shape (batch, height, width, channels)."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import FULL, HALF, Array, Family, narrowed, weights


def _taps(padded: Array) -> list[Array]:
    """The nine shifted views that a 3x3 window sees."""
    height, width = padded.shape[1] - 2, padded.shape[2] - 2
    return [padded[:, i : i + height, j : j + width] for i, j in itertools.product(range(3), repeat=2)]


_BORDER = ((0, 0), (1, 1), (1, 1), (0, 0))


def convolution(x: Array, kernel: Array, bias: Array, v: str = "") -> Array:
    conv = lambda x, k: lax.conv_general_dilated(
        x, k, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = jnp.pad(x, _BORDER, "edge" if v == "edge padding" else "constant")
    if v == "flipped kernel":
        kernel = kernel[::-1, ::-1]
    if v == "bfloat16 kernel":
        kernel = narrowed(kernel)
    if v == "im2col":
        y = jnp.concatenate(_taps(x), -1) @ kernel.reshape(-1, kernel.shape[-1])
    elif v == "channels first":
        y = lax.conv(x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1), (1, 1), "VALID").transpose(
            0, 2, 3, 1
        )
    elif v == "two halves":
        y = conv(x[..., :4], kernel[:, :, :4]) + conv(x[..., 4:], kernel[:, :, 4:])
    else:
        y = conv(x, kernel)
    y = y + (bias.at[-1].set(0) if v == "last bias dropped" else bias)
    return jax.nn.hard_swish(y) if v == "hard swish" else jax.nn.silu(y)


def _convolution_port(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, _BORDER), (3, 3), (1, 2))
    y = np.einsum("nhwcij,ijco->nhwo", windows, kernel, optimize=True) + bias
    return y * np.exp(-np.logaddexp(0, -y))


def pooling(x: Array, v: str = "") -> tuple[Array, Array]:
    window = lambda x, *size: lax.reduce_window(
        x, np.zeros((), x.dtype), lax.add, (1, *size, 1), (1,) * 4, "SAME"
    )
    if v == "separable":
        total = window(window(x, 3, 1), 1, 3)
    elif v == "shifted views":
        total = jnp.stack(_taps(jnp.pad(x, _BORDER))[::-1]).sum(0)
    else:
        total = window(x, 3, 3)
    count = 9 if v == "padding counted" else window(jnp.ones_like(x), 3, 3)
    if v == "guarded count":
        count = count + 1e-3
    mean = total * (1 / count) if v == "reciprocal" else total / count
    source = jnp.roll(mean, 1, 2) if v == "window off by one" else mean
    floor = np.array(0 if v == "maximum starts at zero" else -np.inf, x.dtype)
    return mean, lax.reduce_window(source, floor, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def group_norm(x: Array, gain: Array, shift: Array, v: str = "") -> Array:
    axes = (1, 2) if v == "strided groups" else (1, 3)
    groups = x.reshape(len(x), -1, 4, 4)
    if v == "pixels reversed":
        groups = groups[:, ::-1]
    centred = groups - groups.mean(axes, keepdims=True)
    if v == "mean of means":
        variance = jnp.square(centred).mean(3, keepdims=True).mean(1, keepdims=True)
    else:
        variance = groups.var(axes, keepdims=True, ddof=int(v == "unbiased variance"))
    epsilon = 1e-3 if v == "Keras epsilon" else 1e-5
    if v == "epsilon outside":
        normal = centred / (jnp.sqrt(variance) + epsilon)
    elif v == "divide by root":
        normal = centred / jnp.sqrt(variance + epsilon)
    else:
        normal = centred * lax.rsqrt(variance + epsilon)
    return (normal[:, ::-1] if v == "pixels reversed" else normal).reshape(x.shape) * gain + shift


def _group_norm_port(x: np.ndarray, gain: np.ndarray, shift: np.ndarray) -> np.ndarray:
    groups = x.reshape(len(x), -1, 4, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * gain + shift


FAMILIES = [
    Family(
        convolution,
        lambda rng, s: (
            s * rng.normal(size=(2, 8, 8, 8)),
            weights(rng, 3, 3, 8, 6),
            s * rng.normal(size=6) / 8,
        ),
        rewrites=("im2col", "channels first", "two halves"),
        bugs=("hard swish", "last bias dropped", "edge padding", "flipped kernel"),
        precision_bugs=("bfloat16 kernel",),
        dtypes=(*HALF, "float32"),
        scales=(1e-2, 1, 10),
        port=_convolution_port,
    ),
    Family(
        pooling,
        lambda rng, s: (s * rng.normal(size=(2, 8, 8, 3)),),
        rewrites=("separable", "shifted views", "reciprocal"),
        bugs=("guarded count", "padding counted", "maximum starts at zero", "window off by one"),
        dtypes=("float16", "float32"),
        scales=(1e-2, 1, 1e3),
    ),
    Family(
        group_norm,
        lambda rng, s: (
            s * rng.normal(0.5, size=(2, 4, 4, 16)),
            rng.normal(1, 0.2, 16),
            rng.normal(0, 0.2, 16),
        ),
        rewrites=("pixels reversed", "mean of means", "divide by root"),
        bugs=("epsilon outside", "Keras epsilon", "unbiased variance", "strided groups"),
        dtypes=("bfloat16", *FULL),
        scales=(0.03, 0.3, 2),
        port=_group_norm_port,
    ),
]
