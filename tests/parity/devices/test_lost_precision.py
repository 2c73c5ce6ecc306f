"""A `precision=` that only the reference has: a warning on the CPU, and a failure on a device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.checks.check import check
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import assert_warns, details_of

pytestmark = pytest.mark.filterwarnings("error")

X, W, V = (jnp.asarray(x, jnp.float32) / 4 for x in np.random.default_rng(0).normal(size=(3, 16, 16)))
exactly = functools.partial(jnp.matmul, precision="highest")


def careful(x, w, v):
    gates = jnp.tanh(jnp.matmul(x, w, precision="highest"))
    return gates @ v


def careless(x, w, v):
    gates = jnp.tanh(x @ w)
    return gates @ v


def rewritten(x, w, v):
    return (v.T @ jnp.tanh(jnp.einsum("kj,ik->ji", w, x, precision="highest"))).T


def test_the_cpu_warns_with_the_line_and_the_error_on_each_device():
    report = assert_warns(
        Kind.LOWER_PRECISION_REQUESTED, lambda: parity.assert_parity(careless, careful, X, W, V)
    )
    (warning,) = report.warnings
    assert "gates = jnp.tanh(x @ w)" in warning and "gates @ v" not in warning
    assert 'precision="highest", as the reference does at' in warning
    gpus, tpus = warning.splitlines()[-2:]
    assert gpus.startswith("simulated a100, h100: output is off by") and "e-04" in gpus and "TF32" in gpus
    assert tpus.startswith("simulated tpu-v5e, tpu-v5p, tpu-v6e") and "e-03" in tpus


def test_float8_that_now_accumulates_fast_has_lost_precision(simulate):
    a = jnp.asarray(np.random.default_rng(0).uniform(0.5, 2, (2, 1024)), jnp.float8_e4m3fn)
    product = lambda p: lambda a: jnp.dot(a, a.T, precision=p, preferred_element_type=jnp.float32)
    check = lambda: parity.assert_parity(product(None), product("highest"), a)
    effects = details_of(assert_warns(Kind.LOWER_PRECISION_REQUESTED, check), Kind.LOWER_PRECISION_REQUESTED)
    assert [effect[0] for effect in effects["effects"]] == ["h100"]
    simulate("h100")
    with pytest.raises(parity.Mismatch, match="with fast accumulation"):
        check()
    assert parity.assert_parity(product("high"), product("highest"), a).simulated


@pytest.mark.parametrize("precision", ["highest", "default"])
@pytest.mark.parametrize("device", ["h100", pytest.param("tpu-v6e", marks=pytest.mark.sweep)])
def test_a_device_fails_it_at_the_line_and_passes_a_correct_rewrite(simulate, device, precision):
    simulate(device, precision)
    with pytest.raises(parity.Mismatch, match='give this product precision="highest"') as caught:
        parity.assert_parity(careless, careful, X, W, V)
    report = caught.value.report
    assert report.divergence.line == careless.__code__.co_firstlineno + 1 and report.simulated == device
    assert parity.assert_parity(rewritten, careful, X, W, V).simulated == device


def test_a_gpu_only_warns_of_what_a_tpu_alone_would_lose(simulate):
    simulate("h100")
    high = functools.partial(jnp.matmul, precision="high")
    report = assert_warns(
        Kind.LOWER_PRECISION_REQUESTED, lambda: parity.assert_parity(jnp.matmul, high, X, W)
    )
    details = details_of(report, Kind.LOWER_PRECISION_REQUESTED)
    assert 'precision="high"' in details["products"][0][1] and details["effects"][0][0] == "tpu-v5e"


def looped(*products):
    def layers(x, w, v):
        for product, weight in zip(products, jnp.stack([w, v]), strict=True):
            x = jnp.tanh(product(x, weight))
        return x

    return layers


def scanned(product):
    return lambda x, w, v: jax.lax.scan(lambda h, w: (jnp.tanh(product(h, w)), None), x, jnp.stack([w, v]))[0]


def in_blocks(product):
    return lambda x, w, v: jnp.tanh(product(x[:, :8], w[:8]) + product(x[:, 8:], w[8:])) @ v


def by_default_context(x, w, v):
    with jax.default_matmul_precision("float32"):
        return careless(x, w, v)


def one_hot(x, w, v):
    return exactly(jax.nn.one_hot(jnp.arange(16)[::-1], 16), x) @ w


def upcast(product):
    return lambda *xs: product(*(x.astype(jnp.bfloat16).astype(jnp.float32) for x in xs[:2]))


CORRECT = {
    "transposed": (rewritten, careful),
    "in blocks": (in_blocks(exactly), careful),
    "asking for more": (careful, careless),
    "in a context": (by_default_context, careful),
    "by an algorithm": (in_blocks(functools.partial(jnp.matmul, precision="F32_F32_F32")), careful),
    "scanned": (scanned(exactly), looped(exactly, exactly)),
    "a gather for the product": (lambda x, w, v: x[::-1] @ w, one_hot),
    "operands that are exact anyway": (upcast(jnp.matmul), upcast(exactly)),
}
LOST = {
    "in blocks": (in_blocks(jnp.matmul), careful),
    "in a context": (careless, by_default_context),
    "scanned": (scanned(jnp.matmul), looped(exactly, exactly)),
    "in one layer": (looped(exactly, jnp.matmul), scanned(exactly)),
    "moved to another product": (lambda x, w, v: exactly(jnp.tanh(x @ w), v), careful),
    "closed over": (lambda x, w, v: careless(x, W.T.copy().T, V), lambda x, w, v: careful(x, W, V)),
    "in the backward pass": tuple(jax.grad(lambda *xs, f=f: f(*xs).sum(), 1) for f in (careless, careful)),
    "in a convolution": tuple(
        lambda x, w, v, p=p: jax.lax.conv(x[None, None], w[None, None, :3, :3], (1, 1), "SAME", p)
        for p in (None, "highest")
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_draws_no_warning(name):
    assert not parity.assert_parity(*CORRECT[name], X, W, V).warnings


@pytest.mark.slow
@pytest.mark.parametrize("name", LOST)
def test_the_loss_is_found_in_a_rewrite(name):
    assert_warns(Kind.LOWER_PRECISION_REQUESTED, lambda: parity.assert_parity(*LOST[name], X, W, V))


def test_a_project_that_asks_for_the_highest_everywhere_has_lost_nothing():
    with jax.default_matmul_precision("highest"):
        assert not parity.assert_parity(careless, careful, X, W, V).warnings


def test_the_search_costs_one_trace_of_a_reference_with_products_and_none_of_any_other():
    unset = []

    def counted(fn):
        return lambda *xs: (
            unset.append(fn) if jax.config.jax_default_matmul_precision is None else 0,
            fn(*xs),
        )[1]

    parity.assert_parity(counted(jnp.add), counted(jnp.add), X, W)
    assert unset == []
    options, reference = Options(), counted(jnp.matmul)
    pinned = dataclasses.replace(standard_of(Side(reference, (X, W), options)), is_pinned=True)
    for _ in range(2):
        check(Side(counted(jnp.dot), (X, W), options), Side(reference, (X, W), options), pinned)
    assert unset == [jnp.matmul]
