"""Programs that are easy to write with the right formula and too little precision."""

import jax
import jax.numpy as jnp
from jax import lax

from ..family import MODEL, Array, Family, widened


def long_sum(x: Array, v: str = "") -> Array:
    """The sums of 512 rows."""
    rewrite, _, bug = v.partition(": ")
    if rewrite == "in blocks":
        return widened(x).reshape(16, 32, -1).sum(1).sum(0).astype(x.dtype)
    if not rewrite:
        return widened(x).sum(0).astype(x.dtype)

    def add(total: Array, row: Array) -> tuple[Array, None]:
        return total + row.astype(jnp.bfloat16 if bug == "bfloat16 total" else total.dtype), None

    start = jnp.zeros(x.shape[1], jnp.bfloat16 if bug == "bfloat16 total" else widened(x).dtype)
    rows = x[1:] if bug == "first row dropped" else x
    return lax.scan(add, start, rows)[0].astype(x.dtype)


def offset_variance(x: Array, v: str = "") -> Array:
    """The variance of rows whose mean is 100."""
    if v == "one pass":
        return jnp.square(x).mean(-1) - jnp.square(x.mean(-1))
    wide = widened(x)
    if v == "jnp.var":
        return wide.var(-1).astype(x.dtype)
    if v == "shifted first":
        wide = wide - wide[:, :1]
    squares = jnp.square(wide - wide.mean(-1, keepdims=True)).sum(-1)
    return (squares / (x.shape[1] - 1 if v == "unbiased" else x.shape[1])).astype(x.dtype)


def token_losses(logits: Array, labels: Array, v: str = "") -> Array:
    """Each token's loss, in float32 whatever the logits are stored in."""
    wide = widened(logits)
    if v == "bfloat16 softmax":
        logp = jax.nn.log_softmax(logits.astype(jnp.bfloat16)).astype(wide.dtype)
    elif v == "logsumexp":
        logp = wide - jax.nn.logsumexp(wide, -1, keepdims=True)
    else:
        logp = jax.nn.log_softmax(30 * jnp.tanh(wide / 30) if v == "logits capped" else wide)
    if v == "one-hot":
        return -(jax.nn.one_hot(labels, logp.shape[1], dtype=logp.dtype) * logp).sum(-1)
    return -jnp.take_along_axis(logp, labels[:, None], -1)[:, 0]


FAMILIES = [
    Family(
        long_sum,
        lambda rng, s: (s * rng.normal(1, size=(512, 16)),),
        rewrites=("in blocks", "running"),
        bugs=("running: first row dropped",),
        precision_bugs=("running: bfloat16 total",),
        dtypes=MODEL,
        scales=(1e-2, 1, 100),
    ),
    Family(
        offset_variance,
        lambda rng, s: (rng.normal(100, s, (16, 64)),),
        rewrites=("jnp.var", "shifted first"),
        bugs=("unbiased",),
        precision_bugs=("one pass",),
        dtypes=MODEL,
        scales=(0.5, 1, 3),
    ),
    Family(
        token_losses,
        lambda rng, s: (s * rng.normal(size=(24, 64)), rng.integers(64, size=24)),
        rewrites=("logsumexp", "one-hot"),
        bugs=("logits capped",),
        precision_bugs=("bfloat16 softmax",),
        dtypes=MODEL,
        scales=(0.5, 2, 6),
    ),
]
