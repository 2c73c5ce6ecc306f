"""Layers of Flax, from linen and from NNX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

from ...detection.family import Array, Random, weights, widened
from ..pair import Pair


def _linen_attention(params: Any, x: Array) -> Array:
    layer = linen.MultiHeadDotProductAttention(num_heads=2, use_bias=False)
    return layer.apply({"params": params}, x, mask=linen.make_causal_mask(x[..., 0]))


def linen_attention(params: Any, x: Array, v: str = "") -> Array:
    q, k, values = (jnp.einsum("btd,dhe->bhte", x, params[n]["kernel"]) for n in ("query", "key", "value"))
    scores = q @ k.mT / (x.shape[-1] if v == "scaled by the model's width" else q.shape[-1]) ** 0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhte,hed->btd", shares @ values, params["out"]["kernel"])


def _linen_layer_norm(params: Any, x: Array) -> Array:
    return linen.LayerNorm().apply({"params": params}, x)


def linen_layer_norm(params: Any, x: Array, v: str = "") -> Array:
    centred = widened(x) - widened(x).mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    normal = centred / jnp.sqrt(variance + (1e-5 if v == "PyTorch's epsilon" else 1e-6))
    return (normal * params["scale"] + params["bias"]).astype(x.dtype)


def _linen_conv(params: Any, x: Array) -> Array:
    return linen.Conv(6, (3,), strides=2).apply({"params": params}, x)


def linen_conv(params: Any, x: Array, v: str = "") -> Array:
    padded = jnp.pad(x, ((0, 0), (1, 1) if v == "padded on both sides" else (0, 1), (0, 0)))
    windows = jnp.stack([padded[:, i : i + x.shape[1] : 2] for i in range(3)], 2)
    return jnp.einsum("btki,kio->bto", windows, params["kernel"]) + params["bias"]


def _linen_batch_norm(params: Any, stats: Any, x: Array) -> Any:
    layer = linen.BatchNorm(use_running_average=False, momentum=0.9)
    variables = {"params": params, "batch_stats": jax.tree.map(widened, stats)}
    y, updated = layer.apply(variables, x, mutable="batch_stats")
    return y, updated["batch_stats"]


def linen_batch_norm(params: Any, stats: Any, x: Array, v: str = "") -> Any:
    mean, variance = widened(x).mean(0), widened(x).var(0)
    y = (x - mean) * lax.rsqrt(variance + 1e-5) * params["scale"] + params["bias"]
    tracked = variance * len(x) / (len(x) - 1) if v == "unbiased running variance" else variance
    updated = jax.tree.map(
        lambda old, new: 0.9 * widened(old) + 0.1 * new, stats, {"mean": mean, "var": tracked}
    )
    return y.astype(x.dtype), updated


def _linen_gru(params: Any, x: Array) -> Array:
    return linen.RNN(linen.GRUCell(8, param_dtype=x.dtype)).apply({"params": {"cell": params}}, x)


def linen_gru(params: Any, x: Array, v: str = "") -> Array:
    w = {name: layer["kernel"] for name, layer in params.items()}
    b = {name: layer.get("bias") for name, layer in params.items()}

    def step(h: Array, x: Array) -> tuple[Array, Array]:
        reset = jax.nn.sigmoid(x @ w["ir"] + b["ir"] + h @ w["hr"])
        keep = jax.nn.sigmoid(x @ w["iz"] + b["iz"] + h @ w["hz"])
        past = h @ w["hn"]
        past = reset * past + b["hn"] if v == "bias outside the reset gate" else reset * (past + b["hn"])
        h = (1 - keep) * jnp.tanh(x @ w["in"] + b["in"] + past) + keep * h
        return h, h

    return lax.scan(step, jnp.zeros((len(x), 8), x.dtype), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def _loaded(build: Callable[[nnx.Rngs], Any], params: Any) -> Any:
    layer = nnx.eval_shape(lambda: build(nnx.Rngs(0)))
    nnx.update(layer, params)
    return layer


def _nnx_rms_norm(scale: Array, x: Array) -> Array:
    return _loaded(lambda rngs: nnx.RMSNorm(16, rngs=rngs), {"scale": scale})(x)


def nnx_rms_norm(scale: Array, x: Array, v: str = "") -> Array:
    square = jnp.square(widened(x)).mean(-1, keepdims=True)
    root = jnp.sqrt(square) + 1e-6 if v == "epsilon outside the root" else jnp.sqrt(square + 1e-6)
    return (x / root).astype(x.dtype) * scale


def _nnx_mlp(up: Any, down: Any, x: Array) -> Array:
    first = _loaded(lambda rngs: nnx.Linear(8, 16, rngs=rngs), up)
    second = _loaded(lambda rngs: nnx.Linear(16, 8, rngs=rngs), down)
    return nnx.Sequential(first, nnx.gelu, second)(x)


def nnx_mlp(up: Any, down: Any, x: Array, v: str = "") -> Array:
    h = x @ up["kernel"] + up["bias"]
    cubic = (0.04715 if v == "a digit dropped from GELU" else 0.044715) * h**3
    h = 0.5 * h * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (h + cubic)))
    return h @ down["kernel"] + down["bias"]


def _nnx_group_norm(params: Any, x: Array) -> Array:
    return _loaded(lambda rngs: nnx.GroupNorm(16, num_groups=4, rngs=rngs), params)(x)


def nnx_group_norm(params: Any, x: Array, v: str = "") -> Array:
    groups = widened(x).reshape(*x.shape[:2], 4, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    variance = groups.var((1, 3), keepdims=True, ddof=int(v == "unbiased variance"))
    normal = (centred * lax.rsqrt(variance + 1e-6)).reshape(x.shape)
    return (normal * params["scale"] + params["bias"]).astype(x.dtype)


def _dense(rng: Random, *shape: int) -> dict[str, np.ndarray]:
    return {"kernel": weights(rng, *shape), "bias": rng.normal(0, 0.1, shape[-1])}


def _affine(rng: Random) -> dict[str, np.ndarray]:
    return {"scale": rng.normal(1, 0.2, 16), "bias": rng.normal(0, 0.1, 16)}


def _attention_arguments(rng: Random) -> tuple[Any, ...]:
    params = {n: {"kernel": weights(rng, 16, 16).reshape(16, 2, 8)} for n in ("query", "key", "value")}
    return params | {"out": {"kernel": weights(rng, 2, 8, 16)}}, rng.normal(size=(2, 6, 16))


def _gru_arguments(rng: Random) -> tuple[Any, ...]:
    params = {name: _dense(rng, 8, 8) for name in ("ir", "iz", "in", "hn")}
    return params | {name: {"kernel": weights(rng, 8, 8)} for name in ("hr", "hz")}, rng.normal(
        size=(2, 5, 8)
    )


PAIRS = [
    Pair(_linen_attention, linen_attention, _attention_arguments, "scaled by the model's width"),
    Pair(
        _linen_layer_norm,
        linen_layer_norm,
        lambda rng: (_affine(rng), rng.normal(0, 0.1, (8, 16))),
        "PyTorch's epsilon",
    ),
    Pair(
        _linen_conv,
        linen_conv,
        lambda rng: (_dense(rng, 3, 4, 6), rng.normal(size=(2, 10, 4))),
        "padded on both sides",
    ),
    Pair(
        _linen_batch_norm,
        linen_batch_norm,
        lambda rng: (
            _affine(rng),
            {"mean": rng.normal(size=16), "var": rng.uniform(0.5, 2, 16)},
            rng.normal(0.5, size=(32, 16)),
        ),
        "unbiased running variance",
    ),
    Pair(_linen_gru, linen_gru, _gru_arguments, "bias outside the reset gate"),
    Pair(
        _nnx_rms_norm,
        nnx_rms_norm,
        lambda rng: (rng.normal(1, 0.2, 16), rng.normal(0, 0.02, (8, 16))),
        "epsilon outside the root",
    ),
    Pair(
        _nnx_mlp,
        nnx_mlp,
        lambda rng: (_dense(rng, 8, 16), _dense(rng, 16, 8), rng.normal(size=(6, 8))),
        "a digit dropped from GELU",
    ),
    Pair(
        _nnx_group_norm,
        nnx_group_norm,
        lambda rng: (_affine(rng), rng.normal(size=(2, 16, 16))),
        "unbiased variance",
        library_is_candidate=True,
    ),
]
