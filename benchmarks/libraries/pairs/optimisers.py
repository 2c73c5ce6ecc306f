"""Optimisers and a loss of optax. Each optimiser takes four steps from given gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ...detection.family import Array, Random, widened
from ..pair import Pair


def _steps(optimiser: optax.GradientTransformation, w: Array, grads: Array) -> Array:
    state = optimiser.init(w)
    for g in grads:
        updates, state = optimiser.update(g, state, w)
        w = optax.apply_updates(w, updates)
    return w


def optax_adamw(w: Array, grads: Array, v: str = "") -> Array:
    m = s = jnp.zeros_like(w)
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        s = 0.95 * s + 0.05 * g * g
        direction = m / (1 - 0.9**t) / (jnp.sqrt(s / (1 - 0.95**t)) + 1e-8)
        w = w - 0.01 * (direction + (0.01 if v == "PyTorch's weight decay" else 0.1) * w)
    return w


def optax_nesterov(w: Array, grads: Array, v: str = "") -> Array:
    """With clipping by the global norm, and a cosine schedule."""
    velocity = jnp.zeros_like(w)
    for t, g in enumerate(grads):
        g = g * jnp.minimum(1, 0.5 / jnp.linalg.norm(g))
        velocity = 0.9 * velocity + g
        progress = (t + 1 if v == "schedule a step ahead" else t) / 20
        rate = 0.05 * (1 + jnp.cos(jnp.pi * progress))
        w = w - rate * (g + 0.9 * velocity)
    return w


def optax_lion(w: Array, grads: Array, v: str = "") -> Array:
    m = jnp.zeros_like(w)
    for g in grads:
        direction = jnp.sign(0.9 * m + 0.1 * g)
        w = (w - 0.01 * direction) * 0.995 if v == "decay after the step" else w * 0.995 - 0.01 * direction
        m = 0.99 * m + 0.01 * g
    return w


def _optax_cross_entropy(logits: Array, labels: Array) -> Any:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), 0.1)
    return jax.value_and_grad(lambda z: optax.softmax_cross_entropy(widened(z), targets).mean())(logits)


def optax_cross_entropy(logits: Array, labels: Array, v: str = "") -> Any:
    """A loss with label smoothing, and its gradient."""

    def loss(logits: Array) -> Array:
        logp = jax.nn.log_softmax(widened(logits))
        rest = logp.sum(1) / (logp.shape[1] - 1 if v == "smoothed over k - 1" else logp.shape[1])
        return -(0.9 * logp[jnp.arange(len(labels)), labels] + 0.1 * rest).mean()

    return jax.value_and_grad(loss)(logits)


def _weights_and_gradients(rng: Random) -> tuple[Any, ...]:
    return rng.normal(0, 0.1, (4, 8)), rng.normal(0, 0.1, (4, 4, 8))


_ADAMW = optax.adamw(0.01, b2=0.95, weight_decay=0.1)
_NESTEROV = optax.chain(
    optax.clip_by_global_norm(0.5), optax.sgd(optax.cosine_decay_schedule(0.1, 20), 0.9, nesterov=True)
)
_LION = optax.lion(0.01, weight_decay=0.5)

PAIRS = [
    Pair(functools.partial(_steps, _ADAMW), optax_adamw, _weights_and_gradients, "PyTorch's weight decay"),
    Pair(
        functools.partial(_steps, _NESTEROV), optax_nesterov, _weights_and_gradients, "schedule a step ahead"
    ),
    Pair(functools.partial(_steps, _LION), optax_lion, _weights_and_gradients, "decay after the step"),
    Pair(
        _optax_cross_entropy,
        optax_cross_entropy,
        lambda rng: (rng.normal(0, 2, (8, 32)), rng.integers(32, size=8)),
        "smoothed over k - 1",
    ),
]
