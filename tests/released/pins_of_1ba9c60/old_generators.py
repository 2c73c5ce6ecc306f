"""Commit 1ba9c60 wrote the pins in this folder from these generators. Never rewrite either.

The pins do not lie under pins/old_generators/, so that `parity regen` in this repository cannot reach them.
"""

import jax.numpy as jnp
import numpy as np

from param_decomp import parity

X = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4)
W = (np.arange(8, dtype="float32").reshape(4, 2) - 3) / 7
# The first row's two best scores are one rounding apart.
SCORES = np.float32([[0.1, 0.75, 0.75 + 2**-24], [0.9, 0.2, 0.3]])


def layer(x, w):
    return jnp.tanh(x @ w)


def routed(scores, values):
    return values[jnp.argmax(jnp.exp(scores), axis=-1)] * 1.1


@parity.pin(dtype=["float32", "bfloat16"])
def plain(dtype):
    return parity.Case(layer, jnp.asarray(X, dtype), jnp.asarray(W, dtype))


@parity.pin
def with_gradients():
    return parity.Case(layer, X, W, grad=True)


@parity.pin
def made_elsewhere():
    return parity.Case(layer, X, W, expected=lambda: np.tanh(X.astype("float64") @ W).astype("float32"))


@parity.pin
def without_inputs():
    return parity.Case(layer, X, W, store_inputs=False)


@parity.pin
def near_a_tie():
    return parity.Case(routed, SCORES, X)
