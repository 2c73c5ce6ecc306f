"""A low-rank adapter on packed 4-bit weights: one merged matrix, against products group by group."""

import jax.numpy as jnp
import numpy as np

GROUP, RANK, ALPHA = 8, 4, 8


def reference(x, packed, scales, down, up):
    rows = [packed[i // 2] // 16 ** (i % 2) % 16 for i in range(2 * len(packed))]
    weight = (jnp.stack(rows) - 8).astype(x.dtype) * jnp.repeat(scales, GROUP, axis=0)
    return x @ (weight + ALPHA / RANK * down @ up)


def unpack(packed):
    low = packed & 0xF
    high = packed >> 4
    codes = jnp.stack([low, high], axis=1)
    return codes.reshape(-1, GROUP, packed.shape[-1]) - 8


def candidate(x, packed, scales, down, up):
    levels = unpack(packed).astype(x.dtype)
    partial = jnp.einsum("bgi,gio->bgo", x.reshape(len(x), -1, GROUP), levels)
    base = (partial * scales).sum(1)
    narrow = x @ down
    update = (narrow @ up) * (ALPHA / RANK)
    return base + update


def arguments():
    rng = np.random.default_rng(6)
    x, packed = rng.normal(size=(6, 32)), rng.integers(0, 256, (16, 12))
    down, up = 0.2 * rng.normal(size=(32, RANK)), 0.2 * rng.normal(size=(RANK, 12))
    return x, packed, rng.uniform(0.02, 0.06, (4, 12)), down, up
