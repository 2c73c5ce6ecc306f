"""Each rule against the error that its operation really makes, which a float64 run tells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from param_decomp import parity

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 48, 48))
SEGMENTS = RNG.integers(0, 4, 48)


def positive_definite(a):
    return a @ a.T / 48 + jnp.eye(48, dtype=a.dtype)


def newton_root(a):
    return lax.fori_loop(0, 3, lambda _, x: (x + (1 + a * a) / x) / 2, jnp.ones_like(a))


ANY_DTYPE = {
    "arithmetic": lambda a, b: (a + b) * a / (2 + b * b),
    "functions": lambda a, b: jnp.exp(a) * jnp.tanh(b) * lax.rsqrt(1 + a**4),
    "matmul": lambda a, b: a @ b,
    "convolution": lambda a, b: lax.conv(
        a.reshape(1, 4, 24, 24), b[:3, :36].reshape(3, 4, 3, 3), (1, 1), "SAME"
    ),
    "sum": lambda a, b: (a * b).sum(0),
    "product": lambda a, b: (1 + a / 8).prod(0),
    "window": lambda a, b: lax.reduce_window(a, np.zeros((), a.dtype), lax.add, (4, 4), (2, 2), "VALID"),
    "cumsum": lambda a, b: jnp.cumsum(a, 1),
    "cumprod": lambda a, b: jnp.cumprod(1 + a / 8, 1),
    "scatter-add": lambda a, b: jax.ops.segment_sum(a, SEGMENTS, 4),
    "scan": lambda a, b: lax.scan(lambda h, x: (jnp.tanh(h / 2 + x),) * 2, b[0], a)[1],
    "loop": lambda a, b: newton_root(a),
    "while": lambda a, b: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * b + a), (0, a))[1],
    "cond": lambda a, b: lax.cond(a[0, 0] > 9, jnp.sin, jax.checkpoint(jax.nn.softplus), b),
}
FULL_PRECISION = {
    "fft": lambda a, b: jnp.fft.ifft(jnp.fft.fft(a + 1j * b) * b),
    "complex": lambda a, b: jnp.abs(jnp.exp(a + 1j * b) @ (b - 1j * a)),
    "cholesky": lambda a, b: jnp.linalg.cholesky(positive_definite(a)),
    "solve": lambda a, b: jnp.linalg.solve(positive_definite(a), b),
    "qr": lambda a, b: jnp.linalg.qr(a)[1],
    "eigh": lambda a, b: jnp.linalg.eigvalsh(a + a.T),
    "svd": lambda a, b: jnp.linalg.svd(a, full_matrices=False)[1],
    "cumlogsumexp": lambda a, b: lax.cumlogsumexp(a, 1),
    "special": lambda a, b: lax.lgamma(3 + a * a) + lax.erfc(b),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bug"),
    [("float32", 1e-3), ("bfloat16", 0.4), ("float16", 0.05)],
)
def test_the_true_result_passes_and_a_scaled_one_fails_for_every_operation(dtype, bug):
    programs = ANY_DTYPE | (FULL_PRECISION if dtype == "float32" else {})
    everything = jax.jit(lambda a, b: {name: fn(a, b) for name, fn in programs.items()})
    args = [x.astype(jnp.dtype(dtype)) for x in (A, B)]
    baseline = parity.measure(everything, *args)
    with jax.enable_x64(True):
        exact = jax.device_get(everything(*(x.astype(float) for x in args)))
    dtypes = {path[1]: leaf.value.dtype for path, leaf in baseline.expected.items()}

    report = baseline.compare({name: x.astype(dtypes[name]) for name, x in exact.items()})
    assert report.ok and report.used < 0.7, report
    assert "no noise rule" not in str(report)
    wrong = baseline.compare({name: (x * (1 + bug)).astype(dtypes[name]) for name, x in exact.items()})
    assert [leaf.name for leaf in wrong.leaves if leaf.verdict != "fail"] == []


def test_float64_is_judged_at_its_own_precision():
    with jax.enable_x64(True):
        baseline = parity.measure(lambda a, b: jnp.tanh(a @ b / 7), jnp.array(A), jnp.array(B))
    assert baseline.compare(np.tanh(A[:, ::-1] @ B[::-1] / 7)).ok
    assert baseline.compare(np.tanh(A @ B / 7) * (1 + 1e-13)).verdict == "fail"


@pytest.mark.parametrize(("name", "arity", "draw"), [("gammainc", 1, "gamma"), ("betainc", 2, "beta")])
def test_incomplete_functions_pass_against_scipy_at_small_and_large_shapes(name, arity, draw):
    rng = np.random.default_rng(0)
    shapes = np.geomspace(0.2, 3000, 512) * rng.uniform(0.7, 1.3, (arity, 512))
    args = np.float32([*shapes, getattr(rng, draw)(*shapes)])
    baseline = parity.measure(getattr(jax.scipy.special, name), *args)
    exact = getattr(scipy.special, name)(*args.astype(float)).astype(np.float32)
    assert baseline.compare(exact).ok
    assert baseline.compare(exact * np.float32(1.0001)).verdict == "fail"


def test_a_random_draw_is_the_same_draw_in_every_noisy_run():
    draw = lambda key: (jax.random.normal(key, (512,)), jax.random.bernoulli(key, 0.5, (512,)))
    baseline = parity.measure(draw, jax.random.key(0))
    normal, coins = draw(jax.random.key(0))
    assert baseline.compare((normal * (1 + 2e-7), coins)).ok
    assert baseline.compare((normal * (1 + 1e-4), coins)).verdict == "fail"
    assert baseline.compare((normal, coins.at[0].set(~coins[0]))).verdict == "fail"


def test_singular_and_eigen_vectors_keep_their_signs_under_noise():
    fn = jax.jit(lambda a: (jnp.linalg.eigh(a + a.T)[1], *jnp.linalg.svd(a)))
    a = A[:6, :6].astype(np.float32)
    report = parity.measure(fn, a).compare([x * (1 + 1e-2) for x in fn(a)])
    assert [leaf.verdict for leaf in report.leaves] == ["fail"] * 4


def test_an_operation_without_a_rule_is_named_and_still_checked():
    def fn(x):
        doubled = jax.pure_callback(lambda y: np.asarray(y) * np.float32(2.1), x, x)
        return lax.reduce(doubled, np.float32(0), lambda a, b: a + b + 0, (0,))

    x = A.astype(np.float32)
    baseline = parity.measure(fn, x)
    report = baseline.compare((x * np.float32(2.1)).sum(0))
    assert report.ok
    assert "cautious default: pure_callback at test_rules.py" in str(report)
    assert "the program inside it was not followed: reduce at" in str(report)
    assert baseline.compare((x * np.float32(2.101)).sum(0)).verdict == "fail"
