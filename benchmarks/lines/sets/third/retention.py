"""Multi-scale retention: one decayed score matrix, against chunks that carry a recurrent state."""

import jax
import jax.numpy as jnp
import numpy as np

HEADS, CHUNK = 2, 4


def reference(q, k, v, gate):
    rates = 1 - 2.0 ** (-2 - jnp.arange(HEADS))
    lags = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    decay = jnp.tril(rates[:, None, None] ** lags).astype(q.dtype)
    scores = jnp.einsum("htd,hsd->hts", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("hts,hsd->htd", scores * decay, v) * jax.nn.silu(gate)


def retain(q, k, v, log_rate):
    index = jnp.arange(CHUNK)
    distance = index[:, None] - index
    within = jnp.where(distance >= 0, jnp.exp(log_rate * distance), 0).astype(q.dtype)
    from_start = jnp.exp(log_rate * (index + 1)).astype(q.dtype)
    to_end = jnp.exp(log_rate * (CHUNK - 1 - index)).astype(q.dtype)
    across = jnp.exp(log_rate * CHUNK).astype(q.dtype)

    def step(state, chunk):
        queries, keys, values = chunk
        local = (queries @ keys.T * within) @ values
        carried = (queries @ state) * from_start[:, None]
        state = across * state + (keys * to_end[:, None]).T @ values
        return state, local + carried

    chunks = [x.reshape(-1, CHUNK, x.shape[-1]) for x in (q, k, v)]
    _, outputs = jax.lax.scan(step, jnp.zeros((k.shape[-1], v.shape[-1]), q.dtype), chunks)
    return outputs.reshape(v.shape)


def candidate(q, k, v, gate):
    log_rates = jnp.log1p(-jnp.exp2(-2.0 - jnp.arange(HEADS)))
    mixed = jax.vmap(retain)(q, k / q.shape[-1] ** 0.5, v, log_rates)
    return mixed * gate * jax.nn.sigmoid(gate)


def arguments():
    return tuple(np.random.default_rng(5).normal(size=(4, HEADS, 12, 16)))
