"""Programs in pieces, each beside its whole. The line of a fault is the one that holds its name."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return jnp.array(RNG.standard_normal(shape) * scale, jnp.float32)


def repeat(step, carry, xs, loop):
    """`lax.scan`, or the same as a Python loop."""
    if loop == "scan":
        return lax.scan(step, carry, xs)[0]
    for i in range(len(xs[0])):
        carry = step(carry, [x[i] for x in xs])[0]
    return carry


WEIGHTS = normal(5, 7, scale=0.5), normal(7, 3, scale=0.5)
BATCH = (
    normal(8, 6, 5),
    normal(8, 6, 3),
    jnp.array(np.arange(6) < np.c_[[6, 5, 1, 2, 4, 4, 3, 6]], jnp.float32),
)


def token_losses(weights, x, y, fault=None):
    hidden = x @ weights[0]
    hidden = jnp.sin(hidden) if fault == "activation" else jnp.tanh(hidden)
    hidden = lax.stop_gradient(hidden) * 0.1 + hidden * 0.9 if fault == "leak" else hidden
    power = jnp.square(hidden).mean(-1, keepdims=True) + (1e-3 if fault == "epsilon" else 1e-5)
    hidden = hidden * lax.rsqrt(power) * (0.71 if fault == "scale" else 0.7)
    return jnp.square(hidden @ weights[1] - y).sum(-1)


def whole_loss(weights, x, y, mask, fault=None):
    total = (token_losses(weights, x, y, fault) * mask).sum()
    return total / mask.sum()


def micro_loss(weights, x, y, mask, fault=None, loop="scan"):
    def step(loss, batch):
        total = (token_losses(weights, *batch[:2], fault) * batch[2]).sum()
        share = total / (batch[2].sum() if fault == "own count" else mask.sum() / 4)
        return loss + share, None

    batches = [each.reshape(4, 2, *each.shape[1:]) for each in (x, y, mask)]
    batches = [each[:3] for each in batches] if fault == "dropped" else batches
    loss = repeat(step, 0.0, batches, loop)
    return loss / (3 if fault == "divisor" else 4)


def whole_gradient(weights, x, y, mask, fault=None):
    return jax.grad(whole_loss)(weights, x, y, mask, fault)


def micro_gradient(weights, x, y, mask, fault=None, loop="scan"):
    def loss(weights, x, y, kept):
        total = (token_losses(weights, x, y, fault) * kept).sum()
        return total / (kept.sum() if fault == "own count" else mask.sum() / 4)

    def step(sums, batch):
        grads = jax.grad(loss)(weights, *batch)
        grads = [g.astype(jnp.bfloat16).astype(g.dtype) for g in grads] if fault == "cast" else grads
        return [(s * 0.9 if fault == "decay" else s) + g for s, g in zip(sums, grads, strict=True)], None

    batches = [each.reshape(4, 2, *each.shape[1:]) for each in (x, y, mask)]
    batches = [each[:3] for each in batches] if fault == "dropped" else batches
    sums = repeat(step, [jnp.zeros_like(w) for w in weights], batches, loop)
    return tuple(s / {"divisor": 3, "no average": 1}.get(fault, 4) for s in sums)


PROJECTIONS, TOKENS = normal(4, 8, 8, scale=0.4), normal(6, 8)


def projected(weights, x, position, fault):
    position = position + 1 if fault == "position" else position
    turn = jnp.cos(position[:, None] * np.linspace(0.1, 0.9, 8, dtype=np.float32))
    return x @ weights[0] * turn, x @ weights[1] * turn, x @ weights[2]


def attend(weights, q, k, v, visible, fault):
    scores = q @ k.T
    scores = scores * (0.4 if fault == "scale" else 0.35)
    scores = scores if visible is None else jnp.where(visible, scores, -1e30)
    mixed = jax.nn.softmax(scores) @ v
    return (jnp.sin(mixed) if fault == "activation" else jnp.tanh(mixed)) @ weights[3]


def whole_attention(weights, x, fault=None):
    q, k, v = projected(weights, x, jnp.arange(6), fault)
    return attend(weights, q, k, v, np.tri(6, dtype=bool), fault)


def padded_cache(weights, x, fault=None, loop="scan"):
    def step(carry, token):
        (keys, values, out), (row, t) = carry, token
        q, k, v = projected(weights, row[None], t[None], fault)
        keys = lax.dynamic_update_slice(keys, k, (t, 0))
        values = lax.dynamic_update_slice(values, v, (t * 0 if fault == "slot" else t, 0))
        visible = jnp.arange(6) <= t + (fault == "mask")
        return (keys, values, out.at[t].set(attend(weights, q, keys, values, visible, fault)[0])), None

    return repeat(step, (jnp.zeros((6, 8)),) * 3, (x, jnp.arange(6)), loop)[2]


def growing_cache(weights, x, fault=None):
    keys, values, rows = jnp.zeros((0, 8)), jnp.zeros((0, 8)), []
    for t in range(6):
        q, k, v = projected(weights, x[t : t + 1], jnp.array([t]), fault)
        keys = jnp.concatenate([keys[-2:] if fault == "window" else keys, k])
        values = jnp.concatenate([values[-2:] if fault == "window" else values, v])
        rows.append(attend(weights, q, keys, values, None, fault))
    return jnp.concatenate(rows)


def blockwise(weights, x, fault=None, loop="scan"):
    q, k, v = projected(weights, x, jnp.arange(6), fault)

    def step(carry, block):
        (peak, total, mixed), (keys, values, visible) = carry, block
        scores = q @ keys.T * (0.4 if fault == "scale" else 0.35)
        scores = jnp.where(visible.T, scores, -1e30)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares = jnp.exp(scores - higher)
        fade = jnp.exp(peak - higher)
        total = total * (1 if fault == "stale total" else fade) + shares.sum(-1, keepdims=True)
        mixed = mixed * (1 if fault == "stale values" else fade) + shares @ values
        return (higher, total, mixed), None

    blocks = [each.reshape(3, 2, -1) for each in (k, v, jnp.tri(6, dtype=bool).T)]
    _, total, mixed = repeat(
        step, (jnp.full((6, 1), -1e30), jnp.zeros((6, 1)), jnp.zeros((6, 8))), blocks, loop
    )
    mixed = mixed / total
    return (jnp.sin(mixed) if fault == "activation" else jnp.tanh(mixed)) @ weights[3]
