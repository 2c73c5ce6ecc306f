"""GPT-2: stacked layers under a scan, with the checkpoint's fused attention matrix split in three."""

import jax
import jax.numpy as jnp

HEADS = 12


def load(weights):
    def get(name):
        return jnp.asarray(weights[f"transformer.{name}"])

    def pair(name):
        return get(f"{name}.weight"), get(f"{name}.bias")

    def layer(name):
        # GPT-2 keeps its matrices as [in, out] already.
        query, key, value = zip(*(jnp.split(x, 3, -1) for x in pair(f"{name}.attn.c_attn")), strict=True)
        return {
            "attention_norm": pair(f"{name}.ln_1"),
            "query": query,
            "key": key,
            "value": value,
            "out": pair(f"{name}.attn.c_proj"),
            "mlp_norm": pair(f"{name}.ln_2"),
            "up": pair(f"{name}.mlp.c_fc"),
            "down": pair(f"{name}.mlp.c_proj"),
        }

    layers = [layer(f"h.{i}") for i in range(sum(name.endswith("ln_1.weight") for name in weights))]
    return {
        "words": get("wte.weight"),
        "positions": get("wpe.weight"),
        "layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers),
        "norm": pair("ln_f"),
    }


def linear(p, x):
    return x @ p[0] + p[1]


def layer_norm(p, x):
    wide = x.astype(jnp.float32)
    mean = wide.mean(-1, keepdims=True)
    variance = wide.var(-1, keepdims=True)
    factor = jax.lax.rsqrt(variance + 1e-5)
    return ((wide - mean) * factor * p[0] + p[1]).astype(x.dtype)


def attention(p, x):
    batch, length, width = x.shape
    q, k, v = (linear(p[name], x).reshape(batch, length, HEADS, -1) for name in ("query", "key", "value"))
    q = q * (width // HEADS) ** -0.5
    scores = jnp.einsum("bqhe,bkhe->bhqk", q, k, preferred_element_type=jnp.float32)
    is_visible = jnp.tril(jnp.ones((length, length), bool))
    shares = jax.nn.softmax(jnp.where(is_visible, scores, -1e30))
    mixed = jnp.einsum("bhqk,bkhe->bqhe", shares.astype(x.dtype), v)
    return linear(p["out"], mixed.reshape(batch, length, width))


def block(x, p):
    x = x + attention(p, layer_norm(p["attention_norm"], x))
    hidden = linear(p["up"], layer_norm(p["mlp_norm"], x))
    hidden = jax.nn.gelu(hidden, approximate=True)
    return x + linear(p["down"], hidden), None


def forward(params, ids):
    """The logits, [batch, tokens, vocabulary]."""
    places = jnp.arange(ids.shape[1])
    x = params["words"][ids] + params["positions"][places]
    x, _ = jax.lax.scan(block, x, params["layers"])
    x = layer_norm(params["norm"], x)
    return x @ params["words"].T
