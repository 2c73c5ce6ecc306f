"""Langevin dynamics of soft particles: forces by autodiff in a loop, against forces by hand in a scan."""

import jax
import jax.numpy as jnp
import numpy as np

BOX, STEP, FRICTION, HEAT, STEPS = 4.0, 0.05, 0.5, 0.3, 4


def energy(positions):
    i, j = np.triu_indices(len(positions), 1)
    gaps = (positions[i] - positions[j] + BOX / 2) % BOX - BOX / 2
    return jnp.exp(-jnp.sum(gaps**2, axis=1)).sum()


def reference(x, v, key):
    kept = jnp.exp(-FRICTION * STEP)
    for t in range(STEPS):
        v = v - STEP / 2 * jax.grad(energy)(x)
        x = x + STEP * v
        v = v - STEP / 2 * jax.grad(energy)(x)
        v = kept * v + (HEAT * (1 - kept**2)) ** 0.5 * jax.random.normal(jax.random.fold_in(key, t), v.shape)
    return x, v


def forces(positions):
    offsets = positions[:, None] - positions[None]
    offsets = offsets - BOX * jnp.round(offsets / BOX)
    strengths = 2 * jnp.exp(-jnp.square(offsets).sum(-1))
    return jnp.einsum("ij,ijd->id", strengths, offsets)


def candidate(x, v, key):
    def advance(state, index):
        position, velocity, force = state
        moved = position + STEP * velocity + 0.5 * STEP**2 * force
        new_force = forces(moved)
        velocity = velocity + 0.5 * STEP * (force + new_force)
        kick = jax.random.normal(jax.random.fold_in(key, index), velocity.shape)
        spread = jnp.sqrt(-HEAT * jnp.expm1(-2 * FRICTION * STEP))
        velocity = jnp.exp(-FRICTION * STEP) * velocity + spread * kick
        return (moved, velocity, new_force), None

    final, _ = jax.lax.scan(advance, (x, v, forces(x)), jnp.arange(STEPS))
    return final[:2]


def arguments():
    rng = np.random.default_rng(7)
    return rng.uniform(0, BOX, (8, 2)), rng.normal(size=(8, 2)), jax.random.key(7)
