"""Learned-step quantisation and its gradients: a straight-through trick, against a custom_vjp."""

import jax
import jax.numpy as jnp
import numpy as np

LOW, HIGH = -8, 7
OPTIONS = {"grad": True}


def reference(x, weight, step):
    clipped = jnp.minimum(jnp.maximum(weight / step, LOW), HIGH)
    rounded = clipped + jax.lax.stop_gradient(jnp.round(clipped) - clipped)
    return jnp.tanh(x @ (rounded * step))


@jax.custom_vjp
def quantise(weight, step):
    return forward(weight, step)[0]


def forward(weight, step):
    ratio = weight / step
    codes = jnp.clip(jnp.round(ratio), LOW, HIGH)
    return codes * step, (ratio, codes)


def backward(saved, cotangent):
    ratio, codes = saved
    inside = (ratio > LOW) & (ratio < HIGH)
    weight_gradient = jnp.where(inside, cotangent, 0)
    slope = codes - ratio * inside
    step_gradient = jnp.sum(cotangent * slope, axis=0)
    return weight_gradient, step_gradient


quantise.defvjp(forward, backward)


def candidate(x, weight, step):
    return jnp.tanh(jnp.einsum("bi,io->bo", x, quantise(weight, step)))


def arguments():
    rng = np.random.default_rng(7)
    return rng.normal(size=(4, 10)), rng.normal(0, 0.3, (10, 6)), rng.uniform(0.04, 0.07, 6)
