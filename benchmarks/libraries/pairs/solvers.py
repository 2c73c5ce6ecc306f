"""Solvers of diffrax, lineax and optimistix."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax import lax

from ...detection.family import Array, Random, weights
from ..pair import Pair

_STEP, _STEPS = 0.125, 8


def _field(t: Array, y: Array, w: Array) -> Array:
    return jnp.tanh(y @ w) - 0.5 * y + 0.2 * jnp.sin(t)


def _integrate(solver: diffrax.AbstractSolver, w: Array, y: Array) -> Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(_field), solver, 0, _STEP * _STEPS, _STEP, y, w, max_steps=16
    ).ys[0]


def diffrax_heun(w: Array, y: Array, v: str = "") -> Array:
    def step(y: Array, t: Array) -> tuple[Array, None]:
        first = _field(t, y, w)
        later = t if v == "stale time" else t + _STEP
        second = _field(later, y + _STEP * first, w)
        return y + _STEP / 2 * (first + second), None

    return lax.scan(step, y, _STEP * jnp.arange(_STEPS))[0]


def diffrax_bosh3(w: Array, y: Array, v: str = "") -> Array:
    def step(y: Array, t: Array) -> tuple[Array, None]:
        k1 = _field(t, y, w)
        k2 = _field(t + _STEP / 2, y + _STEP / 2 * k1, w)
        ahead = y + 0.75 * _STEP * (k1 if v == "k1 for k2" else k2)
        k3 = _field(t + 0.75 * _STEP, ahead, w)
        return y + _STEP * (2 * k1 + 3 * k2 + 4 * k3) / 9, None

    return lax.scan(step, y, _STEP * jnp.arange(_STEPS))[0]


def _diffrax_gradient(w: Array, y: Array) -> Array:
    return jax.grad(lambda w: jnp.square(_integrate(diffrax.Euler(), w, y)).sum())(w)


def diffrax_gradient(w: Array, y: Array, v: str = "") -> Array:
    """The gradient through Euler's method, as in a neural ODE."""

    def loss(w: Array) -> Array:
        times = jnp.linspace(0, _STEP * _STEPS, _STEPS, endpoint=v == "times include the end")
        return jnp.square(lax.scan(lambda y, t: (y + _STEP * _field(t, y, w), None), y, times)[0]).sum()

    return jax.grad(loss)(w)


def _lineax_cg(a: Array, b: Array) -> Array:
    operator = lineax.MatrixLinearOperator(a.T @ a + jnp.eye(a.shape[1]), lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, a.T @ b, lineax.CG(rtol=1e-6, atol=1e-6)).value


def lineax_cg(a: Array, b: Array, v: str = "") -> Array:
    """Ridge regression, by a direct solve."""
    gram = a.T @ a + (1.001 if v == "jitter added" else 1) * jnp.eye(a.shape[1])
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), a.T @ b)


def _lineax_tridiagonal(diagonal: Array, lower: Array, upper: Array, b: Array) -> Array:
    operator = lineax.TridiagonalLinearOperator(diagonal, lower, upper)
    return lineax.linear_solve(operator, b, lineax.Tridiagonal()).value


def lineax_tridiagonal(diagonal: Array, lower: Array, upper: Array, b: Array, v: str = "") -> Array:
    """The Thomas algorithm."""

    def eliminate(previous: Any, row: Any) -> Any:
        (ratio, value), (middle, left, right, target) = previous, row
        pivot = middle - left * ratio
        reduced = right / pivot, (target - left * value) / pivot
        return reduced, reduced

    left = jnp.pad(lower, (0, 1) if v == "padded at the wrong end" else (1, 0))
    _, rows = lax.scan(eliminate, (0.0, 0.0), (diagonal, left, jnp.pad(upper, (0, 1)), b))
    return lax.scan(lambda x, row: (row[1] - row[0] * x,) * 2, 0.0, rows, reverse=True)[1]


def _optimistix_newton(w: Array, y: Array) -> Array:
    residual = lambda z, _: z - y - 0.25 * jnp.tanh(z @ w)
    return optimistix.root_find(residual, optimistix.Newton(rtol=1e-5, atol=1e-5), y).value


def optimistix_newton(w: Array, y: Array, v: str = "") -> Array:
    """One backward Euler step."""
    residual = lambda z: z - y - 0.25 * jnp.tanh(z @ w)

    def step(state: Any) -> Any:
        z = state[0] - jnp.linalg.solve(jax.jacfwd(residual)(state[0]), residual(state[0]))
        return z, jnp.abs(z - state[0]).max()

    unsettled = lambda state: state[1] > (1 if v == "stops after one step" else 1e-5)
    return lax.while_loop(unsettled, step, (y, jnp.inf))[0]


def _optimistix_fit(t: Array, y: Array) -> Array:
    residual = lambda p, _: p[0] * jnp.exp(-p[1] * t) - y
    solver = optimistix.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
    return optimistix.least_squares(residual, solver, jnp.ones(2)).value


def optimistix_fit(t: Array, y: Array, v: str = "") -> Array:
    """A decaying exponential, fitted by Gauss and Newton's method."""

    def step(_: Array, p: Array) -> Array:
        decay = jnp.exp(-p[1] * t)
        jacobian = jnp.stack([decay, -p[0] * decay * (t * t if v == "wrong derivative" else t)], 1)
        return p - jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ (p[0] * decay - y))

    return lax.fori_loop(0, 12, step, jnp.ones(2))


def _system(rng: Random) -> tuple[np.ndarray, np.ndarray]:
    return weights(rng, 6, 6), rng.normal(size=6)


def _decay(rng: Random) -> tuple[np.ndarray, np.ndarray]:
    t = np.linspace(0, 2, 16)
    return t, 1.3 * np.exp(-0.8 * t) + rng.normal(0, 0.01, 16)


_TIMES = "diffrax keeps time in float32, and the state is promoted to it"
_LAPACK = "LAPACK has no bfloat16"

PAIRS = [
    Pair(lambda w, y: _integrate(diffrax.Heun(), w, y), diffrax_heun, _system, "stale time", _TIMES),
    Pair(
        lambda w, y: _integrate(diffrax.Bosh3(), w, y),
        diffrax_bosh3,
        _system,
        "k1 for k2",
        _TIMES,
        library_is_candidate=True,
    ),
    Pair(_diffrax_gradient, diffrax_gradient, _system, "times include the end", _TIMES),
    Pair(
        _lineax_cg,
        lineax_cg,
        lambda rng: (weights(rng, 16, 8), rng.normal(size=16)),
        "jitter added",
        "bfloat16 cannot reach the solver's tolerance",
    ),
    Pair(
        _lineax_tridiagonal,
        lineax_tridiagonal,
        lambda rng: (rng.uniform(2, 3, 12), *rng.uniform(-0.6, -0.5, (2, 11)), rng.normal(size=12)),
        "padded at the wrong end",
        _LAPACK,
    ),
    Pair(_optimistix_newton, optimistix_newton, _system, "stops after one step", _LAPACK),
    Pair(_optimistix_fit, optimistix_fit, _decay, "wrong derivative", _LAPACK),
]
