"""While loops, fixed points and differential equations."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import optimize, sparse

from ..family import FULL, Array, Family, Random, narrowed, weights


def conjugate_gradients(a: Array, b: Array, v: str = "") -> Array:
    """At most six iterations on (A'A + I) x = b, as in a truncated Newton method."""
    ridge = 1.001 if v == "ridge 1.001" else 1
    gram = a.T @ a
    apply = lambda p: (a.T @ (a @ p) if v == "matrix-free" else gram @ p) + ridge * p
    dot = (lambda p, q: (p * q)[::-1].sum()) if v == "sums for dots" else jnp.dot

    def step(state: Any) -> Any:
        count, x, residual, direction, size = state
        image = apply(narrowed(direction) if v == "bfloat16 direction" else direction)
        length = size / dot(direction, image)
        residual = residual - length * image
        smaller = dot(residual, residual)
        turn = 0 if v == "steepest descent" else smaller / size
        return count + 1, x + length * direction, residual, residual + turn * direction, smaller

    limit, state = 5 if v == "one iteration short" else 6, (0, jnp.zeros_like(b), b, b, dot(b, b))
    if v == "fixed count":
        return lax.fori_loop(0, limit, lambda _, state: step(state), state)[1]
    return lax.while_loop(lambda s: (s[0] < limit) & (s[4] > 1e-12 * dot(b, b)), step, state)[1]


def scipy_cg(a: Array, b: Array, v: str = "") -> Array:
    """Solves (A'A + I) x = b until the residual is 1e-5 of b."""
    if v == "rows reversed":
        a = a[::-1]
    gram = a.T @ a
    ridge = 1.01 if v == "ridge 1.01" else 1
    apply = lambda p: (a.T @ (a @ p) if v == "matrix-free" else gram @ p) + ridge * p
    x, _ = sparse.linalg.cg(apply, b, tol=1e-2 if v == "tolerance 1e-2" else 1e-5)
    return x * 1.001 if v == "result 0.1% off" else x


def scipy_bfgs(a: Array, b: Array, v: str = "") -> Array:
    """Minimises a convex misfit, with a weak pull towards zero, until the gradient is 1e-5."""

    def misfit(x: Array) -> Array:
        miss = (a * x).sum(1) - b if v == "sums for matmuls" else a @ x - b
        squares = jnp.square(miss)
        total = (squares * (1 + squares / 4)).sum() if v == "factored" else (squares + squares**2 / 4).sum()
        return total + (0 if v == "no pull" else 1e-3) * (x @ x)

    x = optimize.minimize(misfit, jnp.zeros_like(b), method="BFGS").x
    return x * 1.001 if v == "result 0.1% off" else x


def kepler(mean: Array, eccentricity: Array, v: str = "") -> Array:
    """Orbital positions, with Newton's method run until it has converged."""
    tolerance = 0.1 if v == "loose tolerance" else float(jnp.finfo(mean.dtype).eps) ** 0.5 / 8

    def step(state: Any) -> Any:
        angle, _, count = state
        miss, slope = angle - eccentricity * jnp.sin(angle) - mean, 1 - eccentricity * jnp.cos(angle)
        if v == "Halley":
            slope = slope - miss * eccentricity * jnp.sin(angle) / (2 * slope)
        change = miss / slope
        return (
            angle - change,
            (jnp.min if v == "stops at the first root" else jnp.max)(abs(change)),
            count + 1,
        )

    start = mean + eccentricity * jnp.sin(mean) if v == "better start" else mean
    angle = lax.while_loop(
        lambda s: (s[1] > tolerance) & (s[2] < 20), step, (start, jnp.ones_like(mean[0]), 0)
    )[0]
    if v == "series for the root":
        minor = 1 - eccentricity**2 / 2
    else:
        minor = jnp.sqrt((1 - eccentricity) * (1 + eccentricity) if v == "factored" else 1 - eccentricity**2)
    return jnp.stack([jnp.cos(angle) - eccentricity, minor * jnp.sin(angle)])


def sinkhorn(x: Array, y: Array, v: str = "") -> Array:
    """The cost of an entropic transport plan between two clouds of points."""
    cost = jnp.square(x[:, None] - y).sum(-1)
    kernel = jnp.exp(-cost / (cost.mean() * (0.505 if v == "temperature off by 1%" else 0.5)))
    if v == "floored kernel":
        kernel = kernel + 1e-4

    def step(_: Array, sides: tuple[Array, Array]) -> tuple[Array, Array]:
        if v == "sums for matmuls":
            rows = 1 / (len(x) * (kernel * sides[1]).sum(1))
            return rows, 1 / (len(y) * (kernel * rows[:, None]).sum(0))
        rows = (1 / len(x)) / (kernel @ sides[1])
        return rows, (1 / len(x if v == "wrong marginal" else y)) / (rows @ kernel)

    ones = jnp.ones_like(x[:, 0]), jnp.ones_like(y[:, 0])
    rows, columns = lax.fori_loop(0, 1 if v == "one iteration" else 8, step, ones, unroll=v == "unrolled")
    if v == "bilinear form":
        return rows @ (kernel * cost) @ columns
    return (rows[:, None] * kernel * columns * cost).sum()


def pendulum(start: Array, damping: Array, v: str = "") -> Array:
    """Twelve Runge-Kutta steps of driven, damped pendulums. `start` is (angle and speed, pendulum)."""
    h = 0.125

    def slope(t: Array, y: Array) -> Array:
        pull = y[0] - y[0] ** 3 / 6 if v == "cubic sine" else jnp.sin(y[0])
        return jnp.stack([y[1], 0.3 * jnp.cos(t) - damping * y[1] - pull])

    def step(y: Array, t: Array) -> tuple[Array, Array]:
        middle = t if v == "stale time" else t + h / 2
        k1 = slope(t, y)
        k2 = slope(middle, y + h / 2 * k1)
        k3 = slope(middle, y + h / 2 * (k1 if v == "k1 for k2" else k2))
        k4 = slope(t + h, y + h * k3)
        if v == "tableau":
            change = jnp.tensordot(jnp.array([1, 2, 2, 1], y.dtype), jnp.stack([k1, k2, k3, k4]), 1) * (h / 6)
        elif v == "paired":
            change = h * ((k1 + k4) / 6 + (k2 + k3) / 3)
        else:
            change = h * k2 if v == "midpoint rule" else h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y + change, y + change

    return lax.scan(step, start, h * jnp.arange(12, dtype=start.dtype))[1]


def diffusion(field: Array, v: str = "") -> Array:
    """Eight explicit steps of the heat equation on a ring."""
    rate = 0.2002 if v == "rate off by 0.1%" else 0.2

    def step(_: Array, u: Array) -> Array:
        padded = jnp.pad(u, 1, "edge" if v == "insulated ends" else "wrap")
        left, right = padded[:-2], padded[2:]
        if v == "fluxes":
            return u + rate * ((right - u) - (u - left))
        if v == "weighted mean":
            return (1 - 2 * rate) * u + rate * (left + right)
        return u + rate * (left - 2 * u + right)

    return lax.fori_loop(0, 7 if v == "one step short" else 8, step, field)


def _diffusion_port(field: np.ndarray) -> np.ndarray:
    for _ in range(8):
        field = field + 0.2 * (np.roll(field, 1) + np.roll(field, -1) - 2 * field)
    return field


def _clouds(rng: Random, scale: float) -> tuple[np.ndarray, np.ndarray]:
    return scale * rng.normal(size=(12, 3)), scale * rng.normal(0.5, size=(16, 3))


FAMILIES = [
    Family(
        conjugate_gradients,
        lambda rng, s: (weights(rng, 32, 24), s * rng.normal(size=24)),
        rewrites=("matrix-free", "sums for dots", "fixed count"),
        bugs=("ridge 1.001", "one iteration short", "steepest descent"),
        precision_bugs=("bfloat16 direction",),
        dtypes=FULL,
        scales=(1e-6, 1, 1e6),
    ),
    Family(
        scipy_cg,
        lambda rng, s: (weights(rng, 32, 24), s * rng.normal(size=24)),
        rewrites=("matrix-free", "rows reversed"),
        bugs=("result 0.1% off", "ridge 1.01", "tolerance 1e-2"),
        dtypes=FULL,
        scales=(1e-3, 1, 1e3),
    ),
    Family(
        scipy_bfgs,
        lambda rng, s: (np.eye(4) + weights(rng, 4, 4) / 4, s * rng.normal(size=4)),
        rewrites=("sums for matmuls", "factored"),
        bugs=("result 0.1% off", "no pull"),
        dtypes=FULL,
        scales=(0.5, 1, 2),
    ),
    Family(
        kepler,
        lambda rng, s: (s * rng.uniform(-1, 1, 48), rng.uniform(0, 0.7, 48)),
        rewrites=("Halley", "better start", "factored"),
        bugs=("loose tolerance", "stops at the first root", "series for the root"),
        dtypes=FULL,
        scales=(0.5, 3, 10),
    ),
    Family(
        sinkhorn,
        _clouds,
        rewrites=("sums for matmuls", "unrolled", "bilinear form"),
        bugs=("floored kernel", "temperature off by 1%", "one iteration", "wrong marginal"),
        dtypes=("bfloat16", "float32"),
        scales=(1e-3, 1, 1e3),
    ),
    Family(
        pendulum,
        lambda rng, s: (s * rng.uniform(-1, 1, (2, 8)), rng.uniform(0.1, 0.5, 8)),
        rewrites=("tableau", "paired"),
        bugs=("k1 for k2", "midpoint rule", "stale time", "cubic sine"),
        dtypes=FULL,
        scales=(0.3, 1, 2),
    ),
    Family(
        diffusion,
        lambda rng, s: (s * rng.normal(1, size=64),),
        rewrites=("fluxes", "weighted mean"),
        bugs=("rate off by 0.1%", "one step short", "insulated ends"),
        dtypes=("float16", "float32"),
        scales=(1e-2, 1, 300),
        port=_diffusion_port,
    ),
]
