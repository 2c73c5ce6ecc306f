"""Attention and convolution as kernels compute them, and a transformer block."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.scipy import signal

from ..family import MODEL, Array, Family, Random, weights, widened

_WINDOW, _BLOCK, _MASKED = 12, 8, -1e30


def attention(queries: Array, keys: Array, values: Array, v: str = "") -> Array:
    """One causal head with a sliding window. The reference rounds only its result."""
    rewrite, _, bug = v.partition(": ")
    if rewrite:
        kernels = {"jax.nn": _library_attention, "blockwise": _blockwise, "Pallas": _pallas_attention}
        return kernels[rewrite](queries, keys, values, bug)
    scores = widened(queries) @ widened(keys).T * queries.shape[1] ** -0.5
    age = jnp.arange(len(queries))[:, None] - jnp.arange(len(keys))
    shares = jax.nn.softmax(jnp.where((age >= 0) & (age < _WINDOW), scores, _MASKED))
    return (shares @ widened(values)).astype(values.dtype)


def _library_attention(queries: Array, keys: Array, values: Array, bug: str) -> Array:
    heads = (x[:, None] for x in (queries, keys, values))
    return jax.nn.dot_product_attention(
        *heads,
        scale=1 / queries.shape[1] if bug == "scale without the root" else None,
        is_causal=True,
        local_window_size=(_WINDOW if bug == "window one too wide" else _WINDOW - 1, 0),
    )[:, 0]


def _blockwise(queries: Array, keys: Array, values: Array, bug: str) -> Array:
    """An online softmax over blocks of keys, which rounds its probabilities as FlashAttention does."""
    length, width = queries.shape

    def step(state: Any, block: Any) -> Any:
        (top, total, out), (k, value, positions) = state, block
        scores = jnp.dot(queries, k.T, preferred_element_type=out.dtype)
        scores = scores * (width - 1 if bug == "scale of width - 1" else width) ** -0.5
        age = jnp.arange(length)[:, None] - positions
        seen = (age >= 0) & (age <= _WINDOW if bug == "window includes its end" else age < _WINDOW)
        scores = jnp.where(seen, scores, _MASKED)
        higher = jnp.maximum(top, scores.max(1, keepdims=True))
        shares, rescale = jnp.where(seen, jnp.exp(scores - higher), 0), jnp.exp(top - higher)
        new = jnp.dot(shares.astype(value.dtype), value, preferred_element_type=out.dtype)
        out = (out if bug == "no rescale" else out * rescale) + new
        return (higher, total * rescale + shares.sum(1, keepdims=True), out), None

    out = jnp.zeros_like(widened(values))
    blocks = [x.reshape(-1, _BLOCK, *x.shape[1:]) for x in (keys, values, jnp.arange(length))]
    (_, total, out), _ = lax.scan(step, (jnp.full_like(out[:, :1], _MASKED), out[:, :1], out), blocks)
    return (out / total).astype(values.dtype)


def _pallas_attention(queries: Array, keys: Array, values: Array, bug: str) -> Array:
    """Each program of the grid takes a block of queries and all of the keys."""
    length, width = queries.shape

    def kernel(q_ref: Any, k_ref: Any, v_ref: Any, out_ref: Any) -> None:
        scores = jnp.dot(q_ref[...], k_ref[...].T, preferred_element_type=jnp.float32)
        scores = scores * (width**-0.5 * 1.01 if bug == "scale 1% off" else width**-0.5)
        age = pl.program_id(0) * _BLOCK + jnp.arange(_BLOCK)[:, None] - jnp.arange(length)
        seen = (age >= 0) & (age < (_WINDOW + 1 if bug == "one key too many" else _WINDOW))
        scores = jnp.where(seen, scores, _MASKED)
        shares = jnp.exp(scores - scores.max(1, keepdims=True))
        out = jnp.dot(shares.astype(v_ref.dtype), v_ref[...], preferred_element_type=jnp.float32)
        out_ref[...] = (out / shares.sum(1, keepdims=True)).astype(out_ref.dtype)

    rows, whole = pl.BlockSpec((_BLOCK, width), lambda i: (i, 0)), pl.BlockSpec(keys.shape, lambda i: (0, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(values.shape, values.dtype),
        grid=(length // _BLOCK,),
        in_specs=[rows, whole, whole],
        out_specs=rows,
        interpret=True,
    )(queries, keys, values)


def fft_convolution(x: Array, taps: Array, v: str = "") -> Array:
    """A full convolution. Its tail is tiny, and there an FFT errs by far more than the direct sum."""
    rewrite, _, bug = v.partition(": ")
    signals, size = (widened(x), widened(taps)), len(x) + len(taps) - 1
    if rewrite == "fftconvolve":
        y = signal.fftconvolve(signals[0], signals[1][::-1] if bug == "correlation" else signals[1])
    elif rewrite == "rfft":
        first, second = (jnp.fft.rfft(s, 128) for s in signals)
        product = (first * second).at[-1].set(0) if bug == "Nyquist bin dropped" else first * second
        y = jnp.fft.irfft(product, 128, norm="forward")[:size]
        y = y / (127 if bug == "divided by n - 1" else 128)
    else:
        y = signal.convolve(*signals, method="direct")
    return y.astype(x.dtype)


def transformer_block(params: dict[str, Array], x: Array, v: str = "") -> Array:
    """One head with rotary positions and an MLP, with norms and softmax in float32 as is usual."""
    length, width = x.shape

    def norm(x: Array) -> Array:
        square = jnp.square(widened(x)).mean(-1, keepdims=True)
        return (x * lax.rsqrt(square + (1e-6 if v == "epsilon 1e-6" else 1e-5))).astype(x.dtype)

    def rotate(x: Array) -> Array:
        rates = (10_500 if v == "RoPE base 5% off" else 10_000) ** -np.linspace(0, 1, width // 2, False)
        if v == "RoPE table in the input dtype":
            cos, sin = (f(np.outer(np.arange(length), rates)).astype(x.dtype) for f in (np.cos, np.sin))
        else:
            angles = jnp.outer(jnp.arange(length), rates.astype(np.float32))
            cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    if v == "three projections":
        q, k, values = (norm(x) @ w for w in jnp.split(params["qkv"], 3, -1))
    else:
        q, k, values = jnp.split(norm(x) @ params["qkv"], 3, -1)
    scores = widened(rotate(q) @ rotate(k).T)
    scores = scores / (width + 1 if v == "scale of width + 1" else width) ** 0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, _MASKED)).astype(x.dtype)
    mixed = shares @ values @ params["out"]
    x = x + (mixed * 0.1 if v == "times 0.1" else mixed / 10)
    hidden = jax.nn.gelu(norm(x) @ params["up"], approximate=v == "tanh GELU")
    return x + hidden @ params["down"]


def _block(rng: Random, scale: float) -> tuple[Any, ...]:
    shapes = {"qkv": (16, 48), "out": (16, 16), "up": (16, 32), "down": (32, 16)}
    return {name: weights(rng, *shape) for name, shape in shapes.items()}, scale * rng.normal(size=(12, 16))


FAMILIES = [
    Family(
        attention,
        lambda rng, s: (s * rng.normal(size=(32, 16)), *rng.normal(size=(2, 32, 16))),
        rewrites=("jax.nn", "blockwise", "Pallas"),
        bugs=(
            "jax.nn: window one too wide",
            "jax.nn: scale without the root",
            "blockwise: window includes its end",
            "blockwise: scale of width - 1",
            "blockwise: no rescale",
            "Pallas: one key too many",
            "Pallas: scale 1% off",
        ),
        dtypes=MODEL,
        scales=(0.3, 1, 3),
    ),
    Family(
        fft_convolution,
        lambda rng, s: (s * rng.normal(size=96), rng.normal(size=24) * np.exp(-np.arange(24) / 3)),
        rewrites=("fftconvolve", "rfft"),
        bugs=("fftconvolve: correlation", "rfft: Nyquist bin dropped", "rfft: divided by n - 1"),
        dtypes=MODEL,
        scales=(1e-3, 1, 1e3),
    ),
    Family(
        transformer_block,
        _block,
        rewrites=("times 0.1", "RoPE table in the input dtype", "three projections"),
        bugs=("tanh GELU", "epsilon 1e-6", "scale of width + 1", "RoPE base 5% off"),
        dtypes=MODEL,
        scales=(0.02, 0.1, 0.3),
    ),
]
