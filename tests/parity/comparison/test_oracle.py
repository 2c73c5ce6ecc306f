"""The comparison against a naive rule, one element at a time, in exact arithmetic."""

import cmath
from fractions import Fraction

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from param_decomp import parity
from param_decomp.parity.comparison.tolerances import tolerance_for
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import findings_of

NARROW = [n for n in dir(ml_dtypes) if n.startswith(("float", "bfloat", "int", "uint")) and hasattr(jnp, n)]
DTYPES = [np.dtype(getattr(ml_dtypes, name)) for name in NARROW] + [
    np.dtype(code) for code in "?bBhHiIqQefdFD"
]


def agrees(a, e, rtol, atol, allow_nan):
    if isinstance(e, int):
        return a == e
    if cmath.isnan(a) or cmath.isnan(e):
        return allow_nan and cmath.isnan(a) and cmath.isnan(e)
    if cmath.isinf(a) or cmath.isinf(e):
        return a == e
    if a.imag or e.imag:
        a, e = a / 4, e / 4  # So that no modulus overflows.
        return abs(a - e) <= atol / 4 + rtol * abs(e)
    return abs(Fraction(a.real) - Fraction(e.real)) <= Fraction(atol) + Fraction(rtol) * abs(Fraction(e.real))


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(DTYPES))
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    count = draw(st.integers(1, 4))
    if inexact:
        info = jnp.finfo(dtype)
        specials = [0.0, -0.0, np.inf, -np.inf, np.nan, float(info.max), -float(info.max), float(info.tiny)]
        values = st.sampled_from(specials) | st.floats(-1e3, 1e3)
        values = st.builds(complex, values, values) if dtype.kind == "c" else values
        steps = st.sampled_from([0.0, 0.0, 1e-10, 1e-7, 0.99e-4, 1.01e-4, 1e-2, -2.0])
    else:
        low, high = (0, 1) if dtype.kind == "b" else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))
        values, steps = st.sampled_from([low, high, high - 1]) | st.integers(low, high), st.just(0)
    expected = draw(st.lists(values, min_size=count, max_size=count))
    actual = [draw(st.just(e * (1 + step) if (step := draw(steps)) else e) | values) for e in expected]
    # Repeats reach the paths for small leaves, for one block and for several.
    repeats = draw(st.sampled_from([1, 3000, 40_000]))
    with np.errstate(all="ignore"):
        return *(np.array(x, None if inexact else dtype).astype(dtype) for x in (actual, expected)), repeats


@pytest.mark.filterwarnings("ignore:.*wholly under atol")
@settings(max_examples=400)
@given(arrays(), st.sampled_from([None, 0.0, 1e-4, 0.3]), st.sampled_from([None, 0.0, 1e-6]), st.booleans())
def test_the_comparison_counts_the_same_bad_elements_as_the_oracle(drawn, rtol, atol, allow_nan):
    actual, expected, repeats = drawn
    scalar = complex if jnp.issubdtype(expected.dtype, jnp.inexact) else int
    limits = tolerance_for(expected.dtype, rtol, atol)
    # The default atol lies between nothing and the table's. test_scales.py holds it to its value.
    least, most = (
        sum(
            not agrees(scalar(a), scalar(e), limits.rtol, bound, allow_nan)
            for a, e in zip(actual, expected, strict=True)
        )
        for bound in (limits.atol, 0.0 if atol is None else limits.atol)
    )
    sides = (np.tile(side, repeats) for side in (actual, expected))
    report = parity.compare(*sides, rtol=rtol, atol=atol, allow_nan=allow_nan)
    bad = sum(finding.details["count"] for finding in findings_of(report, Kind.VALUES_DIFFER))
    assert report.ok == (bad == 0) == (report.used <= 1)
    assert bad in range(least * repeats, most * repeats + 1, repeats)
