"""all-MiniLM-L6-v2, a BERT encoder: a Python loop over layers, with the attention matrices cut into heads."""

import jax
import jax.numpy as jnp

HEADS = 12


def load(weights):
    def get(name):
        return jnp.asarray(weights[name])

    def dense(name):
        return {"kernel": get(f"{name}.weight").T, "bias": get(f"{name}.bias")}

    def heads(name):
        kernel, bias = dense(name).values()
        return {"kernel": kernel.reshape(len(kernel), HEADS, -1), "bias": bias.reshape(HEADS, -1)}

    def norm(name):
        return {"scale": get(f"{name}.weight"), "shift": get(f"{name}.bias")}

    def layer(name):
        return {
            "query": heads(f"{name}.attention.self.query"),
            "key": heads(f"{name}.attention.self.key"),
            "value": heads(f"{name}.attention.self.value"),
            "out": dense(f"{name}.attention.output.dense"),
            "attention_norm": norm(f"{name}.attention.output.LayerNorm"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "mlp_norm": norm(f"{name}.output.LayerNorm"),
        }

    depth = sum(name.endswith("intermediate.dense.weight") for name in weights)
    return {
        "words": get("embeddings.word_embeddings.weight"),
        "positions": get("embeddings.position_embeddings.weight"),
        "segments": get("embeddings.token_type_embeddings.weight"),
        "norm": norm("embeddings.LayerNorm"),
        "layers": [layer(f"encoder.layer.{i}") for i in range(depth)],
    }


def linear(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    normal = centred / jnp.sqrt(variance + 1e-12)
    return normal.astype(x.dtype) * p["scale"] + p["shift"]


def attention(p, x, mask):
    q, k, v = (
        jnp.einsum("btd,dhe->bthe", x, p[name]["kernel"]) + p[name]["bias"]
        for name in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhe,bkhe->bhqk", q, k).astype(jnp.float32)
    scores = scores / q.shape[-1] ** 0.5
    scores = jnp.where(mask[:, None, None, :] == 1, scores, -jnp.inf)
    shares = jax.nn.softmax(scores, axis=-1).astype(x.dtype)
    mixed = jnp.einsum("bhqk,bkhe->bqhe", shares, v)
    return linear(p["out"], mixed.reshape(x.shape))


def forward(params, ids, mask):
    """The last hidden state, [batch, tokens, 384]."""
    x = params["words"][ids]
    x = x + params["positions"][: ids.shape[1]]
    x = x + params["segments"][0]
    x = layer_norm(params["norm"], x)
    for p in params["layers"]:
        x = layer_norm(p["attention_norm"], x + attention(p, x, mask))
        hidden = jax.nn.gelu(linear(p["up"], x), approximate=False)
        x = layer_norm(p["mlp_norm"], x + linear(p["down"], hidden))
    return x
