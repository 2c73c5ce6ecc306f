"""A gated recurrent unit: a loop with a product for each gate, against a scan with fused gates."""

import jax
import jax.numpy as jnp
import numpy as np


def reference(params, xs):
    w_reset, w_update, w_new = jnp.split(params["input"], 3, axis=1)
    u_reset, u_update, u_new = jnp.split(params["hidden"], 3, axis=1)
    b_reset, b_update, b_new = jnp.split(params["bias"], 3)
    h = jnp.zeros((xs.shape[0], u_new.shape[0]), xs.dtype)
    states = []
    for t in range(xs.shape[1]):
        x = xs[:, t]
        r = 1 / (1 + jnp.exp(-(x @ w_reset + h @ u_reset + b_reset)))
        z = 1 / (1 + jnp.exp(-(x @ w_update + h @ u_update + b_update)))
        n = jnp.tanh(x @ w_new + b_new + r * (h @ u_new))
        h = (1 - z) * n + z * h
        states.append(h)
    return jnp.stack(states, axis=1)


def candidate(params, xs):
    width = params["hidden"].shape[0]
    driven = jnp.einsum("btd,dg->tbg", xs, params["input"]) + params["bias"]

    def step(state, drive):
        recurrent = state @ params["hidden"]
        gates = jax.nn.sigmoid(drive[:, : 2 * width] + recurrent[:, : 2 * width])
        reset, update = jnp.split(gates, 2, axis=-1)
        proposal = jnp.tanh(drive[:, 2 * width :] + reset * recurrent[:, 2 * width :])
        state = proposal + update * (state - proposal)
        return state, state

    start = jnp.zeros((len(xs), width), xs.dtype)
    _, states = jax.lax.scan(step, start, driven)
    return states.swapaxes(0, 1)


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"input": (6, 24), "hidden": (8, 24), "bias": (24,)}
    params = {name: 0.4 * rng.normal(size=shape) for name, shape in shapes.items()}
    return params, rng.normal(size=(3, 5, 6))
