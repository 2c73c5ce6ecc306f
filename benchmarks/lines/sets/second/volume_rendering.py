"""Volume rendering of a radiance field: a loop along each ray, against a cumulative product."""

import jax
import jax.numpy as jnp
import numpy as np

BANDS = 3


def reference(params, origins, directions, depths):
    colour, light = jnp.zeros_like(origins), jnp.ones_like(origins[:, :1])
    for i in range(len(depths) - 1):
        point = origins + (depths[i] + depths[i + 1]) / 2 * directions
        waves = [wave(2**band * point) for band in range(BANDS) for wave in (jnp.sin, jnp.cos)]
        raw = jax.nn.relu(jnp.concatenate(waves, axis=1) @ params["hidden"]) @ params["head"]
        length = (depths[i + 1] - depths[i]) * jnp.sqrt((directions**2).sum(1, keepdims=True))
        passed = jnp.exp(-jax.nn.softplus(raw[:, 3:]) * length)
        colour = colour + light * (1 - passed) * jax.nn.sigmoid(raw[:, :3])
        light = light * passed
    return colour + light


def encode(points):
    angles = points[..., None, :] * 2.0 ** jnp.arange(BANDS)[:, None]
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-2)
    return pairs.reshape(*points.shape[:-1], -1)


def candidate(params, origins, directions, depths):
    middles = 0.5 * (depths[1:] + depths[:-1])
    points = origins[:, None] + middles[:, None] * directions[:, None]
    field = jnp.maximum(encode(points) @ params["hidden"], 0) @ params["head"]
    rgb, density = jax.nn.sigmoid(field[..., :3]), jax.nn.softplus(field[..., 3])
    spans = jnp.diff(depths) * jnp.linalg.norm(directions, axis=-1, keepdims=True)
    alpha = -jnp.expm1(-density * spans)
    survival = jnp.cumprod(1 - alpha, axis=-1)
    reaching = jnp.concatenate([jnp.ones_like(alpha[:, :1]), survival[:, :-1]], axis=-1)
    weights = alpha * reaching
    return jnp.einsum("rs,rsc->rc", weights, rgb) + survival[:, -1:]


def arguments():
    rng = np.random.default_rng(8)
    params = {"hidden": 0.4 * rng.normal(size=(6 * BANDS, 16)), "head": 0.4 * rng.normal(size=(16, 4))}
    depths = np.cumsum(rng.uniform(0.1, 0.3, 7))
    return params, 0.3 * rng.normal(size=(5, 3)), rng.normal(size=(5, 3)), depths
