"""Rules in chains, over whole domains, and in the cases that their examples in the table leave out."""

import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import has_finding

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 48, 48))


def newton_root(a):
    return lax.fori_loop(0, 3, lambda _, x: (x + (1 + a * a) / x) / 2, jnp.ones_like(a))


CHAINS = {
    "functions": lambda a, b: jnp.exp(a) * jnp.tanh(b) * lax.rsqrt(1 + a**4),
    "sums": lambda a, b: jnp.cumsum(a @ b, 1) + (a * b).sum(0),
    "scan": lambda a, b: lax.scan(lambda h, x: (jnp.tanh(h / 2 + x),) * 2, b[0], a)[1],
    "loop": lambda a, b: newton_root(a),
    "while": lambda a, b: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * b + a), (0, a))[1],
    "cond": lambda a, b: lax.cond(a[0, 0] > 9, jnp.sin, jax.checkpoint(jax.nn.softplus), b),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "bug"),
    [("float32", 1e-3), ("bfloat16", 0.4), ("float16", 0.05)],
)
def test_the_true_result_passes_and_a_scaled_one_fails_through_chains_of_operations(dtype, bug):
    everything = jax.jit(lambda a, b: {name: fn(a, b) for name, fn in CHAINS.items()})
    args = [x.astype(jnp.dtype(dtype)) for x in (A, B)]
    baseline = parity.measure(everything, *args)
    with jax.enable_x64(True):
        exact = jax.device_get(everything(*(x.astype(float) for x in args)))
    dtypes = {path[1]: leaf.value.dtype for path, leaf in baseline.standard.expected.items()}

    report = baseline.compare({name: x.astype(dtypes[name]) for name, x in exact.items()})
    assert report.ok and report.used < 0.7, report
    assert Kind.UNKNOWN_OPERATION not in report.kinds
    wrong = baseline.compare({name: (x * (1 + bug)).astype(dtypes[name]) for name, x in exact.items()})
    assert [leaf.name for leaf in wrong.leaves if leaf.verdict != "fail"] == []


def test_float64_is_judged_at_its_own_precision():
    with jax.enable_x64(True):
        baseline = parity.measure(lambda a, b: jnp.tanh(a @ b / 7), jnp.array(A), jnp.array(B))
    assert baseline.compare(np.tanh(A[:, ::-1] @ B[::-1] / 7)).ok
    assert baseline.compare(np.tanh(A @ B / 7) * (1 + 1e-13)).verdict == "fail"


EXACTLY = {
    **{
        name: getattr(mpmath, name)
        for name in """exp expm1 log log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
        erf sinpi cospi digamma""".split()
    },
    "exp2": lambda x: 2**x,
    "exp2m1": lambda x: mpmath.powm1(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "log2p1": lambda x: mpmath.log1p(x) / mpmath.ln2,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "logistic": mpmath.sigmoid,
    "tanpi": lambda x: mpmath.sinpi(x) / mpmath.cospi(x),
    **{f"{name}pi": lambda x, f=name: getattr(mpmath, f)(x) / mpmath.pi for name in ("asin", "acos", "atan")},
    "erfc": mpmath.erfc,
    "erf_inv": mpmath.erfinv,
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "bessel_i0e": lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)),
    "bessel_i1e": lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)),
}


def exactly(name, points):
    """A function's values from 100 bits. NaN marks a pole, or a point outside its domain."""

    def one(x):
        try:
            return float(EXACTLY[name](mpmath.mpf(float(x))))
        except (ArithmeticError, TypeError, ValueError):
            return np.nan

    with mpmath.workprec(100), np.errstate(over="ignore"):
        return np.array([one(x) for x in points]).astype(points.dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_passes_against_its_exact_value_over_its_whole_domain(dtype):
    """Each stretch is a leaf of its own, so that a poor one cannot hide among the others."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    top = np.log(info.max)
    edges = [info.tiny, 1e-4, 0.1, 0.35, 0.42, 0.7, 1, 2, 4, 10, 20, 40]
    edges = np.log([*edges, top / 2, top, 1.5 * top, 1e6, info.max])
    stretches = np.exp(rng.uniform(edges[:-1, None], edges[1:, None], (len(edges) - 1, 48)))
    near_one = np.geomspace(info.eps, 0.1, 48)
    stretches = np.vstack([stretches, 1 - near_one, 1 + near_one]).astype(dtype)
    stretches, failed = np.vstack([stretches, -stretches]), []
    for name in (name for name in EXACTLY if hasattr(lax, name)):
        # The series of mpmath's special functions do not end for a huge argument.
        points = stretches.clip(-1e6, 1e6) if name[:3] in ("erf", "bes", "dig", "lga") else stretches
        true = exactly(name, points.ravel()).reshape(points.shape)
        usable = (abs(true) > 4 * info.tiny) & (abs(true) < info.max / 4)
        kept = [
            (np.resize(x[ok], 48), np.resize(y[ok], 48))
            for x, y, ok in zip(points, true, usable, strict=True)
            if ok.any()
        ]
        points, true = map(np.array, zip(*kept, strict=True))
        with jax.enable_x64(dtype is np.float64):
            baseline = parity.measure(lambda x, name=name: list(getattr(lax, name)(x)), jnp.array(points))
        bad = [leaf.path for leaf in baseline.compare(list(true)).leaves if leaf.verdict == "fail"]
        failed += [(name, float(np.median(points[path[-1]]))) for path in bad]
    assert failed == []


@pytest.mark.parametrize(
    ("name", "dtype", "poor", "good"),
    [
        ("log1p", np.float64, (-0.4142, -0.4), (-0.3, 1)),
        ("atanh", np.float64, (0.4, 0.4142), (0.42, 0.9)),
        ("cosh", np.float32, (-80, 80), (-1, 1)),
        ("sinh", np.float32, (-80, 80), (-1, 1)),
    ],
)
def test_a_function_is_given_room_only_where_xla_computes_it_poorly(name, dtype, poor, good):
    def verdict(interval, roundoffs):
        points = np.linspace(*interval, 256, dtype=dtype)
        with jax.enable_x64(dtype is np.float64):
            baseline = parity.measure(getattr(lax, name), jnp.array(points))
        return baseline.compare(exactly(name, points) * (1 + roundoffs * np.finfo(dtype).eps / 2)).verdict

    assert [verdict(poor, 0), verdict(good, 0), verdict(good, 16)] == ["pass", "pass", "fail"]


def test_the_weight_gradient_of_a_ragged_product_has_as_many_terms_as_each_group():
    sizes = jnp.array([4, 508])
    x, cotangent = np.random.default_rng(0).standard_normal((2, 512, 8), np.float32)

    def gradient(x, cotangent):
        return list(jax.vjp(lambda w: lax.ragged_dot(x, w, sizes), jnp.zeros((2, 8, 8)))[1](cotangent)[0])

    def noise(fn):
        return [
            leaf.sigma.flat().mean()
            for leaf in parity.measure(fn, x, cotangent).standard.noise.leaves.values()
        ]

    by_group = noise(lambda x, cotangent: [x[:4].T @ cotangent[:4], x[4:].T @ cotangent[4:]])
    np.testing.assert_allclose(noise(gradient), by_group, rtol=0.3)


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
    assert has_finding(
        report, Kind.UNKNOWN_OPERATION, place=re.compile("^pure_callback at test_rules.py"), has_program=False
    )
    assert has_finding(report, Kind.UNKNOWN_OPERATION, place=re.compile("^reduce at"), has_program=True)
    assert baseline.compare((x * np.float32(2.101)).sum(0)).verdict == "fail"
