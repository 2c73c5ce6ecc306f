"""Faults that ordinary inputs hide, written without sight of the search for them (model-labelled)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .hidden import Hidden, normal


def integers(low, high, *shape):
    return jnp.asarray(np.random.default_rng(1).integers(low, high, shape), jnp.int32)


def shared_heads(q, k, bug=False):
    """Hidden by a single key head."""
    repeats = len(q) // len(k)
    keys = jnp.tile(k, (repeats, 1, 1)) if bug else jnp.repeat(k, repeats, axis=0)
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, keys) / 2)


def shared_heads_reference(q, k):
    grouped = q.reshape(len(k), -1, *q.shape[1:])
    return jax.nn.softmax(0.5 * grouped @ k.mT[:, None]).reshape(len(q), q.shape[1], k.shape[1])


def chunked_prefix(x, bug=False):
    """Hidden by a sequence of at most two chunks."""

    def step(before, chunk):
        local = jnp.cumsum(chunk, axis=0)
        return (local[-1] if bug else before + local[-1]), before + local

    return lax.scan(step, jnp.zeros_like(x[0]), x.reshape(-1, 8, x.shape[1]))[1].reshape(x.shape)


def padding_row(table, ids, bug=False):
    """Hidden by ids without the padding index."""
    rows = table[ids]
    return (rows if bug else jnp.where(ids[..., None] == 0, 0, rows)).sum(1)


def global_clip(first, second, bug=False):
    """Hidden by gradients that stay under the limit."""
    squares = jnp.stack([jnp.vdot(first, first), jnp.vdot(second, second)])
    norms = jnp.sqrt(squares if bug else jnp.full(2, squares.sum()))
    scales = 1 / jnp.maximum(norms, 1.0)
    return first * scales[0], second * scales[1]


def global_clip_reference(first, second):
    norm = jnp.linalg.norm(jnp.concatenate([first.ravel(), second.ravel()]))
    return tuple(jnp.where(norm > 1, g / norm, g) for g in (first, second))


def cosine_decay(g, step, bug=False):
    """Hidden by a step before the end of the schedule."""
    progress = step / 2000 if bug else jnp.minimum(step / 2000, 1)
    return g * (0.1 + 0.9 * jnp.cos(jnp.pi * progress / 2) ** 2)


def cosine_decay_reference(g, step):
    return g * jnp.where(step < 2000, 0.55 + 0.45 * jnp.cos(jnp.pi * step / 2000), 0.1)


def cache_offset(scores, offset, bug=False):
    """Hidden by an empty cache."""
    rows, columns = jnp.indices(scores.shape)
    hidden = (columns + offset if bug else columns - offset) > rows
    return jax.nn.softmax(scores - 1e9 * hidden)


def cache_offset_reference(scores, offset):
    queries = offset + jnp.arange(len(scores))
    return jax.nn.softmax(scores, where=queries[:, None] >= jnp.arange(scores.shape[1]))


def repeated_ids(updates, ids, bug=False):
    """Hidden by ids that are all different."""
    rows = jnp.zeros((12, updates.shape[1])).at[ids]
    return rows.set(updates) if bug else rows.add(updates)


def empty_row(scores, mask, bug=False):
    """Hidden by a mask that leaves something in each row."""
    masked = jnp.where(mask, scores, -1e30)
    weights = jnp.exp(masked - masked.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    return weights if bug else weights * mask


def last_token(states, mask, bug=False):
    """Hidden by padding on the right."""
    last = jnp.maximum(mask.sum(-1) - 1, 0) if bug else (mask * jnp.arange(mask.shape[1])).max(-1)
    return states[jnp.arange(len(states)), last]


def last_token_reference(states, mask):
    kept = states[:, 0]
    for t in range(states.shape[1]):
        kept = jnp.where(mask[:, t, None], states[:, t], kept)
    return kept


def decoupled_decay(weights, g, second_moment, decay, bug=False):
    """Hidden by the default weight decay of zero."""
    rate = 0.1 / (jnp.sqrt(second_moment) + 1e-8)
    return weights * (1 - decay * (rate if bug else 0.1)) - rate * g


def decoupled_decay_reference(weights, g, second_moment, decay):
    return weights - 0.1 * (g / (second_moment**0.5 + 1e-8) + decay * weights)


def clipped_probability(logits, targets, bug=False):
    """Hidden by small logits."""
    logs = jax.nn.log_sigmoid(jnp.stack([logits, -logits]))
    if bug:
        logs = jnp.maximum(logs, np.log(1e-7))
    return -(targets * logs[0] + (1 - targets) * logs[1])


def half_to_even(x, bug=False):
    """Hidden by values that never lie halfway between two levels."""
    return (jnp.floor(4 * x + 0.5) if bug else lax.round(4 * x, lax.RoundingMethod.TO_NEAREST_EVEN)) * 0.25


def pool_padding(x, bug=False):
    """Hidden by activations that are not negative."""
    padded = jnp.pad(x, ((0, 0), (1, 1)), constant_values=0 if bug else -jnp.inf)
    return jnp.maximum(jnp.maximum(padded[:, :-2], padded[:, 2:]), x)


def row_stride(heatmap, bug=False):
    """Hidden by a square image."""
    height, width = heatmap.shape
    rows, columns = jnp.divmod(jnp.arange(heatmap.size), height if bug else width)
    weights = jax.nn.softmax(heatmap.ravel())
    return jnp.stack([(weights * rows).sum(), (weights * columns).sum()])


def row_stride_reference(heatmap):
    return (jax.nn.softmax(heatmap, axis=(0, 1)) * jnp.indices(heatmap.shape)).sum((1, 2))


def ring_buffer(cache, entry, position, bug=False):
    """Hidden by a cache that is not yet full."""
    return lax.dynamic_update_index_in_dim(cache, entry, position if bug else position % len(cache), 0)


def ring_buffer_reference(cache, entry, position):
    return jnp.where((jnp.arange(len(cache)) == position % len(cache))[:, None], entry, cache)


def class_weights(logits, labels, weights, bug=False):
    """Hidden by class weights of one."""
    losses = jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(labels)), labels]
    return jnp.dot(losses, weights[labels]) / (len(labels) if bug else weights[labels].sum())


def class_weights_reference(logits, labels, weights):
    targets = jax.nn.one_hot(labels, len(weights)) * weights
    return -(targets * jax.nn.log_softmax(logits)).sum() / targets.sum()


def directed_graph(edges, x, bug=False):
    """Hidden by an undirected graph."""
    degrees = 1 + edges.sum(0 if bug else 1)
    return (x + jnp.einsum("ij,jd->id", edges.astype(x.dtype), x)) / degrees[:, None]


def directed_graph_reference(edges, x):
    loops = edges + jnp.eye(len(x))
    return loops / loops.sum(1, keepdims=True) @ x


def undirected_edges():
    upper = jnp.triu(normal(7, 7) > 0, 1)
    return upper | upper.T


def microbatches(g, bug=False):
    """Hidden by a batch that divides into whole microbatches."""
    parts = [g[start : start + 4] for start in range(0, len(g), 4)]
    if bug:
        return sum(part.mean(0) for part in parts) / len(parts)
    return sum(part.sum(0) for part in parts) / len(g)


def narrow_accumulator(x, weight, bug=False):
    """Hidden by small quantised values."""
    wide = jnp.int16 if bug else jnp.int32
    products = x.astype(wide)[:, :, None] * weight.astype(wide)
    return products.sum(1, dtype=wide).astype(jnp.float32) / 128


def folded_norm(x, weight, bias, mean, variance, bug=False):
    """Hidden by a bias of zero."""
    scale = lax.rsqrt(variance + 1e-5)
    shift = bias - mean * scale if bug else (bias - mean) * scale
    return x @ (weight * scale) + shift


HIDDEN = {
    case.rewrite.__name__: case
    for case in (
        Hidden(
            shared_heads_reference,
            shared_heads,
            lambda: (normal(2, 5, 4), normal(1, 5, 4)),
            {"shapes": ("2*g, _, _", "g, _, _")},
        ),
        Hidden(lambda x: jnp.cumsum(x, 0), chunked_prefix, lambda: (normal(16, 3),), {"shapes": "8*t, _"}),
        Hidden(
            lambda table, ids: jax.nn.one_hot(ids, 12).sum(1)[:, 1:] @ table[1:],
            padding_row,
            lambda: (normal(12, 4), integers(1, 12, 3, 5)),
        ),
        Hidden(global_clip_reference, global_clip, lambda: (0.05 * normal(4, 6), 0.05 * normal(6))),
        Hidden(cosine_decay_reference, cosine_decay, lambda: (normal(8), jnp.int32(100))),
        Hidden(cache_offset_reference, cache_offset, lambda: (normal(4, 10), jnp.int32(0))),
        Hidden(
            lambda updates, ids: jax.nn.one_hot(ids, 12).T @ updates,
            repeated_ids,
            lambda: (normal(5, 4), jnp.array([7, 2, 11, 0, 5])),
        ),
        Hidden(
            lambda scores, mask: jax.nn.softmax(scores, where=mask),
            empty_row,
            lambda: (normal(6, 6), jnp.tri(6, dtype=bool)),
        ),
        Hidden(
            last_token_reference,
            last_token,
            lambda: (normal(3, 6, 4), jnp.arange(6) < jnp.array([[6], [4], [2]])),
        ),
        Hidden(
            decoupled_decay_reference,
            decoupled_decay,
            lambda: (normal(8), normal(8, seed=1), 0.1 + normal(8, seed=2) ** 2, 0.0),
        ),
        Hidden(
            lambda logits, targets: jnp.logaddexp(0, logits) - logits * targets,
            clipped_probability,
            lambda: (normal(12), integers(0, 2, 12).astype(jnp.float32)),
        ),
        Hidden(lambda x: jnp.round(x / 0.25) / 4, half_to_even, lambda: (normal(4, 8),)),
        Hidden(
            lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME"),
            pool_padding,
            lambda: (jax.nn.relu(normal(3, 8)),),
        ),
        Hidden(row_stride_reference, row_stride, lambda: (normal(6, 6),), {"shapes": "h, w"}),
        Hidden(ring_buffer_reference, ring_buffer, lambda: (normal(16, 4), normal(4), jnp.int32(5))),
        Hidden(
            class_weights_reference, class_weights, lambda: (normal(8, 5), integers(0, 5, 8), jnp.ones(5))
        ),
        Hidden(directed_graph_reference, directed_graph, lambda: (undirected_edges(), normal(7, 3))),
        Hidden(lambda g: g.mean(0), microbatches, lambda: (normal(8, 5),), {"shapes": "b, _"}),
        Hidden(
            lambda x, weight: x.astype(jnp.float32) @ weight.astype(jnp.float32) / 128,
            narrow_accumulator,
            lambda: (integers(-8, 8, 4, 32).astype(jnp.int8), integers(-8, 8, 32, 6).astype(jnp.int8)),
        ),
        Hidden(
            lambda x, weight, bias, mean, variance: (x @ weight + bias - mean) / jnp.sqrt(variance + 1e-5),
            folded_norm,
            lambda: (normal(4, 6), normal(6, 5), jnp.zeros(5), normal(5), 0.5 + normal(5, seed=1) ** 2),
        ),
    )
}
