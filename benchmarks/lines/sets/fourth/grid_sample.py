"""Bilinear sampling with zeros outside the image: NumPy tent weights, against a gather of four corners."""

import jax.numpy as jnp
import numpy as np


def reference(image, grid):
    image, grid = np.asarray(image), np.asarray(grid)

    def tent(coordinate, length):
        centres = ((2 * np.arange(length) + 1) / length - 1).astype(grid.dtype)
        return np.maximum(1 - np.abs(coordinate - centres) * length / 2, 0)

    height, width, _ = image.shape
    return np.stack([tent(x, width) @ np.tensordot(tent(y, height), image, 1) for y, x in grid])


def candidate(image, grid):
    size = jnp.array(image.shape[:2])
    pixels = ((grid + 1) * size - 1) / 2
    origin = jnp.floor(pixels)
    fraction = (pixels - origin)[:, None]
    offsets = jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    corners = origin.astype(jnp.int32)[:, None] + offsets
    weights = jnp.where(offsets == 1, fraction, 1 - fraction).prod(-1)
    inside = jnp.all((corners >= 0) & (corners < size), axis=-1)
    safe = jnp.clip(corners, 0, size - 1)
    values = image[safe[..., 0], safe[..., 1]]
    return jnp.einsum("pk,pkc->pc", weights * inside, values)


def arguments():
    rng = np.random.default_rng(5)
    return rng.normal(size=(5, 7, 3)), rng.uniform(-1.1, 1.1, (30, 2))
