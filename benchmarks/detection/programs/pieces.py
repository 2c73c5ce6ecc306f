"""Work done in pieces, each against a reference that does it all at once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import MODEL, Array, Family, Random, weights, widened


def _token_losses(hidden: Array, head: Array, labels: Array) -> Array:
    logp = jax.nn.log_softmax(widened(hidden @ head))
    return -jnp.take_along_axis(logp, labels[..., None], -1)[..., 0]


def accumulation(params: dict[str, Array], x: Array, labels: Array, counted: Array, v: str = "") -> Any:
    """The gradient of the mean loss of the counted tokens. Micro-batches hold unequal numbers of those."""
    rewrite, _, bug = v.partition(": ")
    tokens = counted.sum()

    def loss(params: dict[str, Array], x: Array, labels: Array, counted: Array) -> Array:
        losses = _token_losses(jnp.tanh(x @ params["hidden"]), params["head"], labels)
        total = (losses if bug == "padding not masked" else jnp.where(counted, losses, 0)).sum()
        return total / (4 * counted.sum() if bug == "own token count" else tokens)

    def step(total: Any, batch: Any) -> Any:
        grads = jax.tree.map(widened, jax.grad(loss)(params, *batch))
        return grads if bug == "overwritten" else jax.tree.map(jnp.add, total, grads), None

    if not rewrite:
        return jax.grad(loss)(params, x, labels, counted)
    batches = [a.reshape(4, -1, *a.shape[1:]) for a in (x, labels, counted)]
    total = jax.tree.map(lambda p: jnp.zeros_like(widened(p)), params)
    if rewrite == "scan":
        total, _ = lax.scan(step, total, batches)
    else:
        for batch in zip(*batches, strict=True):
            total, _ = step(total, batch)
    return jax.tree.map(lambda g: g.astype(x.dtype), total)


def decoding(params: dict[str, Array], x: Array, v: str = "") -> Array:
    """Causal attention with learnt positions. The rewrites take a token at a time, and cache its key."""
    rewrite, _, bug = v.partition(": ")
    length, width = x.shape

    def attend(q: Array, keys: Array, values: Array, seen: Array) -> Array:
        scores = jnp.where(seen, widened(q @ keys.T) * width**-0.5, -1e30)
        return jax.nn.softmax(scores).astype(x.dtype) @ values @ params["out"]

    def step(cache: Any, t: Any) -> Any:
        position = params["positions"][jnp.maximum(t - 1, 0) if bug == "position lags" else t]
        q, k, value = jnp.split((x[t] + position) @ params["qkv"], 3)
        slot = jnp.minimum(t, length - 2) if bug == "cache one short" else t
        keys, values = cache[0].at[slot].set(k), cache[1].at[slot].set(value)
        seen = jnp.arange(length) <= (t + 1 if bug == "empty slot seen" else t)
        return (keys, values), attend(q, keys, values, seen)

    cache, outputs = (jnp.zeros_like(x),) * 2, []
    if rewrite == "scan":
        return lax.scan(step, cache, jnp.arange(length))[1]
    if rewrite == "loop":
        for t in range(length):
            cache, output = step(cache, t)
            outputs.append(output)
        return jnp.stack(outputs)
    q, keys, values = jnp.split((x + params["positions"]) @ params["qkv"], 3, -1)
    return attend(q, keys, values, jnp.tri(length, dtype=bool))


def chunked_loss(hidden: Array, head: Array, labels: Array, counted: Array, v: str = "") -> Array:
    """A masked cross-entropy. The rewrites never hold all of the logits."""
    rewrite, _, bug = v.partition(": ")

    def over_tokens(chunk: Any) -> Array:
        total = jnp.where(chunk[2], _token_losses(chunk[0], head, chunk[1]), 0).sum()
        return total / (4 * chunk[2].sum() if bug == "mean of means" else counted.sum())

    def over_vocabulary(normaliser: Array, columns: Array) -> tuple[Array, None]:
        part = jax.nn.logsumexp(widened(hidden @ columns), -1)
        return (jnp.maximum if bug == "largest chunk only" else jnp.logaddexp)(normaliser, part), None

    if rewrite == "tokens":
        parts = lax.map(over_tokens, [a.reshape(4, -1, *a.shape[1:]) for a in (hidden, labels, counted)])
        return (parts[:-1] if bug == "last chunk dropped" else parts).sum()
    if rewrite == "vocabulary":
        chosen = widened(jnp.einsum("...d,d...->...", hidden, head[:, labels]))
        start = jnp.full_like(chosen, 0 if bug == "starts at zero" else -jnp.inf)
        losses = lax.scan(over_vocabulary, start, jnp.stack(jnp.split(head, 4, 1)))[0] - chosen
    else:
        losses = _token_losses(hidden, head, labels)
    return jnp.where(counted, losses, 0).sum() / counted.sum()


def _tokens(rng: Random) -> tuple[np.ndarray, np.ndarray]:
    """Labels for eight sequences, and a mask that pads the later ones more."""
    lengths = np.repeat([6, 5, 3, 2], 2) - rng.integers(2, size=8)
    return rng.integers(16, size=(8, 6)), np.arange(6) < lengths[:, None]


FAMILIES = [
    Family(
        accumulation,
        lambda rng, s: (
            {"hidden": weights(rng, 8, 12), "head": weights(rng, 12, 16)},
            s * rng.normal(size=(8, 6, 8)),
            *_tokens(rng),
        ),
        rewrites=("scan", "loop"),
        bugs=(
            "scan: own token count",
            "scan: padding not masked",
            "scan: overwritten",
            "loop: own token count",
        ),
        dtypes=MODEL,
        scales=(0.3, 1, 3),
        is_piecewise=True,
    ),
    Family(
        decoding,
        lambda rng, s: (
            {"positions": rng.normal(0, 0.2, (6, 8)), "qkv": weights(rng, 8, 24), "out": weights(rng, 8, 8)},
            s * rng.normal(size=(6, 8)),
        ),
        rewrites=("scan", "loop"),
        bugs=("scan: position lags", "scan: cache one short", "scan: empty slot seen", "loop: position lags"),
        dtypes=MODEL,
        scales=(0.3, 1, 2),
        is_piecewise=True,
    ),
    Family(
        chunked_loss,
        lambda rng, s: (s * rng.normal(size=(8, 6, 12)), weights(rng, 12, 16), *_tokens(rng)),
        rewrites=("tokens", "vocabulary"),
        bugs=(
            "tokens: mean of means",
            "tokens: last chunk dropped",
            "vocabulary: starts at zero",
            "vocabulary: largest chunk only",
        ),
        dtypes=MODEL,
        scales=(0.3, 1, 3),
        is_piecewise=True,
    ),
]
