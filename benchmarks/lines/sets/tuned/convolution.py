"""A convolution, a group norm and a pool: PyTorch's functions, against slices and reshapes."""

import jax.numpy as jnp
import numpy as np
from torch.nn import functional

from param_decomp import parity

GROUPS = 2


@parity.from_torch
def reference(images, kernel, bias):
    features = functional.conv2d(images, kernel, bias, padding=1)
    features = functional.leaky_relu(functional.group_norm(features, GROUPS), 0.1)
    return functional.avg_pool2d(features, 2)


def candidate(images, kernel, bias):
    batch, _, height, width = images.shape
    padded = jnp.pad(images.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    matrix = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
    x = jnp.concatenate(windows, axis=-1) @ matrix + bias
    grouped = x.reshape(batch, height * width, GROUPS, -1)
    mean = grouped.mean((1, 3), keepdims=True)
    variance = grouped.var((1, 3), keepdims=True)
    x = ((grouped - mean) / jnp.sqrt(variance + 1e-5)).reshape(x.shape)
    x = jnp.maximum(x, 0.1 * x)
    blocks = x.reshape(batch, height // 2, 2, width // 2, 2, -1)
    return blocks.mean((2, 4)).transpose(0, 3, 1, 2)


def arguments():
    rng = np.random.default_rng(0)
    return rng.normal(size=(2, 3, 6, 6)), 0.3 * rng.normal(size=(8, 3, 3, 3)), rng.normal(size=8)
