"""The loss of a denoising model: a loop over the examples, against the whole batch at once."""

import jax
import jax.numpy as jnp
import numpy as np

STEPS = 20


def reference(params, x, key):
    time_key, noise_key = jax.random.split(key)
    times = jax.random.randint(time_key, (len(x),), 0, STEPS)
    noises = jax.random.normal(noise_key, x.shape)
    betas = jnp.linspace(0.01, 0.2, STEPS)
    losses = []
    for clean, t, noise in zip(x, times, noises, strict=True):
        kept = jnp.prod(jnp.where(jnp.arange(STEPS) <= t, 1 - betas, 1))
        noisy = kept**0.5 * clean + (1 - kept) ** 0.5 * noise
        hidden = jax.nn.gelu(noisy @ params["up"] + jax.nn.one_hot(t, STEPS) @ params["time"])
        losses.append(jnp.mean((hidden @ params["down"] - noise) ** 2))
    return jnp.stack(losses)


def candidate(params, x, key):
    keys = jax.random.split(key)
    steps = jax.random.randint(keys[0], x.shape[:1], 0, STEPS)
    epsilon = jax.random.normal(keys[1], x.shape)
    schedule = jnp.cumprod(1 - jnp.linspace(0.01, 0.2, STEPS))
    signal = schedule[steps][:, None]
    mixed = jnp.sqrt(signal) * x + jnp.sqrt(1 - signal) * epsilon
    features = mixed @ params["up"] + params["time"][steps]
    predicted = jax.nn.gelu(features) @ params["down"]
    return jnp.square(predicted - epsilon).mean(axis=1)


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"up": (6, 16), "time": (STEPS, 16), "down": (16, 6)}
    params = {name: 0.4 * rng.normal(size=shape) for name, shape in shapes.items()}
    return params, rng.normal(size=(4, 6)), jax.random.key(0)
