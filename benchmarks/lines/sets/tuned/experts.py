"""A top-2 mixture of experts: every expert under one-hot weights, against gathering the chosen ones."""

import jax
import jax.numpy as jnp
import numpy as np


def reference(params, x):
    top, chosen = jax.lax.top_k(x @ params["router"], 2)
    count = len(params["up"])
    weights = (jax.nn.one_hot(chosen, count, dtype=x.dtype) * jax.nn.softmax(top)[..., None]).sum(1)
    output = x
    for expert in range(count):
        hidden = jax.nn.silu(x @ params["gate"][expert]) * (x @ params["up"][expert])
        output = output + weights[:, expert, None] * (hidden @ params["down"][expert])
    return output


def candidate(params, x):
    logits = jnp.dot(x, params["router"])
    experts = jnp.argsort(-logits, axis=-1)[:, :2]
    shares = jnp.take_along_axis(jax.nn.softmax(logits), experts, axis=-1)
    shares = shares / shares.sum(-1, keepdims=True)
    gate = jnp.einsum("td,tkdf->tkf", x, params["gate"][experts])
    up = jnp.einsum("td,tkdf->tkf", x, params["up"][experts])
    inner = gate * jax.nn.sigmoid(gate) * up
    results = jnp.einsum("tkf,tkfd->tkd", inner, params["down"][experts])
    return x + jnp.einsum("tk,tkd->td", shares, results)


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"router": (8, 4), "gate": (4, 8, 12), "up": (4, 8, 12), "down": (4, 12, 8)}
    params = {name: 0.35 * rng.normal(size=shape) for name, shape in shapes.items()}
    return params, rng.normal(size=(10, 8))
