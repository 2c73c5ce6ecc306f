"""Random draws. They are made in float32 whatever the dtype, so that a wider run sees the same ones."""

import jax
import jax.numpy as jnp
import numpy as np

from ..family import FULL, Array, Family, weights


def _normal(key: Array, shape: tuple[int, ...], like: Array) -> Array:
    return jax.random.normal(key, shape, jnp.float32).astype(like.dtype)


def asian_option(seed: Array, spot: Array, volatility: Array, v: str = "") -> Array:
    """A Monte Carlo price, from 256 paths of 8 steps."""
    rate, dt = 0.03, 1 / 8
    shocks = _normal(jax.random.key(seed), (8, 256), spot)
    if v == "one draw for all steps":
        shocks = jnp.broadcast_to(shocks[0], shocks.shape)
    drift = rate if v == "no Ito term" else rate - volatility**2 / 2
    returns = drift * dt + volatility * dt**0.5 * shocks
    paths = spot * (jnp.cumprod(jnp.exp(returns), 0) if v == "product" else jnp.exp(jnp.cumsum(returns, 0)))
    payoffs = jnp.maximum(paths.mean(0) - spot, 0)
    if v == "in batches":
        mean = payoffs.reshape(8, 32).mean(1).mean()
    else:
        mean = payoffs.sum() / 255 if v == "divided by n - 1" else payoffs.mean()
    if v == "simple interest":
        return mean / (1 + rate)
    return mean / float(np.exp(rate)) if v == "divide to discount" else mean * float(np.exp(-rate))


def variational_layer(
    seed: Array, x: Array, encode: Array, decode: Array, v: str = ""
) -> tuple[Array, Array]:
    """Dropout, a reparameterised draw, and each example's divergence from the prior."""
    first, second = jax.random.split(jax.random.key(seed))
    kept = jax.random.bernoulli(first, np.float32(0.9), x.shape)
    if v == "mask multiplies":
        x = x * kept / 0.9
    else:
        x = jnp.where(kept, x * 1.1 if v == "1 + p for 1 / (1 - p)" else x / 0.9, 0)
    mean, log_variance = jnp.split(x @ encode, 2, -1)
    if v == "root of the variance":
        spread = jnp.sqrt(jnp.exp(log_variance))
    else:
        spread = jnp.exp(log_variance if v == "variance for deviation" else log_variance / 2)
    if v == "floored deviation":
        spread = spread + 1e-4
    noise = spread * _normal(first if v == "key reused" else second, mean.shape, x)
    decoded = mean @ decode + noise @ decode if v == "distributed" else (mean + noise) @ decode
    return decoded, (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1) / 2


FAMILIES = [
    Family(
        asian_option,
        lambda rng, s: (rng.integers(2**30), s * rng.uniform(0.5, 2), rng.uniform(0.1, 0.5)),
        rewrites=("product", "in batches", "divide to discount"),
        bugs=("simple interest", "divided by n - 1", "no Ito term", "one draw for all steps"),
        dtypes=FULL,
        scales=(1e-2, 1, 1e4),
    ),
    Family(
        variational_layer,
        lambda rng, s: (
            rng.integers(2**30),
            s * rng.normal(size=(8, 24)),
            weights(rng, 24, 16),
            weights(rng, 8, 12),
        ),
        rewrites=("mask multiplies", "root of the variance", "distributed"),
        bugs=("floored deviation", "1 + p for 1 / (1 - p)", "variance for deviation", "key reused"),
        dtypes=("bfloat16", "float32"),
        scales=(0.3, 1, 2),
    ),
]
