"""DDIM sampling with classifier-free guidance: a NumPy loop, against a scan with one batched call."""

import jax
import jax.numpy as jnp
import numpy as np

STEPS, STRIDE, GUIDANCE = 20, 5, 2.5


def reference(params, x, condition):
    first, second, x = np.asarray(params["first"]), np.asarray(params["second"]), np.asarray(x)
    alphas = np.cumprod(1 - np.linspace(0.01, 0.1, STEPS)).tolist()
    for t in reversed(range(0, STEPS, STRIDE)):
        hidden = x @ first + t / STEPS
        noise = GUIDANCE * np.tanh(hidden + np.asarray(condition)) @ second
        noise += (1 - GUIDANCE) * np.tanh(hidden) @ second
        now, then = alphas[t], alphas[t - STRIDE] if t else 1.0
        clean = (x - (1 - now) ** 0.5 * noise) / now**0.5
        x = then**0.5 * clean + (1 - then) ** 0.5 * noise
    return x


def candidate(params, x, condition):
    levels = jnp.exp(jnp.cumsum(jnp.log1p(-jnp.linspace(0.01, 0.1, STEPS))))
    times = jnp.arange(0, STEPS, STRIDE)
    current = levels[times]
    following = jnp.concatenate([jnp.ones(1), current[:-1]])
    conditions = jnp.stack([jnp.zeros_like(condition), condition])

    def denoise(sample, each):
        time, alpha, target = each
        features = jnp.tanh(sample @ params["first"] + conditions + time / STEPS)
        plain, guided = features @ params["second"]
        predicted = plain + GUIDANCE * (guided - plain)
        growth = jnp.sqrt(target / alpha)
        share = jnp.sqrt(1 - target) - growth * jnp.sqrt(1 - alpha)
        return growth * sample + share * predicted, None

    return jax.lax.scan(denoise, x, (times, current, following), reverse=True)[0]


def arguments():
    rng = np.random.default_rng(4)
    params = {"first": rng.normal(0, 0.3, (6, 10)), "second": rng.normal(0, 0.3, (10, 6))}
    return params, rng.normal(size=(3, 6)), rng.normal(size=(3, 10))
