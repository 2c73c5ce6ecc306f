import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

pytestmark = pytest.mark.usefixtures("without_diagnosis")

X = jnp.asarray(np.random.default_rng(0).standard_normal(8), jnp.float32)


def cases(table):
    return [pytest.param(x, marks=pytest.mark.sweep) if i > 1 else x for i, x in enumerate(table)]


# The candidate, the reference, and the last entry of the counterexample.
SETTLED = {
    "a half": (
        lambda x: jnp.floor(4 * x + 0.5),
        lambda x: jnp.round(4 * x),
        0.125,
    ),
    "a missing value": (
        lambda x: jnp.nansum(x) / len(x),
        lambda x: jnp.nanmean(x),
        np.nan,
    ),
    "a threshold": (
        lambda x: x > 0.3,
        lambda x: x >= 0.3,
        0.3,
    ),
    "the sign of zero": (
        lambda x: jnp.copysign(1.0, x),
        lambda x: jnp.sign(x),
        0.0,
    ),
    "an infinity": (
        lambda x: jnp.where(jnp.isnan(x), 0, x),
        lambda x: jnp.where(jnp.isfinite(x), x, 0),
        -np.inf,
    ),
}


@pytest.mark.parametrize("name", cases(SETTLED))
def test_a_difference_at_an_exact_value_is_found(name):
    candidate, reference, last = SETTLED[name]
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_equivalent(candidate, reference, X)
    np.testing.assert_array_equal(caught.value.report.counterexample[0], X.at[-1].set(last))


OPEN = {
    "a derivative at a kink": (
        lambda x: (x >= 0) * 1.0,
        jax.grad(lambda x: jnp.where(x > 0, x, 0).sum()),
    ),
    "an edge that rounding moves": (
        lambda x: x >= np.nextafter(np.float32(0.3), np.float32(1)),
        lambda x: x >= 0.3,
    ),
    "a guard against the reference's own NaN": (
        lambda x: x * 1,
        lambda x: jnp.nan_to_num(jnp.where(x > 0, x, x * 1)),
    ),
}


@pytest.mark.parametrize("name", cases(OPEN))
def test_an_edge_that_the_reference_has_not_settled_proves_nothing(name):
    assert parity.assert_equivalent(*OPEN[name], X).ok
