"""`any_dtype=True` compares numbers of different dtypes, and lists of numbers with arrays."""

import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import has_finding, raises_finding

WIDE = np.random.default_rng(0).normal(size=(2, 3))
NARROW = jnp.asarray(WIDE, "float32")
ADVICE = Kind.ANY_DTYPE_WOULD_COMPARE
FORMS = {
    "float64": lambda x: x,
    "lists": lambda x: x.tolist(),
    "tuples of scalars": lambda x: tuple(map(tuple, x)),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("form", FORMS)
def test_it_passes_by_the_coarser_tolerance_and_the_failure_without_it_names_it(form, order):
    sides = lambda factor: ({"x": NARROW, "n": 1}, {"x": FORMS[form](WIDE * factor), "n": 1})[::order]
    assert parity.assert_close(*sides(1 + 5e-5), any_dtype=True).kinds == set()
    assert Kind.VALUES_DIFFER in parity.compare(*sides(1.001), any_dtype=True).kinds
    assert parity.compare(*sides(1.001), any_dtype=True, rtol=0.01).ok
    with raises_finding(ADVICE, option="any_dtype=True"):
        parity.assert_close(*sides(1))


@pytest.mark.parametrize("size", [4, 5000])
def test_the_default_atol_still_follows_the_leaf(size):
    small = np.full(size, 1e-7)
    assert parity.compare(small.astype("float32"), small, any_dtype=True).ok
    assert not parity.compare(small.astype("float32"), small * 1.1, any_dtype=True).ok


@pytest.mark.parametrize("expected", [np.ones(3), [1.0, 1.0, 1.0], [[1.0]], 1.0, []])
def test_shapes_never_broadcast(expected):
    assert Kind.SHAPE in parity.compare(jnp.ones((2, 3)), expected, any_dtype=True).kinds


def test_integers_stay_exact_and_may_meet_floats():
    assert parity.compare(jnp.arange(3), [0, 1, 2], any_dtype=True).ok
    assert parity.compare(jnp.arange(3.0), [0, 1, 2], any_dtype=True).ok
    assert parity.compare(jnp.int32(2), 2.0, any_dtype=True).ok
    assert not parity.compare(jnp.array([10**8]), [10**8 + 1], any_dtype=True, rtol=0.1).ok


def test_a_mask_serves_a_list():
    assert parity.compare(jnp.ones(2), [1.0, 9.0], where=np.array([True, False]), any_dtype=True).ok


@pytest.mark.parametrize("other", [[[1.0], [1.0, 1.0]], ["1", "1"], [1.0, None], np.array(["1", "1"])])
def test_what_is_no_array_of_numbers_fails_and_gets_no_advice(other):
    assert parity.compare(jnp.ones(2), other, any_dtype=True).kinds & {Kind.CONTAINER, Kind.DTYPE}
    assert not has_finding(parity.compare(jnp.ones(2), other), ADVICE)


@pytest.mark.parametrize("options", [{}, {"rtol": 0.1}])
def test_a_check_between_functions_does_not_name_an_option_that_it_lacks(options):
    with raises_finding(Kind.DTYPE) as caught:
        parity.assert_parity(lambda x: x.astype("float16"), lambda x: x, NARROW, **options)
    assert not has_finding(caught.value.report, ADVICE)
