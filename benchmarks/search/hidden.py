"""Faults that ordinary inputs hide, each with a correct rewrite in the same style (model-labelled)."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Hidden:
    """`rewrite(*args)` equals the reference. With `bug=True` it does so on `arguments()`, and not always."""

    reference: Callable[..., Any]
    rewrite: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def tokens(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(1, 10, shape), jnp.int32)


def pooled(x, mask, bug=False):
    count = mask.sum(-1).max() if bug else mask.sum(-1, keepdims=True)
    return jnp.einsum("btd,bt->bd", x, mask.astype(x.dtype)) / count


def gain_and_bias(x, gain, bias, bug=False):
    unit = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (unit + bias) * gain if bug else bias + gain * unit


def epsilon(x, bug=False):
    return x / jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) / x.shape[-1] + (1e-8 if bug else 1e-7))


def unshifted(x, bug=False):
    top = 0.0 if bug else x.max(-1)
    return jnp.log(jnp.exp(x.T - top).sum(0)) + top


def unit_rows(x, bug=False):
    norm = jnp.sqrt((x * x).sum(-1, keepdims=True))
    return x / (norm if bug else jnp.clip(norm, 1e-6))


def huber(x, bug=False):
    small = jnp.minimum(jnp.abs(x), 6.0 if bug else 5.0)
    return small * (jnp.abs(x) - small / 2)


def warm_up(g, step, bug=False):
    return g * jnp.where(step <= 500 if bug else step < 500, step / 1000, 1.0)


def smoothed(logits, labels, smoothing, bug=False):
    logp = jax.nn.log_softmax(logits)
    picked = jnp.take_along_axis(logp, labels[:, None], -1)[:, 0]
    return -((1 - smoothing) * picked + smoothing * (logp.sum(-1) if bug else logp.mean(-1)))


def smoothed_reference(logits, labels, smoothing):
    targets = jax.nn.one_hot(labels, 10) * (1 - smoothing) + smoothing / 10
    return -(targets * jax.nn.log_softmax(logits)).sum(-1)


def ignored(losses, labels, bug=False):
    live = labels != -100
    return (losses * live).sum() / (labels.size if bug else live.sum())


def banded(x, bug=False):
    distance = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
    return ((distance >= 0) & (distance < (33 if bug else 32))) @ x


def banded_reference(x):
    ones = jnp.ones((len(x), len(x)))
    return (jnp.tril(ones) - jnp.tril(ones, -32)) @ x


def batch_mean(x, bug=False):
    return x - (x.mean() if bug else x.sum(-1, keepdims=True) / x.shape[-1])


def momentum(velocity, g, bug=False):
    return g + velocity * (0.99 if bug else 0.9)


def largest(x, bug=False):
    is_top = x == x.max(-1, keepdims=True)
    return (x * is_top).sum(-1) / (1 if bug else is_top.sum(-1))


def returns(rewards, done, bug=False):
    def step(later, each):
        total = each[0] + 0.9 * later * (1 if bug else 1 - each[1])
        return total, total

    return lax.scan(step, 0.0, (rewards, done), reverse=True)[1]


def returns_reference(rewards, done):
    totals = [0.0]
    for t in reversed(range(len(rewards))):
        totals.append(rewards[t] + jnp.where(done[t], 0.0, 0.9 * totals[-1]))
    return jnp.stack(totals[:0:-1])


def segments(x, ids, bug=False):
    return (ids[:, None] >= ids if bug else ids[:, None] == ids).astype(x.dtype) @ x


def softplus(x, bug=False):
    return jnp.log1p(jnp.exp(x)) if bug else jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def variance(x, bug=False):
    mean = x.mean(-1, keepdims=True)
    return (x * x).mean(-1) - mean[:, 0] ** 2 if bug else jnp.square(x - mean).mean(-1)


def temperature(x, t, bug=False):
    return jnp.exp(jax.nn.log_softmax(x * t if bug else x / t))


HIDDEN = {
    case.rewrite.__name__: case
    for case in (
        Hidden(
            lambda x, mask: x.mean(1, where=mask[..., None]),
            pooled,
            lambda: (normal(3, 6, 4), jnp.ones((3, 6), bool)),
        ),
        Hidden(
            lambda x, gain, bias: jax.nn.standardize(x, variance=x.var(-1, keepdims=True)) * gain + bias,
            gain_and_bias,
            lambda: (normal(4, 8), jnp.ones(8), jnp.zeros(8)),
        ),
        Hidden(
            lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-7), epsilon, lambda: (normal(4, 8),)
        ),
        Hidden(lambda x: jax.nn.logsumexp(x, -1), unshifted, lambda: (normal(4, 8),)),
        Hidden(
            lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6),
            unit_rows,
            lambda: (normal(4, 8),),
        ),
        Hidden(lambda x: jnp.where(abs(x) < 5, x * x / 2, 5 * abs(x) - 12.5), huber, lambda: (normal(16),)),
        Hidden(
            lambda g, step: jnp.where(step >= 500, g, g * step / 1000),
            warm_up,
            lambda: (normal(8), jnp.int32(3)),
        ),
        Hidden(smoothed_reference, smoothed, lambda: (normal(6, 10), tokens(6), 0.0)),
        Hidden(
            lambda losses, labels: losses.mean(where=labels != -100),
            ignored,
            lambda: (normal(12) ** 2, tokens(12)),
        ),
        Hidden(banded_reference, banded, lambda: (normal(8, 4),), {"shapes": "t, _"}),
        Hidden(
            lambda x: x - x.mean(-1, keepdims=True), batch_mean, lambda: (normal(1, 8),), {"shapes": "b, _"}
        ),
        Hidden(lambda velocity, g: 0.9 * velocity + g, momentum, lambda: (jnp.zeros(8), normal(8))),
        Hidden(lambda x: x.max(-1), largest, lambda: (normal(6, 8),)),
        Hidden(returns_reference, returns, lambda: (normal(6), jnp.zeros(6, bool))),
        Hidden(
            lambda x, ids: jnp.where((ids[:, None] == ids)[..., None], x, 0).sum(1),
            segments,
            lambda: (normal(8, 4), jnp.zeros(8, jnp.int32)),
        ),
        Hidden(jax.nn.softplus, softplus, lambda: (normal(16),)),
        Hidden(lambda x: x.var(-1), variance, lambda: (normal(4, 32),)),
        Hidden(lambda x, t: jax.nn.softmax(x / t), temperature, lambda: (normal(4, 8), 1.0)),
    )
}
