"""A graph attention layer: a dense masked softmax, against segment sums over a list of edges."""

import jax
import jax.numpy as jnp
import numpy as np


def reference(params, nodes, senders, receivers):
    count = len(nodes)
    linked = jnp.eye(count, dtype=bool).at[receivers, senders].set(True)
    h = nodes @ params["weight"]
    scores = jax.nn.leaky_relu((h @ params["target"])[:, None] + (h @ params["source"])[None], 0.2)
    attention = jax.nn.softmax(jnp.where(linked, scores, -jnp.inf), axis=1)
    return jax.nn.elu(attention @ h + params["bias"])


def candidate(params, nodes, senders, receivers):
    count = len(nodes)
    starts = jnp.concatenate([senders, jnp.arange(count)])
    ends = jnp.concatenate([receivers, jnp.arange(count)])
    features = jnp.dot(nodes, params["weight"])
    logits = features[starts] @ params["source"] + features[ends] @ params["target"]
    logits = jax.nn.leaky_relu(logits, negative_slope=0.2)
    peaks = jax.ops.segment_max(logits, ends, count)
    masses = jnp.exp(logits - peaks[ends])
    totals = jax.ops.segment_sum(masses, ends, count)
    shares = masses / totals[ends]
    messages = shares[:, None] * features[starts]
    gathered = jax.ops.segment_sum(messages, ends, count)
    return jax.nn.elu(gathered + params["bias"])


def arguments():
    rng = np.random.default_rng(3)
    shapes = {"weight": (6, 8), "source": 8, "target": 8, "bias": 8}
    params = {name: 0.4 * rng.normal(size=shape) for name, shape in shapes.items()}
    edges = rng.permutation(np.argwhere(~np.eye(7, dtype=bool)))[:18]
    return params, rng.normal(size=(7, 6)), edges[:, 0], edges[:, 1]
