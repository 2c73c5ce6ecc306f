"""A symmetric contrastive loss and its gradients: the whole matrix, against chunks of rows."""

import jax
import jax.numpy as jnp
import numpy as np

TEMPERATURE, CHUNK = 0.2, 4
OPTIONS = {"grad": True}


def reference(images, texts):
    images = images / jnp.linalg.norm(images, axis=1, keepdims=True)
    texts = texts / jnp.linalg.norm(texts, axis=1, keepdims=True)
    logits = images @ texts.T / TEMPERATURE
    both = jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)
    return -jnp.diag(both).mean() / 2


def unit(x):
    inverse = jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True))
    return x * inverse


def candidate(images, texts):
    left, right = unit(images) / TEMPERATURE, unit(texts)

    def visit(columns, chunk):
        block = jnp.einsum("id,jd->ij", chunk, right)
        columns = jnp.logaddexp(columns, jax.nn.logsumexp(block, axis=0))
        return columns, jax.nn.logsumexp(block, axis=1)

    chunks = left.reshape(-1, CHUNK, left.shape[-1])
    columns, rows = jax.lax.scan(visit, jnp.full(len(right), -1e9), chunks)
    matched = jnp.sum(left * right, axis=-1)
    return jnp.mean(0.5 * (rows.ravel() + columns) - matched)


def arguments():
    rng = np.random.default_rng(3)
    return rng.normal(size=(12, 7)), rng.normal(size=(12, 7))
