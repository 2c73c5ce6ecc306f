"""A small PyTorch model of two layers, and a port of it in which a test can plant bugs."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 16, 2
IDS = np.random.default_rng(0).integers(0, 40, (2, 6))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(5))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.dropout(F.gelu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, 40, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


def model(dtype=torch.float32):
    torch.manual_seed(0)
    made = Model()
    for name, weight in made.named_parameters():
        nn.init.normal_(weight, 1.0 if name.endswith("norm.weight") else 0.0, 0.25)
    return made.eval().to(dtype)


def load(weights):
    """Stacked layers with transposed matrices, those of attention in heads."""

    def layer(i):
        own = {name.split(".", 2)[2]: x for name, x in weights.items() if name.startswith(f"layers.{i}.")}
        own = {name: jnp.asarray(x).T for name, x in own.items()}
        return own | {name: own[f"{name}.weight"].reshape(WIDTH, HEADS, -1) for name in "qkv"}

    return jnp.asarray(weights["embed.weight"]), jax.tree.map(lambda *xs: jnp.stack(xs), layer(0), layer(1))


def forward(params, ids, bug=None):
    def layer(x, p):
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        h = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + (bug or 1e-5))  # epsilon
        h = (h * p["norm.weight"] + p["norm.bias"]).astype(x.dtype)
        q, k, v = (jnp.einsum("btd,dhe->bhte", h, p[name]) for name in "qkv")
        shares = jax.nn.softmax((q @ k.mT).astype(jnp.float32) / (WIDTH // HEADS) ** 0.5).astype(x.dtype)
        x = x + ((shares @ v).swapaxes(1, 2).reshape(x.shape) @ p["out.weight"] + p["out.bias"])
        return x + jax.nn.gelu(x @ p["gate.weight"], approximate=False) * (x @ p["up.weight"]), None

    table, layers = params
    return jax.lax.scan(layer, table[ids], layers)[0] @ table.T
