"""Layer norm and its gradients: Flax under autodiff, against a `custom_vjp`."""

import flax.linen as nn
import jax
import numpy as np

EPSILON = 1e-5
OPTIONS = {"grad": True}


def reference(x, scale, bias):
    return nn.LayerNorm(EPSILON).apply({"params": {"scale": scale, "bias": bias}}, x)


@jax.custom_vjp
def candidate(x, scale, bias):
    return forward(x, scale, bias)[0]


def forward(x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    inverse = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + EPSILON)
    unit = centred * inverse
    return unit * scale + bias, (unit, inverse, scale)


def backward(saved, cotangent):
    unit, inverse, scale = saved
    scaled = cotangent * scale
    along = (scaled * unit).mean(-1, keepdims=True)
    offset = scaled.mean(-1, keepdims=True)
    dx = inverse * (scaled - offset - unit * along)
    dscale = (cotangent * unit).sum(0)
    return dx, dscale, cotangent.sum(0)


candidate.defvjp(forward, backward)


def arguments():
    rng = np.random.default_rng(0)
    return 2 * rng.normal(size=(6, 16)), rng.normal(1, 0.3, 16), rng.normal(size=16)
