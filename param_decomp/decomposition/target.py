"""The frozen Llama-family decoder: its weights, and the pieces of a layer that every forward shares."""

import dataclasses
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .config import Config

Layers = TypeVar("Layers")
Project = Callable[[str, Array], Array]
"""Applies a layer's matrix of the given kind to [B, T, d_in]. Decomposition replaces only this."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Two norm weights [hidden], and a matrix [d_in, d_out] by kind. Stacked, all lead with a layer axis."""

    attention_norm: Array
    mlp_norm: Array
    matrices: dict[str, Array]

    def project(self, kind: str, x: Array) -> Array:
        return x @ self.matrices[kind]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target(Generic[Layers]):
    """`layers` is one stacked `Layer` or a tuple of them. `head` is [vocab, hidden], or None when tied."""

    config: Config = dataclasses.field(metadata={"static": True})
    embedding: Array
    layers: Layers
    final_norm: Array
    head: Array | None

    def embed(self, tokens: Array) -> Array:
        """[B, T] to [B, T, hidden]. A token past the vocabulary gives NaN, not the last row."""
        return jnp.take(self.embedding, tokens, axis=0, mode="fill")

    def logits(self, hidden: Array) -> Array:
        """[B, T, hidden] to [B, T, vocab]."""
        head = self.embedding if self.head is None else self.head
        return jnp.einsum("btd,vd->btv", rms_norm(hidden, self.final_norm, self.config.rms_norm_eps), head)


def widened(x: Array) -> Array:
    """In float32 at least. Norms and softmaxes of half-precision models run there, as in `transformers`."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    wide = widened(x)
    mean_square = jnp.mean(wide * wide, axis=-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + epsilon)).astype(x.dtype) * weight[None, None]


def rope(config: Config, x: Array, positions: Array) -> Array:
    """Rotates heads [B, T, heads, head_dim] by their positions [T], pairing the two halves of each."""
    dtype = jnp.float32 if x.dtype.itemsize < 4 else x.dtype
    frequencies = config.rope_theta ** -(jnp.arange(0, config.head_dim, 2, dtype=dtype) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = frequencies * (scaling.original_max_position_embeddings / (2 * math.pi))
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = jnp.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    angles = jnp.outer(positions.astype(dtype), frequencies)[None, :, None, :]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention_inputs(
    config: Config, layer: Layer, hidden: Array, positions: Array, project: Project
) -> tuple[Array, Array, Array]:
    """Rotated queries, rotated keys and values, each [B, T, its heads, head_dim]."""
    x = rms_norm(hidden, layer.attention_norm, config.rms_norm_eps)
    q, k, v = (project(kind, x).reshape(*x.shape[:2], -1, config.head_dim) for kind in ("q", "k", "v"))
    return rope(config, q, positions), rope(config, k, positions), v


def attend(q: Array, k: Array, v: Array, positions: Array) -> Array:
    """Causal grouped-query attention of queries at `positions` [T] on keys that start at position 0."""
    batch, length, _, head_dim = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, head_dim)
    scores = widened(jnp.einsum("btkgd,bskd->bkgts", grouped, k)) * head_dim**-0.5
    visible = jnp.arange(k.shape[1])[None, :] <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf), axis=-1)
    return jnp.einsum("bkgts,bskd->btkgd", weights.astype(v.dtype), v).reshape(batch, length, -1)


def after_attention(config: Config, layer: Layer, hidden: Array, attended: Array, project: Project) -> Array:
    """The rest of a layer: the output projection and the SwiGLU MLP, each added to the residual stream."""
    hidden = hidden + project("o", attended)
    x = rms_norm(hidden, layer.mlp_norm, config.rms_norm_eps)
    return hidden + project("down", jax.nn.silu(project("gate", x)) * project("up", x))


def run_layer(config: Config, layer: Layer, hidden: Array, project: Project) -> Array:
    """One layer on whole sequences [B, T, hidden]."""
    positions = jnp.arange(hidden.shape[1])
    q, k, v = attention_inputs(config, layer, hidden, positions, project)
    return after_attention(config, layer, hidden, attend(q, k, v, positions), project)
