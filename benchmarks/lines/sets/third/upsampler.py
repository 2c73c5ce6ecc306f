"""A super-resolution head: PyTorch's functions, against channels-last convolutions and reshapes."""

import jax
import jax.numpy as jnp
import numpy as np
from torch.nn import functional

from param_decomp import parity

LAYOUT = ("NHWC", "OIHW", "NHWC")


@parity.from_torch
def reference(images, first, second):
    hidden = functional.conv2d(functional.pad(images, (1, 1, 1, 1), mode="replicate"), first)
    detail = functional.pixel_shuffle(functional.conv2d(functional.hardswish(hidden), second), 2)
    return detail + functional.interpolate(images, scale_factor=2, mode="bilinear")


def convolve(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=LAYOUT)


def candidate(images, first, second):
    x = jnp.moveaxis(images, 1, -1)
    batch, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    hidden = convolve(padded, first)
    hidden = hidden * jnp.clip(hidden / 6 + 0.5, 0, 1)
    cells = convolve(hidden, second)
    cells = cells.reshape(batch, height, width, channels, 2, 2).transpose(0, 1, 4, 2, 5, 3)
    detail = cells.reshape(batch, 2 * height, 2 * width, channels)
    smooth = jax.image.resize(x, detail.shape, "linear")
    return jnp.moveaxis(detail + smooth, -1, 1)


def arguments():
    rng = np.random.default_rng(7)
    first, second = 0.3 * rng.normal(size=(8, 3, 3, 3)), 0.3 * rng.normal(size=(12, 8, 1, 1))
    return rng.normal(size=(2, 3, 5, 6)), first, second
