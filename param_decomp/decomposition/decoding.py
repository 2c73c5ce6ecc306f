"""The sampler's forward: one token at a time, with a cache of keys and values."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from .target import Layer, Target, after_attention, attend, attention_inputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Keys and values [L, B, capacity, key-value heads, head_dim], of which the first `length` are filled."""

    keys: Array
    values: Array
    length: Array


def empty_cache(target: Target[Layer], batch: int, capacity: int) -> Cache:
    config, dtype = target.config, target.embedding.dtype
    shape = (config.num_hidden_layers, batch, capacity, config.num_key_value_heads, config.head_dim)
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), jnp.int32))


def decode_step(target: Target[Layer], cache: Cache, token: Array) -> tuple[Cache, Array]:
    """Takes in one token [B], and gives the logits [B, vocab] of the next. They are NaN past the capacity."""
    config, positions = target.config, cache.length[None]

    def body(hidden: Array, this: tuple[Layer, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        layer, keys, values = this
        q, k, v = attention_inputs(config, layer, hidden, positions, layer.project)
        keys = lax.dynamic_update_slice_in_dim(keys, k, cache.length, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, v, cache.length, axis=1)
        attended = attend(q, keys, values, positions)
        return after_attention(config, layer, hidden, attended, layer.project), (keys, values)

    hidden = target.embed(token[:, None])
    hidden, written = lax.scan(body, hidden, (target.layers, cache.keys, cache.values))
    # A full cache overwrites its last entry, which would give plausible but wrong logits.
    logits = jnp.where(cache.length < cache.keys.shape[2], target.logits(hidden)[:, 0], jnp.nan)
    return Cache(*written, length=cache.length + 1), logits
