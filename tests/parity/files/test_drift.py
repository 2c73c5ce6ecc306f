"""What counts as a difference of rounding between a generator's inputs and the stored ones."""

import ml_dtypes
import numpy as np
import pytest

from param_decomp.parity.files.drift import input_drift
from param_decomp.parity.files.entries import input_entries

X = np.random.default_rng(0).normal(size=5000).astype("float32")
pytestmark = pytest.mark.parametrize("store", [True, False], ids=["stored", "summarised"])


def is_rounding(new, old, store):
    report = input_drift(input_entries((new,)), input_entries((old,), store=store))
    return report is None or report.ok


def with_value(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", ">f4"])
def test_a_few_units_in_the_last_place_are_rounding_and_a_small_rescaling_is_not(store, dtype, scale):
    old = (X * scale).astype(dtype)
    assert is_rounding((old * (1 + 4 * np.finfo(dtype).eps)).astype(dtype), old, store)
    assert not is_rounding((old * 1.0001).astype(dtype), old, store)


def test_float64_near_its_limit_does_not_overflow(store):
    old = X.astype("float64") * 1e300
    assert is_rounding(np.nextafter(old, 0), old, store)
    assert not is_rounding(old * 1.001, old, store)


def test_half_precision_may_flip_its_last_bit(store):
    old, flipped = X.astype(ml_dtypes.bfloat16), (X * 1.0001).astype(ml_dtypes.bfloat16)
    assert (old != flipped).any() and is_rounding(flipped, old, store)
    assert not is_rounding((X * 1.05).astype(ml_dtypes.bfloat16), old, store)


@pytest.mark.parametrize(
    "new",
    [
        X[::-1],
        -X,
        with_value(X, 17, X[17] + 0.01),
        with_value(X, [3, 1027], X[[1027, 3]]),
        with_value(X, 0, np.nan),
    ],
    ids=["reversed", "negated", "one element", "a swap", "a NaN"],
)
def test_changes_that_keep_the_usual_statistics_are_seen(store, new):
    assert not is_rounding(new, X, store)


def test_special_values_must_stay_in_place(store):
    masked = with_value(X, [1, 2], [np.nan, -np.inf])
    assert is_rounding(with_value(masked, 0, np.nextafter(X[0], 9)), masked, store)
    assert not is_rounding(with_value(masked, 2, np.inf), masked, store)


def test_zeros_and_integers_are_exact(store):
    zeros, counts = np.zeros(4, "float32"), np.arange(4) + 2**40
    assert is_rounding(-zeros, zeros, store)
    assert not is_rounding(zeros + 1e-20, zeros, store)
    assert not is_rounding(counts + 1, counts, store)
