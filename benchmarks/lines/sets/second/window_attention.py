"""Shifted-window attention with a gated MLP: one masked attention, against rolled and separate windows."""

import jax
import jax.numpy as jnp
import numpy as np

WINDOW, SHIFT, CAP = 4, 1, 3.0


def reference(params, x):
    q, k, v = (x @ params[name] for name in "qkv")
    blocks = (jnp.arange(len(x)) - SHIFT) % len(x) // WINDOW
    scores = CAP * jnp.tanh(q @ k.T / (CAP * q.shape[-1] ** 0.5))
    x = x + jax.nn.softmax(jnp.where(blocks[:, None] == blocks, scores, -jnp.inf)) @ v
    return x + (jax.nn.silu(x @ params["gate"]) * (x @ params["up"])) @ params["down"]


def attend(params, window):
    fused = jnp.concatenate([params["q"], params["k"], params["v"]], axis=1)
    queries, keys, values = jnp.split(window @ fused, 3, axis=-1)
    logits = jnp.einsum("qd,kd->qk", queries, keys) * keys.shape[-1] ** -0.5
    capped = jnp.tanh(logits / CAP) * CAP
    return jnp.einsum("qk,kd->qd", jax.nn.softmax(capped, axis=-1), values)


def candidate(params, x):
    rolled = jnp.roll(x, -SHIFT, axis=0)
    windows = rolled.reshape(-1, WINDOW, x.shape[-1])
    mixed = jax.vmap(attend, (None, 0))(params, windows).reshape(x.shape)
    hidden = x + jnp.roll(mixed, SHIFT, axis=0)
    both = hidden @ jnp.concatenate([params["gate"], params["up"]], axis=1)
    gates, lifted = jnp.split(both, 2, axis=-1)
    return hidden + jnp.dot(jax.nn.silu(gates) * lifted, params["down"])


def arguments():
    rng = np.random.default_rng(5)
    shapes = dict.fromkeys("qkv", (16, 16)) | {"gate": (16, 24), "up": (16, 24), "down": (24, 16)}
    return {name: 0.25 * rng.normal(size=shape) for name, shape in shapes.items()}, rng.normal(size=(12, 16))
