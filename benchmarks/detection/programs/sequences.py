"""Scans and cumulative operations. Time is the first axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..family import FULL, HALF, Array, Family, narrowed, weights


def lstm(xs: Array, w_in: Array, w_state: Array, bias: Array, v: str = "") -> tuple[Array, Array]:
    sigmoid = jax.nn.hard_sigmoid if v == "hard sigmoid" else jax.nn.sigmoid

    def cell(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        h, old = state
        if v == "one matmul":
            gates = jnp.concatenate([x, h], -1) @ jnp.concatenate([w_in, w_state]) + bias
        else:
            gates = x + h @ w_state if v == "inputs first" else x @ w_in + h @ w_state + bias
        i, f, g, o = jnp.split(gates, 4, -1)
        if v == "gates swapped":
            i, f = f, i
        c = sigmoid(f + 1 if v == "forget bias" else f) * old + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(old if v == "stale cell" else c)
        return (h, narrowed(c) if v == "bfloat16 carry" else c), h

    state = (jnp.zeros((xs.shape[1], len(w_state)), xs.dtype),) * 2
    if v == "loop":
        hs = []
        for x in xs:
            state, h = cell(state, x)
            hs.append(h)
        return jnp.stack(hs), state[1]
    state, outputs = lax.scan(cell, state, xs @ w_in + bias if v == "inputs first" else xs)
    return outputs, state[1]


def advantages(rewards: Array, values: Array, done: Array, v: str = "") -> Array:
    """Generalised advantage estimation."""
    gamma, smoothing = (0.99, 0.949 if v == "lambda 0.949" else 0.95)
    alive = 1 - (jnp.roll(done, 1, 0) if v == "done a step late" else done).astype(rewards.dtype)
    ahead = values[1:].at[-1].set(0) if v == "no bootstrap" else values[1:]
    if v == "regrouped":
        errors = (rewards - values[:-1]) + gamma * (ahead * alive)
    else:
        errors = rewards + gamma * ahead * alive - values[:-1]
    decay = gamma * smoothing * (jnp.ones_like(alive) if v == "leaks across episodes" else alive)
    if v == "associative scan":
        combine = lambda late, early: (late[0] * early[0], early[1] + early[0] * late[1])
        return lax.associative_scan(combine, (decay, errors), reverse=True)[1]
    step = lambda total, now: (now[1] + now[0] * total,) * 2
    return lax.scan(step, jnp.zeros_like(errors[0]), (decay, errors), reverse=True)[1]


def _advantages_port(rewards: np.ndarray, values: np.ndarray, done: np.ndarray) -> np.ndarray:
    totals, total = np.zeros_like(rewards), np.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        totals[t] = total = rewards[t] - values[t] + 0.99 * np.where(done[t], 0, values[t + 1] + 0.95 * total)
    return totals


def volume_rendering(density: Array, gaps: Array, colours: Array, v: str = "") -> dict[str, Array]:
    depth = density * gaps
    opacity = -jnp.expm1(-depth)
    if v == "first-order opacity":
        opacity = jnp.minimum(depth, 1)
    if v == "cumulative product":
        through = jnp.cumprod(jnp.exp(-depth), 0)
    elif v == "triangular matmul":
        through = jnp.exp(-jnp.tri(len(depth), dtype=depth.dtype) @ depth)
    else:
        through = jnp.exp(-jnp.cumsum(depth + 1e-5 if v == "epsilon in each gap" else depth, 0))
    if v != "inclusive sum":
        through = jnp.concatenate([jnp.ones_like(through[:1]), through[:-1]])
    shares = through * opacity
    if v == "last sample dropped":
        shares = shares.at[-1].set(0)
    if v == "einsum":
        return {"colour": jnp.einsum("tr,trc->rc", shares, colours), "shares": shares}
    return {"colour": (shares[..., None] * colours).sum(0), "shares": shares}


def hidden_markov(emissions: Array, transitions: Array, v: str = "") -> Array:
    """The log-likelihood of a sequence, by the forward algorithm."""
    moves = jax.nn.log_softmax(transitions, 0 if v == "normalised by column" else 1)
    if v == "smoothed transitions":
        moves = jnp.log(jnp.exp(moves) + 1e-4)

    def step(belief: Array, emitted: Array) -> tuple[Array, Any]:
        if v == "scaled probabilities":
            return jnp.log(jnp.exp(belief - belief.max()) @ jnp.exp(moves)) + belief.max() + emitted, None
        reduce = jnp.max if v == "best path" else jax.nn.logsumexp
        return reduce(belief[:, None] + moves, 0) + emitted, None

    if v == "backward algorithm":
        back = lambda rest, emitted: (jax.nn.logsumexp(moves + (emitted + rest), 1), None)
        return jax.nn.logsumexp(
            emissions[0] + lax.scan(back, 0 * emissions[0], emissions[1:], reverse=True)[0]
        )
    belief, _ = lax.scan(step, emissions[0], emissions[1 : -1 if v == "one step short" else None])
    return lax.cumlogsumexp(belief)[-1] if v == "cumulative logsumexp" else jax.nn.logsumexp(belief)


FAMILIES = [
    Family(
        lstm,
        lambda rng, s: (
            s * rng.normal(size=(6, 3, 8)),
            weights(rng, 8, 48),
            weights(rng, 12, 48),
            weights(rng, 48) / 4,
        ),
        rewrites=("loop", "one matmul", "inputs first"),
        bugs=("hard sigmoid", "forget bias", "stale cell", "gates swapped"),
        precision_bugs=("bfloat16 carry",),
        dtypes=("bfloat16", "float32"),
        scales=(0.1, 1, 5),
    ),
    Family(
        advantages,
        lambda rng, s: (
            s * rng.normal(size=(24, 6)),
            s * rng.normal(size=(25, 6)),
            rng.random((24, 6)) < 0.1,
        ),
        rewrites=("regrouped", "associative scan"),
        bugs=("lambda 0.949", "no bootstrap", "done a step late", "leaks across episodes"),
        dtypes=("float16", *FULL),
        scales=(1e-2, 1, 100),
        port=_advantages_port,
    ),
    Family(
        volume_rendering,
        lambda rng, s: (
            s * rng.exponential(size=(32, 8)),
            rng.uniform(0.02, 0.04, (32, 8)),
            rng.random((32, 8, 3)),
        ),
        rewrites=("cumulative product", "triangular matmul", "einsum"),
        bugs=("epsilon in each gap", "first-order opacity", "last sample dropped", "inclusive sum"),
        dtypes=(*HALF, "float32"),
        scales=(0.5, 2, 6),
    ),
    Family(
        hidden_markov,
        lambda rng, s: (-s * rng.exponential(size=(12, 6)), rng.normal(size=(6, 6))),
        rewrites=("scaled probabilities", "backward algorithm", "cumulative logsumexp"),
        bugs=("smoothed transitions", "normalised by column", "one step short", "best path"),
        dtypes=FULL,
        scales=(0.3, 3, 30),
    ),
]
