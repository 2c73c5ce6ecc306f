"""A Muon update of stacked layers: one layer at a time, against batched products in a rolled loop."""

import jax
import jax.numpy as jnp
import numpy as np

LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
RATE, MOMENTUM, DECAY, ITERATIONS = 0.1, 0.95, 0.05, 3


def reference(weights, grads, velocity):
    new_weights, new_velocity = [], []
    for w, g, v in zip(weights, grads, velocity, strict=True):
        v = MOMENTUM * v + g
        x = g + MOMENTUM * v
        x = x / (jnp.linalg.norm(x) + 1e-7)
        for _ in range(ITERATIONS):
            third = x @ x.T @ x
            x = LINEAR * x + CUBIC * third + QUINTIC * x @ x.T @ third
        new_weights.append(w - RATE * (x + DECAY * w))
        new_velocity.append(v)
    return jnp.stack(new_weights), jnp.stack(new_velocity)


def newton_schulz(_, stack):
    gram = jnp.einsum("lik,ljk->lij", stack, stack)
    polynomial = CUBIC * gram + QUINTIC * (gram @ gram)
    return LINEAR * stack + polynomial @ stack


def candidate(weights, grads, velocity):
    velocity = grads + velocity * MOMENTUM
    ahead = grads + velocity * MOMENTUM
    size = jnp.sqrt(jnp.sum(ahead**2, axis=(1, 2), keepdims=True))
    update = jax.lax.fori_loop(0, ITERATIONS, newton_schulz, ahead / (size + 1e-7))
    return weights * (1 - RATE * DECAY) - RATE * update, velocity


def arguments():
    return tuple(np.random.default_rng(6).normal(size=(3, 3, 5, 8)))
