"""The code that the suites under review test."""

import jax
import jax.numpy as jnp
import numpy as np

X, W = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("float32")


def transformer_inputs(depth=4, width=32):
    rng = np.random.default_rng(0)
    draw = lambda *shape: (rng.normal(size=(depth, *shape)) / np.sqrt(shape[0])).astype("float32")
    weights = {name: draw(width, width) for name in ("q", "k", "v", "up", "down")}
    return weights, rng.normal(size=(2, 16, width)).astype("float32")


def norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)  # epsilon


@jax.jit
def stacked(weights, x):
    def layer(x, w):
        h = norm(x)
        x = x + jax.nn.softmax((h @ w["q"]) @ (h @ w["k"]).mT / 32**0.5) @ (h @ w["v"])
        return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"], None

    return jax.lax.scan(layer, x, weights)[0]


@jax.jit
def port(up, down, x):
    hidden = x @ up.T
    hidden = jax.nn.gelu(hidden)  # activation
    return hidden @ down.T


@jax.jit
def dense(x, w):
    return jnp.tanh(x @ w / 4)


@jax.jit
def dense_in_reverse(x, w):
    return jnp.tanh(x[:, ::-1] @ w[::-1] / 4)
