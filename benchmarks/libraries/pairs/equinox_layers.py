"""Layers of Equinox, whose weights have their outputs on the first axis."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ...detection.family import Array, weights, widened
from ..pair import Pair


def _equinox_attention(matrices: list[Array], x: Array, memory: Array, length: Array) -> Array:
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 2, 16, key=jax.random.key(0))
    places = lambda m: [p.weight for p in (m.query_proj, m.key_proj, m.value_proj, m.output_proj)]
    mask = jnp.broadcast_to(jnp.arange(len(memory)) < length, (len(x), len(memory)))
    return eqx.tree_at(places, layer, matrices)(x, memory, memory, mask)


def equinox_attention(matrices: list[Array], x: Array, memory: Array, length: Array, v: str = "") -> Array:
    """Cross-attention to a padded memory."""
    heads = lambda x, w: (x @ w.T).reshape(len(x), 2, 8)
    q, k, values = heads(x, matrices[0]), heads(memory, matrices[1]), heads(memory, matrices[2])
    scores = widened(jnp.einsum("the,she->hts", q, k)) * 8**-0.5
    seen = jnp.arange(len(memory)) < (length + 1 if v == "one padded key seen" else length)
    shares = jax.nn.softmax(scores + jnp.where(seen, 0, -1e9)).astype(x.dtype)
    return jnp.einsum("hts,she->the", shares, values).reshape(x.shape) @ matrices[3].T


def _equinox_rope(x: Array) -> Array:
    return eqx.nn.RotaryPositionalEmbedding(16)(x)


def equinox_rope(x: Array, v: str = "") -> Array:
    exponents = jnp.linspace(0, 1, 8, endpoint=v == "linspace includes its end")
    angles = jnp.arange(len(x))[:, None] * 10_000**-exponents
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _equinox_gradient(matrices: list[Array], x: Array, y: Array) -> Any:
    shapes = eqx.filter_eval_shape(
        eqx.nn.MLP,
        8,
        4,
        16,
        1,
        jax.nn.leaky_relu,
        use_bias=False,
        use_final_bias=False,
        key=jax.random.key(0),
    )
    places = lambda mlp: [layer.weight for layer in mlp.layers]
    loss = lambda mlp: jnp.square(jax.vmap(mlp)(x) - y).mean()
    return places(eqx.filter_grad(loss)(eqx.tree_at(places, shapes, matrices)))


def equinox_gradient(matrices: list[Array], x: Array, y: Array, v: str = "") -> Any:
    """The backward pass of an MLP, by hand."""
    before = x @ matrices[0].T
    hidden = jnp.where(before >= 0, before, 0.01 * before)
    d_out = 2 * (hidden @ matrices[1].T - y) / y.size
    d_hidden = d_out @ matrices[1]
    d_before = jnp.where(before >= 0, d_hidden, 0 if v == "no leak backwards" else 0.01 * d_hidden)
    return [d_before.T @ x, d_out.T @ hidden]


PAIRS = [
    Pair(
        _equinox_attention,
        equinox_attention,
        lambda rng: (
            [weights(rng, 16, 16) for _ in range(4)],
            rng.normal(size=(4, 16)),
            rng.normal(size=(12, 16)),
            9,
        ),
        "one padded key seen",
    ),
    Pair(_equinox_rope, equinox_rope, lambda rng: (rng.normal(size=(12, 16)),), "linspace includes its end"),
    Pair(
        _equinox_gradient,
        equinox_gradient,
        lambda rng: (
            [weights(rng, 8, 16).T, weights(rng, 16, 4).T],
            rng.normal(size=(12, 8)),
            rng.normal(size=(12, 4)),
        ),
        "no leak backwards",
    ),
]
