"""Dense linear algebra, and sparse sums over a graph."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

from ..family import FULL, HALF, Array, Family, Random, narrowed, weights


def gaussian_process(x: Array, y: Array, v: str = "") -> Array:
    """The negative log marginal likelihood."""
    if v == "points reversed":
        x, y = x[::-1], y[::-1]
    noise = 0.1001 if v == "jitter added" else 0.1
    distances = jnp.square(x[:, None] - x).sum(-1)
    kernel = jnp.exp(-distances / (1 if v == "no half in the exponent" else 2))
    kernel = (narrowed(kernel) if v == "bfloat16 kernel" else kernel) + noise * jnp.eye(len(x), dtype=x.dtype)
    if v == "LU":
        return (y @ jnp.linalg.solve(kernel, y) + jnp.linalg.slogdet(kernel)[1]) / 2
    factor = jnp.linalg.cholesky(kernel)
    if v == "one triangular solve":
        fit = jnp.square(linalg.solve_triangular(factor, y, lower=True)).sum()
    else:
        fit = y @ linalg.cho_solve((factor, True), y)
    return fit / 2 + jnp.log(jnp.diag(factor)).sum() * (0.5 if v == "determinant of the factor" else 1)


def _gaussian_process_port(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    kernel = np.exp(-np.square(x[:, None] - x).sum(-1) / 2) + 0.1 * np.eye(len(x), dtype=x.dtype)
    return (y @ np.linalg.solve(kernel, y) + np.linalg.slogdet(kernel)[1]) / 2


def least_squares(a: Array, b: Array, v: str = "") -> Array:
    if v == "rows reversed":
        a, b = a[::-1], b[::-1]
    if v == "last row dropped":
        a, b = a[:-1], b[:-1]
    if v == "columns reversed":
        return least_squares(a[:, ::-1], b)[::-1]
    if v == "SVD":
        return jnp.linalg.lstsq(a, b)[0]
    if v == "hidden ridge":
        gram = a.conj().T @ a
        return jnp.linalg.solve(gram + 1e-4 * jnp.diag(jnp.diag(gram)), a.conj().T @ b)
    q, r = jnp.linalg.qr(a)
    if v == "diagonal of R":
        r = jnp.diag(jnp.diag(r))
    return linalg.solve_triangular(r, q.conj().T @ b)


def complex_least_squares(a: Array, b: Array, v: str = "") -> Array:
    if v == "no conjugate":
        q, r = jnp.linalg.qr(a)
        return linalg.solve_triangular(r, q.T @ b)
    return least_squares(a, b, v)


def spectra(x: Array, v: str = "") -> dict[str, Array]:
    """The variances along the principal axes of some data, and its singular values."""
    if v == "features reversed":
        x = x[:, ::-1]
    centred = x if v == "not centred" else x - x.mean(0)
    if v == "bfloat16 data":
        centred = narrowed(centred)
    count = len(x) if v == "biased" else len(x) - 1
    covariance = jnp.cov(x.T) if v == "cov" else centred.T @ centred / count
    if v == "shrinkage":
        covariance = 0.999 * covariance + 0.001 * jnp.diag(jnp.diag(covariance))
    source = jnp.linalg.qr(centred, mode="r") if v == "QR first" else centred
    return {
        "variances": jnp.linalg.eigvalsh(covariance),
        "singular": jnp.linalg.svd(source, compute_uv=False),
    }


def message_passing(nodes: Array, w: Array, senders: Array, receivers: Array, v: str = "") -> Array:
    """A graph convolution with symmetric normalisation."""
    if v == "edges reordered":
        senders, receivers = senders[::-1], receivers[::-1]
    if v == "last edge dropped":
        senders, receivers = senders[:-1], receivers[:-1]
    degree = jnp.ones_like(nodes[:, 0]).at[receivers].add(1)
    scale = jax.lax.rsqrt(degree + 1e-3 if v == "guarded degree" else degree)
    features = nodes if v == "project last" else nodes @ w
    messages = features[senders] * (scale[receivers if v == "row normalisation" else senders])[:, None]
    if v == "one-hot matmul":
        total = jax.nn.one_hot(receivers, len(nodes), dtype=nodes.dtype).T @ messages
    elif v == "set for add":
        total = jnp.zeros_like(features).at[receivers].set(messages)
    else:
        total = jax.ops.segment_sum(messages, receivers, len(nodes))
    total = total * scale[:, None]
    return total @ w if v == "project last" else total


def _system(rng: Random, scale: float) -> tuple[np.ndarray, np.ndarray]:
    return rng.normal(size=(24, 6)), scale * rng.normal(size=(24, 2))


def _complex_system(rng: Random, scale: float) -> tuple[np.ndarray, ...]:
    return tuple(re + 1j * im for re, im in zip(_system(rng, scale), _system(rng, scale), strict=True))


FAMILIES = [
    Family(
        gaussian_process,
        lambda rng, s: (rng.normal(size=(16, 2)), s * rng.normal(size=16)),
        rewrites=("points reversed", "LU", "one triangular solve"),
        bugs=("jitter added", "determinant of the factor", "no half in the exponent"),
        precision_bugs=("bfloat16 kernel",),
        dtypes=FULL,
        scales=(0.1, 1, 10),
        port=_gaussian_process_port,
    ),
    Family(
        least_squares,
        _system,
        rewrites=("rows reversed", "columns reversed", "SVD"),
        bugs=("hidden ridge", "last row dropped", "diagonal of R"),
        dtypes=("float32",),
        scales=(1e-6, 1, 1e6),
        port=lambda a, b: np.linalg.lstsq(a, b)[0],
    ),
    Family(
        complex_least_squares,
        _complex_system,
        rewrites=("rows reversed", "columns reversed", "SVD"),
        bugs=("hidden ridge", "last row dropped", "no conjugate"),
        dtypes=("complex64",),
        scales=(1e-6, 1, 1e6),
    ),
    Family(
        spectra,
        lambda rng, s: (s * rng.normal(size=(40, 8)) * np.geomspace(0.3, 3, 8),),
        rewrites=("features reversed", "cov", "QR first"),
        bugs=("shrinkage", "biased", "not centred"),
        precision_bugs=("bfloat16 data",),
        dtypes=FULL,
        scales=(1e-4, 1, 1e4),
    ),
    Family(
        message_passing,
        lambda rng, s: (s * rng.normal(size=(20, 12)), weights(rng, 12, 8), *rng.integers(20, size=(2, 120))),
        rewrites=("edges reordered", "project last", "one-hot matmul"),
        bugs=("guarded degree", "last edge dropped", "row normalisation", "set for add"),
        dtypes=(*HALF, "float32"),
        scales=(1e-2, 1, 100),
    ),
]
