"""Latent attention: the whole sequence with expanded keys, against decoding from a cache of latents."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEADS, HEAD, LATENT = 16, 3, 4, 12


def reference(params, x):
    latents = x @ params["down"]
    causal = jnp.tril(jnp.ones((len(x), len(x)), bool))
    heads = []
    for h in range(HEADS):
        scores = (x @ params["query"][h]) @ (latents @ params["key"][h]).T / HEAD**0.5
        heads.append(jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ (latents @ params["value"][h]))
    return x + jnp.concatenate(heads, -1) @ params["out"]


def candidate(params, x):
    slots = jnp.arange(len(x))

    def decode(cache, each):
        position, token = each
        cache = cache.at[position].set(token @ params["down"])
        query = jnp.einsum("w,hwd->hd", token, params["query"]) * HEAD**-0.5
        absorbed = jnp.einsum("hd,hld->hl", query, params["key"])
        logits = jnp.einsum("hl,sl->hs", absorbed, cache)
        visible = slots <= position
        weights = jax.nn.softmax(logits, where=visible)
        context = weights @ cache
        mixed = jnp.einsum("hl,hld->hd", context, params["value"])
        return cache, token + mixed.ravel() @ params["out"]

    return jax.lax.scan(decode, jnp.zeros((len(x), LATENT), x.dtype), (slots, x))[1]


def arguments():
    rng = np.random.default_rng(2)
    shapes = {
        "down": (WIDTH, LATENT),
        "query": (HEADS, WIDTH, HEAD),
        "key": (HEADS, LATENT, HEAD),
        "value": (HEADS, LATENT, HEAD),
        "out": (HEADS * HEAD, WIDTH),
    }
    return {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}, rng.normal(size=(9, WIDTH))
