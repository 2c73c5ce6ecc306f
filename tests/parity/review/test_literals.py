import numpy as np
import pytest

from param_decomp.parity.review.literals import last_digits


@pytest.mark.parametrize(
    "values, dtype, units",
    [
        ([0.4621, 0.5, 0.0012], "float32", [1e-4, 1e-4, 1e-4]),
        ([123.5, 1.235e-3], "float64", [1e-1, 1e-6]),
        ([1.23456789], "float64", [1e-8]),
        ([2.0, 0.0], "float32", [0.02, 0.02]),
        ([0.0], "float32", [np.inf]),
    ],
)
def test_typed_numbers_have_a_last_digit(values, dtype, units):
    assert last_digits(np.array(values, dtype)).tolist() == pytest.approx(units)


@pytest.mark.parametrize("dtypes", [("float32",), ("float64",), ("float32", "float64")])
def test_computed_numbers_have_none(dtypes):
    assert last_digits(np.tanh(np.arange(1, 5, dtype=dtypes[0])).astype(dtypes[-1])) is None
