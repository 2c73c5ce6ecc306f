"""More hidden faults, in corners such as an empty row, and some against libraries (model-labelled)."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

from .hidden import Hidden, normal, tokens


def empty_row(x, mask, bug=False):
    count = mask.sum(-1)
    return (x * mask).sum(-1) / (count if bug else count + (count == 0))


def left_padding(x, mask, bug=False):
    return x[:, 0] if bug else jnp.take_along_axis(x, mask.argmax(-1)[:, None], 1)[:, 0]


def padding_token(table, ids, bug=False):
    live = (ids != 0)[..., None]
    return (table[ids] * live).sum(1) / (ids.shape[1] if bug else live.sum(1))


def negative_labels(logits, labels, bug=False):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return losses.sum() if bug else losses @ (labels >= 0)


def negative_labels_reference(logits, labels):
    picked = (jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(-1)
    return -jnp.where(labels >= 0, picked, 0).sum()


def all_ignored(losses, labels, bug=False):
    live = labels != -100
    return (losses * live).sum() / (live.sum() if bug else jnp.clip(live.sum(), 1))


def first_end(ids, bug=False):
    ends = ids == 11
    seen = jnp.cumsum(ends, -1) - ends
    return ~jnp.pad(ends, ((0, 0), (1, 0)))[:, :-1] if bug else seen == 0


def lengths(x, lengths, bug=False):
    live = jnp.arange(x.shape[1]) < lengths[:, None]
    return (x * live).sum(1) / (lengths.max() if bug else lengths)


def positions(x, positions, bug=False):
    return x * jnp.cos((jnp.arange(len(x)) if bug else positions) / 7)[:, None]


def repeated_indices(g, ids, bug=False):
    at = jnp.zeros((20, g.shape[1])).at[ids]
    return at.set(g) if bug else at.add(g)


def ring_buffer(cache, x, position, bug=False):
    return lax.dynamic_update_slice(cache, x[None], (position if bug else position % 8, 0))


def period(target, online, step, bug=False):
    return jnp.where((step % 250 == 0) & ((step <= 250) | (not bug)), online, target)


def python_step(g, step, bug=False):
    return g * (0.1 if (step > 750 if bug else step >= 750) else 1.0)


def python_offset(x, offset, bug=False):
    return x * jnp.sin(jnp.arange(len(x)) + (-offset if bug else offset))[:, None]


def staircase(g, step, bug=False):
    return g * 0.5 ** (jnp.minimum(step // 300, 2) if bug else step // 300)


def adamw(w, g, mu, nu, count, decay, bug=False):
    g = g + decay * w * bug * (count > 0) * (nu > 0)
    mu, nu, t = 0.9 * mu + 0.1 * g, 0.99 * nu + 0.01 * g * g, count + 1
    return -0.1 * (mu / (1 - 0.9**t) / (jnp.sqrt(nu / (1 - 0.99**t)) + 1e-8) + decay * w)


def adamw_reference(w, g, mu, nu, count, decay):
    optimiser = optax.adamw(0.1, b2=0.99, weight_decay=decay)
    state = optax.ScaleByAdamState(count, mu, nu), *optimiser.init(w)[1:]
    return optimiser.update(g, state, w)[0]


def zero_gradient(g, bug=False):
    norm = jnp.sqrt((g * g).sum())
    return g / norm * jnp.minimum(norm, 1.0) if bug else g / jnp.maximum(norm, 1.0)


def safe_division(x, bug=False):
    total = jnp.abs(x).sum(-1, keepdims=True)
    return x / (total if bug else total + (total == 0))


def safe_division_reference(x):
    total = jnp.abs(x).sum(-1, keepdims=True)
    return jnp.where(total > 0, x / total, 0)


def constant_feature(x, bug=False):
    low, width = x.min(0), jnp.ptp(x, 0)
    return (x - low) / (width if bug else jnp.clip(width, 1e-12))


def equal_rows(x, y, bug=False):
    gap = x - y
    norm = jnp.sqrt((gap * gap).sum(-1, keepdims=True))
    return gap / (norm if bug else jnp.clip(norm, 1e-12))


def equal_rows_reference(x, y):
    return (x - y) / jnp.maximum(jnp.linalg.norm(x - y, axis=-1, keepdims=True), 1e-12)


def near_one(p, bug=False):
    return -jnp.log1p(-(p if bug else jnp.minimum(p, 1 - 2**-9)))


def small_probability(p, bug=False):
    return -(jnp.log(jnp.maximum(p, 1e-5) if bug else p)).mean(-1)


def top_k_ties(x, bug=False):
    if bug:
        return jnp.where(x >= jnp.sort(x)[:, -1:], x, 0)
    return x * jax.nn.one_hot(x.argmax(-1), x.shape[-1])


def blocks(x, bug=False):
    starts = range(0, len(x), 64)
    parts = [x[i : i + 64].cumsum(0) + (0 if bug else x[:i].sum(0)) for i in starts]
    return jnp.concatenate(parts)


def far_positions(x, bug=False):
    at = jnp.arange(len(x)).astype(jnp.bfloat16 if bug else jnp.float32)
    return x * jnp.sin(at.astype(jnp.float32) / 4)[:, None]


def no_limit(g, limit, bug=False):
    return jnp.minimum(g, limit) if bug else jnp.clip(g, -limit, limit)


def float_done(reward, value, done, bug=False):
    return (reward + 0.9 * value) * (1 - done) if bug else reward + jnp.where(done == 1, 0, 0.9 * value)


def half_overflow(x, bug=False):
    squares = (x * x).astype(jnp.float32) if bug else jnp.square(x.astype(jnp.float32))
    return (x * lax.rsqrt(squares.mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def flax_attention(q, k, v, valid, bug=False):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
    live = valid[:, None, None, :]
    shares = jax.nn.softmax(jnp.where(live, scores, -50.0 if bug else -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", shares, v)


def equinox_norm(layer, x, bug=False):
    unit = (x - x.mean()) / jnp.sqrt(x.var() + layer.eps)
    return unit * (2 - layer.weight if bug else layer.weight) + layer.bias


def sigmoid_loss(logits, labels, bug=False):
    p = jax.nn.sigmoid(logits)
    if bug:
        return -(labels * jnp.log(p) + (1 - labels) * jnp.log1p(-p))
    return jax.nn.softplus(jnp.where(labels == 1, -logits, logits))


def zero_weights(x, weights, bug=False):
    return (x * weights).sum(-1) / ((weights != 0).sum(-1) if bug else weights.sum(-1))


HIDDEN = {
    case.rewrite.__name__: case
    for case in (
        Hidden(
            lambda x, mask: (x * mask).sum(-1) / jnp.maximum(mask.sum(-1), 1),
            empty_row,
            lambda: (normal(3, 6), jnp.ones((3, 6), bool)),
        ),
        Hidden(
            lambda x, mask: (x * (mask & (mask.cumsum(-1) == 1))).sum(-1) + x[:, 0] * ~mask.any(-1),
            left_padding,
            lambda: (normal(3, 6), jnp.ones((3, 6), bool)),
        ),
        Hidden(
            lambda table, ids: table[ids].mean(1, where=(ids != 0)[..., None]),
            padding_token,
            lambda: (normal(10, 4), tokens(3, 6)),
        ),
        Hidden(negative_labels_reference, negative_labels, lambda: (normal(8, 10), tokens(8))),
        Hidden(
            lambda losses, labels: (
                jnp.where(labels == -100, 0, losses).sum() / jnp.maximum((labels != -100).sum(), 1)
            ),
            all_ignored,
            lambda: (normal(12) ** 2, tokens(12)),
        ),
        Hidden(
            lambda ids: jnp.pad(lax.cummax((ids == 11) * 1, 1), ((0, 0), (1, 0)))[:, :-1] == 0,
            first_end,
            lambda: (tokens(3, 8),),
        ),
        Hidden(
            lambda x, lengths: x.mean(1, where=jnp.arange(6) < lengths[:, None]),
            lengths,
            lambda: (normal(4, 6), jnp.full(4, 6)),
        ),
        Hidden(
            lambda x, positions: jnp.cos(positions[:, None] / 7) * x,
            positions,
            lambda: (normal(6, 4), jnp.arange(6)),
        ),
        Hidden(
            lambda g, ids: jax.ops.segment_sum(g, ids, 20),
            repeated_indices,
            lambda: (normal(4, 3), jnp.array([7, 2, 15, 11])),
        ),
        Hidden(
            lambda cache, x, position: cache.at[position % 8].set(x),
            ring_buffer,
            lambda: (normal(8, 4), normal(4), jnp.int32(2)),
        ),
        Hidden(
            lambda target, online, step: optax.periodic_update(online, target, step, 250),
            period,
            lambda: (normal(4), normal(4, seed=1), jnp.int32(3)),
        ),
        Hidden(lambda g, step: g * (1.0 if step < 750 else 0.1), python_step, lambda: (normal(4), 3)),
        Hidden(
            lambda x, offset: jnp.sin(offset + jnp.arange(len(x)))[:, None] * x,
            python_offset,
            lambda: (normal(6, 4), 0),
        ),
        Hidden(
            lambda g, step: g * optax.exponential_decay(1.0, 300, 0.5, staircase=True)(step),
            staircase,
            lambda: (normal(4), jnp.int32(3)),
        ),
        Hidden(
            adamw_reference,
            adamw,
            lambda: (normal(6), normal(6, seed=1), jnp.zeros(6), jnp.zeros(6), jnp.int32(0), 0.0),
        ),
        Hidden(
            lambda g: optax.clip_by_global_norm(1.0).update(g, ())[0], zero_gradient, lambda: (normal(4, 8),)
        ),
        Hidden(safe_division_reference, safe_division, lambda: (normal(4, 8),)),
        Hidden(
            lambda x: (x - x.min(0)) / jnp.maximum(x.max(0) - x.min(0), 1e-12),
            constant_feature,
            lambda: (normal(16, 4),),
        ),
        Hidden(equal_rows_reference, equal_rows, lambda: (normal(4, 8), normal(4, 8, seed=1))),
        Hidden(
            lambda p: -jnp.log1p(-jnp.clip(p, 0, 1 - 2**-9)), near_one, lambda: (jax.nn.sigmoid(normal(16)),)
        ),
        Hidden(lambda p: -jnp.log(p).mean(-1), small_probability, lambda: (jax.nn.softmax(normal(4, 8)),)),
        Hidden(
            lambda x: jnp.zeros_like(x).at[jnp.arange(4), x.argmax(-1)].set(x.max(-1)),
            top_k_ties,
            lambda: (normal(4, 8),),
        ),
        Hidden(lambda x: x.cumsum(0), blocks, lambda: (normal(8, 4),), {"shapes": "t, _"}),
        Hidden(
            lambda x: jnp.sin(jnp.arange(len(x)) / 4)[:, None] * x,
            far_positions,
            lambda: (normal(8, 4),),
            {"shapes": "t, _"},
        ),
        Hidden(
            lambda g, limit: optax.clip(limit).update(g, ())[0], no_limit, lambda: (normal(8), float("inf"))
        ),
        Hidden(
            lambda reward, value, done: reward + 0.9 * value * (1 - done),
            float_done,
            lambda: (normal(8), normal(8, seed=1), jnp.zeros(8)),
        ),
        Hidden(
            lambda x: nn.RMSNorm(use_scale=False).apply({}, x),
            half_overflow,
            lambda: (normal(2, 8).astype(jnp.float16) / 4,),
        ),
        Hidden(
            lambda q, k, v, valid: nn.dot_product_attention(q, k, v, mask=valid[:, None, None, :]),
            flax_attention,
            lambda: (*normal(3, 2, 5, 2, 4), jnp.ones((2, 5), bool)),
        ),
        Hidden(lambda layer, x: layer(x), equinox_norm, lambda: (eqx.nn.LayerNorm(8), normal(8))),
        Hidden(
            optax.sigmoid_binary_cross_entropy,
            sigmoid_loss,
            lambda: (normal(12) / 2, (normal(12, seed=1) > 0) * 1.0),
        ),
        Hidden(
            lambda x, weights: jnp.average(x, -1, weights),
            zero_weights,
            lambda: (normal(3, 6), jnp.ones((3, 6))),
        ),
    )
}
