"""Generalised advantage estimates: a NumPy loop, against an associative scan."""

import jax
import jax.numpy as jnp
import numpy as np

GAMMA, LAMBDA = 0.99, 0.9


def reference(rewards, values, done):
    rewards, values, done = np.asarray(rewards), np.asarray(values), np.asarray(done)
    advantages = np.zeros_like(rewards)
    running = np.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        alive = (~done[t]).astype(rewards.dtype)
        running = rewards[t] + GAMMA * alive * (values[t + 1] + LAMBDA * running) - values[t]
        advantages[t] = running
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def candidate(rewards, values, done):
    def combine(later, earlier):
        return later[0] * earlier[0], earlier[1] + earlier[0] * later[1]

    discounts = jnp.where(done, 0, GAMMA)
    targets = rewards + discounts * values[1:]
    errors = targets - values[:-1]
    _, estimates = jax.lax.associative_scan(combine, (LAMBDA * discounts, errors), reverse=True)
    centred = estimates - jnp.mean(estimates)
    return centred / (jnp.std(estimates) + 1e-8)


def arguments():
    rng = np.random.default_rng(0)
    return rng.normal(size=(12, 4)), rng.normal(size=(13, 4)), rng.random((12, 4)) < 0.2
