"""Nucleus sampling weights with a repetition penalty: a NumPy loop, against sorts and scatters."""

import jax
import jax.numpy as jnp
import numpy as np

PENALTY, TEMPERATURE, TOP_P = 1.3, 0.7, 0.85


def reference(logits, history):
    result = np.zeros_like(np.asarray(logits))
    for out, row, tokens in zip(result, np.array(logits), np.asarray(history), strict=True):
        for token in set(tokens.tolist()):
            row[token] = row[token] / PENALTY if row[token] > 0 else row[token] * PENALTY
        weights = np.exp((row - row.max()) / TEMPERATURE)
        weights /= weights.sum()
        for token in np.argsort(-weights):
            out[token] = weights[token]
            if out.sum() >= TOP_P:
                break
        out /= out.sum()
    return result


def candidate(logits, history):
    rows = jnp.arange(len(logits))[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, history].set(True)
    penalised = jnp.where(logits < 0, logits * PENALTY, logits / PENALTY)
    scores = jnp.where(seen, penalised, logits) / TEMPERATURE
    order = jnp.argsort(scores, axis=-1, descending=True)
    ranked = jax.nn.softmax(jnp.take_along_axis(scores, order, axis=-1))
    mass = jnp.cumsum(ranked, axis=-1) - ranked
    ranks = jnp.argsort(order, axis=-1)
    keep = jnp.take_along_axis(mass < TOP_P, ranks, axis=-1)
    return jax.nn.softmax(jnp.where(keep, scores, -jnp.inf))


def arguments():
    rng = np.random.default_rng(8)
    return rng.normal(-1, 1, (4, 20)), rng.integers(0, 20, (4, 8))
