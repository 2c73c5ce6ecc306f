"""The default atol follows the expected leaf, alike for small leaves and for those that are sampled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

each_size = pytest.mark.parametrize("size", [100, 3000, 200_000])


def signs(size, scale, dtype="float32"):
    return (np.random.default_rng(0).choice([-1, 1], size) * scale).astype(dtype)


def atol_of(expected, **options):
    """Read the limit off the share that an error in a zero uses."""
    expected = expected.copy()
    expected[0] = 0
    actual = expected.copy()
    actual[0] = 1
    return 1 / parity.compare(actual, expected, **options).used


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-6}])
def test_ten_percent_in_small_probabilities_fails(options):
    p = jax.nn.softmax(np.random.default_rng(0).normal(size=(4, 50_000)).astype("float32") * 0.3)
    assert Kind.VALUES_DIFFER in parity.compare(p * 1.1, p, **options).kinds
    assert parity.compare(p * (1 + 2e-7), p, **options).ok


@each_size
@pytest.mark.parametrize(
    "dtype, atol",
    [("float16", 4e-4), (jnp.bfloat16, 3e-3), ("float32", 1e-5), ("complex64", 1e-5), ("float64", 1e-10)],
)
def test_it_is_the_tables_down_to_a_quarter_and_then_shrinks_with_the_leaf(size, dtype, atol):
    for scale, factor in (1e4, 1), (1, 1), (1 / 4, 1), (1 / 64, 1 / 16):
        assert atol_of(signs(size, scale, dtype)) == pytest.approx(atol * factor, rel=1e-5, abs=0)


@each_size
def test_an_explicit_atol_and_a_leaf_of_zeros_are_not_scaled(size):
    assert atol_of(signs(size, 1e-6), atol=1e-5) == pytest.approx(1e-5)
    assert atol_of(signs(size, 0)) == pytest.approx(1e-5)


@each_size
@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf, np.nan, 0])
def test_fills_and_zeros_do_not_move_it(size, fill):
    for step in 2, size // 4:
        expected = np.where(np.arange(size) % step == 1, signs(size, 1e-3), np.float32(fill))
        assert atol_of(expected, allow_nan=True) == pytest.approx(4e-8, rel=1e-4)


@each_size
def test_what_a_mask_leaves_out_does_not_move_it(size):
    kept = np.arange(size) < 5
    assert atol_of(np.where(kept, signs(size, 1e-3), 7), where=kept) == pytest.approx(4e-8, rel=1e-4)


@each_size
def test_a_few_outliers_do_not_raise_it(size):
    expected = signs(size, 1e-6)
    expected[[1, 7, 50]] = 1000, 1, 1
    assert atol_of(expected) == pytest.approx(4e-11, rel=0.05)


def test_a_diagonal_sets_the_scale_for_the_rounding_errors_around_it():
    for n in (*range(2, 200), 256, 512):
        one, other = np.eye(n) + np.random.default_rng(0).normal(size=(2, n, n)) * 3e-8
        assert parity.compare(one.astype("float32"), other.astype("float32")).ok


def test_each_leaf_has_its_own_scale_in_any_layout():
    expected = {"large": signs(8, 1), "small": signs(8, 1e-6), "strided": signs((300, 300), 1e-6).T[::2]}
    report = parity.compare(jax.tree.map(lambda x: x + np.float32(1e-7), expected), expected)
    assert {leaf.path for leaf in report.bad_leaves} == {("small",), ("strided",)}


def test_subnormal_numbers_may_differ_by_one_step():
    expected = signs(8, 2e-6, "float16")
    assert parity.compare(np.nextafter(expected, np.float16(1)), expected).ok
    assert not parity.compare(-expected, expected).ok


def test_a_check_between_functions_with_only_rtol_scales_it_too():
    with raises_finding(Kind.VALUES_DIFFER):
        parity.assert_parity(lambda g: 1e-4 * g, lambda g: -1e-4 * g, signs(8, 0.01), rtol=1e-3)
