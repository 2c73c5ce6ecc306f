"""Losses, gradients and optimisers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import FULL, HALF, Array, Family, narrowed, weights


def cross_entropy(logits: Array, labels: Array, counted: Array, v: str = "") -> Array:
    """A masked mean, with label smoothing."""
    if v == "batch reversed":
        logits, labels, counted = logits[::-1], labels[::-1], counted[::-1]
    if v == "bfloat16 logits":
        logits = narrowed(logits)
    classes = logits.shape[-1]
    logp = (
        logits - jax.nn.logsumexp(logits, -1, keepdims=True)
        if v == "logsumexp"
        else jax.nn.log_softmax(logits)
    )
    if v == "epsilon in the log":
        logp = jnp.log(jax.nn.softmax(logits) + 1e-5)
    if v == "soft targets":
        losses = -((0.9 * jax.nn.one_hot(labels, classes, dtype=logp.dtype) + 0.1 / classes) * logp).sum(-1)
    else:
        rest = logp.sum(-1) / (classes - 1 if v == "smoothing over k - 1" else classes)
        losses = -0.9 * jnp.take_along_axis(logp, labels[:, None], -1)[:, 0] - 0.1 * rest
    count = len(counted) if v == "padding counted" else counted.sum().astype(losses.dtype)
    return jnp.where(counted, losses, 0).sum() / count


def _cross_entropy_port(logits: np.ndarray, labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    logp = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    return -(0.9 * logp[np.arange(len(labels)), labels] + 0.1 * logp.mean(-1))[counted].mean()


def correlation(x: Array, y: Array, v: str = "") -> Array:
    """Pearson's coefficient of two long vectors."""
    if v != "not centred":
        x, y = x - x.mean(), y - y.mean()
    if v == "last element dropped":
        x, y = x[:-1], y[:-1]
    if v == "dots":
        return x @ y / (jnp.linalg.norm(x) * jnp.linalg.norm(y))
    if v == "in blocks":
        mean = lambda z: z.reshape(16, -1).mean(0).mean()
        return mean(x * y) * lax.rsqrt(mean(x * x)) * lax.rsqrt(mean(y * y))
    if v == "standardised first":
        return ((x / x.std()) * (y / y.std())).mean()
    return (x * y).mean() / (x.std(ddof=int(v == "mixed degrees of freedom")) * y.std())


def gradients(params: dict[str, Array], x: Array, y: Array, v: str = "") -> Any:
    """The loss and gradients of a gated residual block."""

    def loss(params: dict[str, Array], x: Array, y: Array) -> Array:
        hidden = x @ params["up"] + params["bias"]
        gate = jax.nn.sigmoid(lax.stop_gradient(hidden) if v == "gate detached" else hidden)
        error = x + (hidden * gate) @ params["down"] - y
        decay = 0 if v == "no weight decay" else 1e-4 * jnp.square(params["up"]).sum()
        return jnp.square(error).mean() + decay

    both = jax.value_and_grad(jax.checkpoint(loss) if v == "rematerialised" else loss)
    if v == "per example":
        return jax.tree.map(lambda g: g.mean(0), jax.vmap(both, (None, 0, 0))(params, x, y))
    if v in ("microbatches", "uneven microbatches"):
        cut = 8 if v == "microbatches" else 7
        return jax.tree.map(
            lambda a, b: (a + b) / 2, both(params, x[:cut], y[:cut]), both(params, x[cut:], y[cut:])
        )
    result = both(params, x, y)
    return jax.tree.map(narrowed, result) if v == "bfloat16 all-reduce" else result


def adamw(w: Array, grads: Array, v: str = "") -> tuple[Array, Array, Array]:
    """Five updates from given gradients, each clipped under a `cond`."""
    rate, b1, b2, epsilon = 1e-2, 0.9, 0.999 if v == "beta2 0.999" else 0.99, 1e-8

    def update(state: Any, now: Any) -> Any:
        (w, m, s), (g, t) = state, now
        norm = jnp.linalg.norm(g)
        if v == "clip without cond":
            g = g * jnp.minimum(1, 1 / norm)
        else:
            g = lax.cond(norm > 1, lambda: g / (norm + 1e-3 if v == "guarded norm" else norm), lambda: g)
        m = m + (1 - b1) * (g - m) if v == "interpolated" else b1 * m + (1 - b1) * g
        s = b2 * s + (1 - b2) * g * g
        first, second = (1 - b ** (t + 1 if v == "count off by one" else t) for b in (b1, b2))
        if v == "epsilon under the root":
            direction = m / first / jnp.sqrt(s / second + epsilon)
        elif v == "as in PyTorch":
            return (
                w * (1 - rate * 0.1) - rate / first * m / (jnp.sqrt(s) / jnp.sqrt(second) + epsilon),
                m,
                s,
            ), None
        else:
            direction = m / first / (jnp.sqrt(s / second) + epsilon)
        if v == "decay after the step":
            return ((w - rate * direction) * (1 - rate * 0.1), m, s), None
        return (w - rate * (direction + 0.1 * w), m, s), None

    return lax.scan(
        update, (w, jnp.zeros_like(w), jnp.zeros_like(w)), (grads, jnp.arange(1, 6, dtype=w.dtype))
    )[0]


def _block(rng: np.random.Generator, scale: float) -> tuple[Any, ...]:
    params = {"up": weights(rng, 8, 16), "bias": rng.normal(0, 0.1, 16), "down": weights(rng, 16, 8)}
    return params, *(scale * rng.normal(size=(2, 16, 8)))


def _pair(rng: np.random.Generator, scale: float) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(1, size=1024)
    return scale * x, scale * (x + rng.normal(size=1024))


FAMILIES = [
    Family(
        cross_entropy,
        lambda rng, s: (s * rng.normal(size=(24, 20)), rng.integers(20, size=24), rng.random(24) < 0.8),
        rewrites=("batch reversed", "logsumexp", "soft targets"),
        bugs=("epsilon in the log", "smoothing over k - 1", "padding counted"),
        precision_bugs=("bfloat16 logits",),
        dtypes=(*HALF, "float32"),
        scales=(0.3, 2, 10),
        port=_cross_entropy_port,
    ),
    Family(
        correlation,
        _pair,
        rewrites=("dots", "in blocks", "standardised first"),
        bugs=("mixed degrees of freedom", "last element dropped", "not centred"),
        dtypes=FULL,
        scales=(1e-6, 1, 1e6),
        port=lambda x, y: np.corrcoef(x, y, dtype=x.dtype)[0, 1],
    ),
    Family(
        gradients,
        _block,
        rewrites=("rematerialised", "per example", "microbatches"),
        bugs=("no weight decay", "uneven microbatches", "gate detached"),
        precision_bugs=("bfloat16 all-reduce",),
        dtypes=("bfloat16", *FULL),
        scales=(0.1, 1, 5),
    ),
    Family(
        adamw,
        lambda rng, s: (rng.normal(0, 0.1, 64), s * rng.normal(size=(5, 64))),
        rewrites=("clip without cond", "interpolated", "as in PyTorch"),
        bugs=(
            "decay after the step",
            "guarded norm",
            "epsilon under the root",
            "beta2 0.999",
            "count off by one",
        ),
        dtypes=FULL,
        scales=(1e-4, 0.125, 3),
    ),
]
