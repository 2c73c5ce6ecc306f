"""A sampler that records what a trainer needs to reproduce its log-probabilities, and that trainer's side."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from .decoding import Cache, decode_step, empty_cache
from .target import Layer, Target, widened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sample:
    """`tokens` [B, T + 1] begins with the given one. The rest describes the T tokens that were drawn.

    `log_probabilities` is [B, T], and `kept` [B, T, vocab] is the set from which each token was drawn.
    """

    tokens: Array
    log_probabilities: Array
    kept: Array


def sample(target: Target[Layer], first: Array, key: Array, length: int, top_k: int | None = None) -> Sample:
    """Draws `length` tokens after `first` [B], each from the `top_k` likeliest or from all."""
    if top_k is not None and not 1 <= top_k <= target.config.vocab_size:
        raise ValueError(f"top_k must be from 1 to the {target.config.vocab_size} tokens, not {top_k}.")

    def body(carry: tuple[Cache, Array], key: Array) -> tuple[tuple[Cache, Array], Sample]:
        cache, logits = decode_step(target, *carry)
        kept = jnp.ones(logits.shape, bool) if top_k is None else top_k_set(logits, top_k)
        token = jax.random.categorical(key, _truncated(logits, kept)).astype(first.dtype)
        return (cache, token), Sample(token, log_probabilities(logits, token, kept), kept)

    start = (empty_cache(target, len(first), length), first)
    _, steps = jax.lax.scan(body, start, jax.random.split(key, length))
    drawn = jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), steps)
    tokens = jnp.concatenate([first[:, None], drawn.tokens], axis=1)
    return Sample(tokens, drawn.log_probabilities, drawn.kept)


def top_k_set(logits: Array, k: int) -> Array:
    """Which of [..., vocab] top-k sampling keeps: exactly `k`, even at a tie."""
    _, best = jax.lax.top_k(logits, k)
    return jax.nn.one_hot(best, logits.shape[-1], dtype=bool).any(axis=-2)


def log_probabilities(logits: Array, tokens: Array, kept: Array | None = None) -> Array:
    """Those of `tokens` [...] under `logits` [..., vocab], normalised over the `kept` tokens or over all."""
    everything = jax.nn.log_softmax(_truncated(logits, kept))
    return jnp.take_along_axis(everything, tokens[..., None], axis=-1)[..., 0]


def _truncated(logits: Array, kept: Array | None) -> Array:
    return widened(logits if kept is None else jnp.where(kept, logits, -jnp.inf))
