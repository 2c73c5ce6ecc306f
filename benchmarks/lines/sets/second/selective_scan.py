"""A Mamba mixer: a PyTorch loop over time, against a library convolution and an associative scan."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from param_decomp import parity


@parity.from_torch
def reference(params, x):
    length, width = x.shape
    mixed = functional.conv1d(x.T[None], params["conv"][:, None], padding=2, groups=width)
    u = functional.silu(mixed[0, :, :length].T)
    a = -torch.exp(params["a_log"])
    state = torch.zeros_like(a)
    outputs = []
    for token in u:
        delta = functional.softplus(token @ params["dt"] + params["dt_bias"])
        state = torch.exp(delta[:, None] * a) * state + torch.outer(delta * token, token @ params["b"])
        outputs.append(state @ (token @ params["c"]) + params["d"] * token)
    return torch.stack(outputs)


def compose(first, second):
    decay = first[0] * second[0]
    drive = second[0] * first[1] + second[1]
    return decay, drive


def candidate(params, x):
    padded = jnp.pad(x, ((2, 0), (0, 0)))
    taps = params["conv"][:, None, :]
    mixed = jax.lax.conv_general_dilated(padded.T[None], taps, (1,), "VALID", feature_group_count=len(taps))
    u = jax.nn.silu(mixed[0].T)
    steps = jax.nn.softplus(u @ params["dt"] + params["dt_bias"])
    decays = jnp.exp(-steps[..., None] * jnp.exp(params["a_log"]))
    drives = jnp.einsum("td,td,tn->tdn", steps, u, u @ params["b"])
    _, states = jax.lax.associative_scan(compose, (decays, drives))
    readout = jnp.einsum("tdn,tn->td", states, u @ params["c"])
    return readout + u * params["d"]


def arguments():
    rng = np.random.default_rng(1)
    shapes = {"conv": (6, 3), "a_log": (6, 4), "dt": (6, 6), "dt_bias": 6, "b": (6, 4), "c": (6, 4), "d": 6}
    return {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}, rng.normal(size=(9, 6))
