"""Three steps of clipped AdamW: optax in a loop, against a scan by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

RATE, BETA1, BETA2, EPSILON, DECAY, MAX_NORM = 0.05, 0.9, 0.95, 1e-6, 0.1, 1.0


def reference(weights, x, y):
    adamw = optax.adamw(RATE, BETA1, BETA2, EPSILON, weight_decay=DECAY)
    optimiser = optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)
    state = optimiser.init(weights)
    for _ in range(3):
        gradient = jax.grad(lambda w: optax.squared_error(x @ w, y).mean())(weights)
        updates, state = optimiser.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


def candidate(weights, x, y):
    def step(carry, count):
        w, first, second = carry
        g = x.T @ (x @ w - y) * (2 / y.size)
        g = g * jnp.minimum(1, MAX_NORM / jnp.linalg.norm(g))
        first = first + (1 - BETA1) * (g - first)
        second = second + (1 - BETA2) * (g * g - second)
        mean = first / (1 - BETA1**count)
        variance = second / (1 - BETA2**count)
        direction = mean / (jnp.sqrt(variance) + EPSILON)
        w = w * (1 - RATE * DECAY) - RATE * direction
        return (w, first, second), None

    zeros = jnp.zeros_like(weights)
    counts = jnp.arange(1, 4)
    (weights, _, _), _ = jax.lax.scan(step, (weights, zeros, zeros), counts)
    return weights


def arguments():
    rng = np.random.default_rng(0)
    return rng.normal(size=(6, 4)), rng.normal(size=(16, 6)), rng.normal(size=(16, 4))
