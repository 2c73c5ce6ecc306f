"""A variational bound over several draws: library densities in a loop, against formulas under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

DRAWS = 4


def reference(pixels, encoder, decoder):
    mean, log_variance = jnp.split(pixels @ encoder, 2, axis=-1)
    deviation = jnp.sqrt(jnp.exp(log_variance))
    terms = []
    for key in jax.random.split(jax.random.key(0), DRAWS):
        z = mean + deviation * jax.random.normal(key, mean.shape, jnp.float32)
        chance = jax.nn.sigmoid(z @ decoder)
        fit = (pixels * jnp.log(chance) + (1 - pixels) * jnp.log1p(-chance)).sum(-1)
        terms.append(fit + (stats.norm.logpdf(z) - stats.norm.logpdf(z, mean, deviation)).sum(-1))
    return jnp.log(jnp.exp(jnp.stack(terms)).mean(0))


def candidate(pixels, encoder, decoder):
    moments = jnp.dot(pixels, encoder)
    centre, spread = moments[:, : len(decoder)], moments[:, len(decoder) :]

    def log_weight(draw_key):
        noise = jax.random.normal(draw_key, centre.shape, jnp.float32)
        latent = centre + jnp.exp(0.5 * spread) * noise
        logits = jnp.dot(latent, decoder)
        likelihood = jnp.sum(pixels * logits - jax.nn.softplus(logits), axis=-1)
        return likelihood + jnp.sum(noise**2 + spread - latent**2, axis=-1) / 2

    keys = jax.random.split(jax.random.key(0), DRAWS)
    weights = jax.vmap(log_weight)(keys)
    return jax.nn.logsumexp(weights, axis=0) - jnp.log(DRAWS)


def arguments():
    rng = np.random.default_rng(9)
    return rng.random((5, 12)), 0.3 * rng.normal(size=(12, 6)), 0.4 * rng.normal(size=(3, 12))
