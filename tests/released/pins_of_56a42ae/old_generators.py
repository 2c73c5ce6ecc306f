"""Commit 56a42ae wrote the pins in this folder from these generators. Never rewrite either.

The pins do not lie under pins/old_generators/, so that `parity regen` in this repository cannot reach them.
"""

import jax.numpy as jnp
import numpy as np

from param_decomp import parity

X = np.sin(np.arange(1, 65, dtype="float32")).reshape(8, 8)
W = np.cos(np.arange(64, dtype="float32") ** 2).reshape(8, 8) / 3
TABLE = jnp.asarray(np.cos(np.arange(8) * 0.37) + 2, "bfloat16")
ROWS = np.arange(8) < 6


def half(*arrays):
    return [jnp.asarray(array, "bfloat16") for array in arrays]


def layer(x, w):
    return jnp.tanh(x @ w)


def scaled(x, w):
    return layer(x, w) * 0.1


def tabled(x, w):
    return layer(x, w) * TABLE


def quantised(x, w):
    return jnp.round(x @ w * 7) / 7


def two_dtypes(x, w):
    return layer(x, w), layer(*half(x, w))


def listed(layers, x):
    for each in (layers[0], layers[1]):
        x = layer(x, each["w"])
    return x


@parity.pin(dtype=["float32", "bfloat16"])
def plain(dtype):
    return parity.Case(layer, jnp.asarray(X, dtype), jnp.asarray(W, dtype))


@parity.pin
def with_a_constant():
    return parity.Case(scaled, *half(X, W))


@parity.pin
def with_a_table():
    return parity.Case(tabled, *half(X, W))


@parity.pin
def with_a_quantiser():
    return parity.Case(quantised, X, W)


@parity.pin
def mixed():
    return parity.Case(two_dtypes, X, W)


@parity.pin
def masked_gradients():
    return parity.Case(layer, X, W, grad=True, where=ROWS)


@parity.pin
def scalar_gradients():
    return parity.Case(lambda x, w: layer(x, w).sum(), X, W, grad=True)


@parity.pin
def made_elsewhere():
    return parity.Case(layer, *half(X, W), expected=lambda: np.asarray(layer(*half(X, W))))


@parity.pin
def untraceable():
    return parity.Case(lambda x, w: np.tanh(np.asarray(x) @ np.asarray(w)), X, W)


@parity.pin
def without_inputs():
    return parity.Case(layer, *half(X, W), store_inputs=False)


@parity.pin
def from_pytorch():
    import torch

    return parity.Case(parity.from_torch(lambda x, w: torch.tanh(x @ w)), jnp.asarray(X), jnp.asarray(W))


@parity.pin
def nnx_list():
    from flax import nnx

    layers = nnx.List([nnx.Dict(w=nnx.data(jnp.asarray(w))) for w in (W, W.T)])
    return parity.Case(listed, layers, jnp.asarray(X))
