"""Causal attention: one softmax over all keys, against an online softmax over chunks of them."""

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 4


def reference(q, k, v):
    scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    causal = jnp.tril(jnp.ones((len(q), len(k)), bool))
    weights = jax.nn.softmax(jnp.where(causal, scores, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, v)


def candidate(q, k, v):
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    heads, length, width = q.shape
    q = q * width**-0.5
    peak = jnp.full((heads, length, 1), -1e30)
    total = jnp.zeros((heads, length, 1))
    output = jnp.zeros_like(q)
    for start in range(0, length, CHUNK):
        logits = q @ k[:, start : start + CHUNK].mT
        visible = jnp.arange(length)[:, None] >= start + jnp.arange(CHUNK)
        logits = jnp.where(visible, logits, -1e30)
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        rescale = jnp.exp(peak - new_peak)
        unnormalised = jnp.exp(logits - new_peak)
        total = total * rescale + unnormalised.sum(-1, keepdims=True)
        output = output * rescale + unnormalised @ v[:, start : start + CHUNK]
        peak = new_peak
    return (output / total).swapaxes(0, 1)


def arguments():
    return tuple(np.random.default_rng(0).normal(size=(3, 12, 2, 8)))
