"""Rotary attention with a norm: `jax.nn` and einsum, against reshapes and matrix products."""

import jax
import jax.numpy as jnp
import numpy as np

HEADS = 4


def reference(params, x):
    length, width = x.shape
    half = width // HEADS // 2
    angles = jnp.outer(jnp.arange(length), 100.0 ** (-jnp.arange(half) / half))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotations = jnp.array([[cos, -sin], [sin, cos]]).astype(x.dtype)

    def project(name):
        return jnp.einsum("td,dhe->the", normed, params[name].reshape(width, HEADS, -1))

    def turn(y):
        return jnp.einsum("abtf,thbf->thaf", rotations, y.reshape(length, HEADS, 2, half)).reshape(y.shape)

    normed = x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * params["scale"]
    mixed = jax.nn.dot_product_attention(turn(project("q")), turn(project("k")), project("v"), is_causal=True)
    return x + jnp.einsum("the,hed->td", mixed, params["out"].reshape(HEADS, -1, width))


def rotate(y):
    length, size = y.shape[1:]
    frequencies = 1 / 100.0 ** (jnp.arange(0, size, 2) / size)
    phases = jnp.arange(length)[:, None] * frequencies
    cosine, sine = jnp.cos(phases).astype(y.dtype), jnp.sin(phases).astype(y.dtype)
    left, right = jnp.split(y, 2, axis=-1)
    return jnp.concatenate([left * cosine - right * sine, right * cosine + left * sine], axis=-1)


def candidate(params, x):
    length = len(x)
    h = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * params["scale"]
    q, k, v = ((h @ params[name]).reshape(length, HEADS, -1).swapaxes(0, 1) for name in "qkv")
    scores = jnp.matmul(rotate(q), rotate(k).mT, preferred_element_type=jnp.float32)
    scores = scores * q.shape[-1] ** -0.5
    scores = scores + jnp.triu(jnp.full((length, length), -1e9), 1)
    heads = jax.nn.softmax(scores).astype(x.dtype) @ v
    merged = heads.swapaxes(0, 1).reshape(length, -1)
    return x + merged @ params["out"]


def arguments():
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(32, 32)) / 32**0.5 for name in ("q", "k", "v", "out")}
    return params | {"scale": rng.normal(1, 0.2, 32)}, rng.normal(size=(10, 32))
