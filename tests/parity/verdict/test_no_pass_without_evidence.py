"""Wrong programs that rounding could be made to excuse, and the option that accepts only lost precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Finding, Kind
from param_decomp.parity.reports.report import LeafReport, Report
from param_decomp.parity.verdict.decide import require_resolution

from ..checks.test_without_a_trace import BF16, draw, in_one_pass, report_of

pytestmark = pytest.mark.usefixtures("without_diagnosis")


def test_a_small_variance_is_not_judged_by_a_large_one():
    x = draw(2, 128) * jnp.array([[500], [0.01]]) + jnp.array([[0], [50]])
    assert Kind.LOST_ELEMENT in report_of(in_one_pass, lambda x: x.var(-1), x).kinds


def test_a_network_that_half_precision_scrambles_is_inconclusive_even_against_itself():
    def chaotic(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

    x, weights = draw(4, 48, dtype=BF16), draw(12, 48, 48, dtype=BF16)
    assert Kind.SWAMPED in report_of(chaotic, chaotic, x, weights).kinds
    assert report_of(chaotic, chaotic, x, weights / 8).ok


def test_constants_that_are_fitted_to_one_number_prove_nothing():
    total = lambda approximate: lambda x: jax.nn.gelu(x, approximate).sum()
    assert not report_of(total(False), total(True), draw(256, dtype=BF16)).ok


def test_a_tie_does_not_excuse_another_rule():
    x = jnp.arange(40.0)
    assert report_of(lambda x: jnp.round(x * 0.1), lambda x: jnp.round(x / 10), x).ok
    assert report_of(lambda x: jnp.floor(x / 10 + 0.5), lambda x: jnp.round(x / 10), x).verdict == "fail"


def test_a_sigmoid_that_gates_another_value_keeps_its_small_results():
    def normalised(epsilon):
        return lambda x, mask: (weights := jax.nn.sigmoid(x) * mask) / (weights.sum() + epsilon)

    assert report_of(normalised(1e-7), normalised(0), draw(8, mean=-16), jnp.ones(8)).verdict == "fail"


def test_a_leaf_of_which_noise_swamps_a_part_is_inconclusive():
    orbit = lambda steps: lambda x: jax.lax.scan(lambda x, _: (3.9 * x * (1 - x),) * 2, x, length=steps)[1]
    verdicts = [report_of(orbit(n), orbit(n), jnp.array([0.2, 0.45])).verdict for n in (10, 36)]
    assert verdicts == ["pass", "inconclusive"]


def test_unless_that_part_is_zero_in_exact_arithmetic():
    def signs(x):
        total = jnp.concatenate([x.sum(1), (x - x.mean(1, keepdims=True))[:4].sum(1)])
        return total / (jnp.abs(total) + 1e-8)

    report = report_of(signs, signs, draw(12, 16))
    assert report.ok and Kind.UNCHECKED_ELEMENTS in report.kinds


def test_a_constants_rounding_is_not_excused_where_it_is_magnified():
    rounded = lambda x: (1 - jnp.asarray(0.998, x.dtype)) * x
    assert report_of(rounded, lambda x: (1 - 0.998) * x, draw(64, dtype=BF16)).verdict == "fail"


@pytest.mark.parametrize("smallest, verdict", [(0.25, "pass"), (0.26, "inconclusive")])
def test_a_resolution_can_be_too_coarse(smallest, verdict):
    caveat = Finding(Kind.HALF_PRECISION_ONLY, names=["output"], smallest=smallest)
    report = Report((LeafReport(("output",), "output", "pass", 0.1, size=1),), (caveat,))
    assert require_resolution(report).verdict == verdict


def cheap(approximate=True):
    return lambda x: jax.nn.gelu(x.astype(BF16).astype(x.dtype), approximate)


@pytest.mark.parametrize("allowed, verdict", [(False, "fail"), (10, "fail"), (1e6, "pass"), (True, "pass")])
def test_lost_precision_is_accepted_up_to_a_factor(allowed, verdict):
    assert report_of(cheap(), jax.nn.gelu, draw(64), allow_less_precise=allowed).verdict == verdict


@pytest.mark.parametrize("reference", [jax.nn.gelu, lambda x: np.asarray(jax.nn.gelu(np.asarray(x)))])
def test_but_another_formula_is_not(reference):
    report = report_of(cheap(approximate=False), reference, draw(64), allow_less_precise=True)
    assert report.verdict == "fail" and not report.kinds & {Kind.LESS_PRECISE, Kind.LOST_ELEMENT}


def test_nor_is_an_overflow():
    naive = lambda x: jnp.log1p(jnp.exp(x))
    assert Kind.OVERFLOWS in report_of(naive, jax.nn.softplus, draw(8) * 200, allow_less_precise=True).kinds


@pytest.mark.parametrize("allowed", [0.5, -1, float("nan"), "yes"])
def test_a_factor_must_be_a_number_of_at_least_one(allowed):
    with pytest.raises((TypeError, ValueError), match="allow_less_precise"):
        parity.assert_parity(jnp.sin, jnp.sin, draw(4), allow_less_precise=allowed)
