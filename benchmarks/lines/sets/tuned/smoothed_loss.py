"""A masked cross-entropy with label smoothing: optax on one-hot labels, against a gather by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SMOOTHING = 0.1
OPTIONS = {"grad": True}


def reference(hidden, embedding, labels, lengths):
    logits = hidden @ embedding.T
    targets = optax.smooth_labels(jax.nn.one_hot(labels, len(embedding)), SMOOTHING)
    losses = optax.softmax_cross_entropy(logits, targets)
    return jnp.mean(losses, where=jnp.arange(labels.shape[1]) < lengths[:, None])


def candidate(hidden, embedding, labels, lengths):
    scores = jnp.einsum("btd,vd->btv", hidden, embedding)
    normaliser = jax.nn.logsumexp(scores, axis=-1)
    picked = jnp.take_along_axis(scores, labels[..., None], axis=-1)[..., 0]
    uniform = scores.mean(axis=-1)
    per_token = normaliser - (1 - SMOOTHING) * picked - SMOOTHING * uniform
    positions = jnp.arange(labels.shape[1])[None]
    padding = positions >= lengths[:, None]
    total = jnp.where(padding, 0, per_token).sum()
    return total / lengths.sum()


def arguments():
    rng = np.random.default_rng(0)
    hidden, embedding = rng.normal(size=(3, 7, 8)), 0.5 * rng.normal(size=(11, 8))
    return hidden, embedding, rng.integers(0, 11, (3, 7)), np.array([7, 4, 5])
