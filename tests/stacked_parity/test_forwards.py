"""Both implementations against the pins of the stacked one, under measured tolerances."""

import jax
import pytest

from fixtures import forwards

CONVERT = {"stacked": None, "unstacked": forwards.unstacking}

pytestmark = pytest.mark.parametrize("layout", CONVERT)
both_dtypes = pytest.mark.parametrize("dtype", forwards.DTYPES)
# In bfloat16 `make test` takes only the routed forward, which runs frozen, live and routed sites.
slow_in_bfloat16 = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)]
)


@jax.jit
def masked_output(model, tokens, masks):
    return model.masked_output(tokens, masks)


@slow_in_bfloat16
def test_clean_output_matches(layout, dtype):
    candidate = jax.jit(lambda model, tokens: model.clean_output(tokens))
    forwards.clean_output.check(candidate, convert=CONVERT[layout], dtype=dtype)


@slow_in_bfloat16
def test_site_inputs_and_weight_deltas_match(layout, dtype):
    candidate = jax.jit(forwards.inputs_and_deltas)
    forwards.site_inputs_and_weight_deltas.check(candidate, convert=CONVERT[layout], dtype=dtype)


@slow_in_bfloat16
def test_masked_output_matches_with_all_sites_live(layout, dtype):
    forwards.masked_all_live.check(masked_output, convert=CONVERT[layout], dtype=dtype)


@both_dtypes
def test_masked_output_matches_with_a_routed_subset(layout, dtype):
    forwards.masked_routed_subset.check(masked_output, convert=CONVERT[layout], dtype=dtype)


@pytest.mark.slow
@both_dtypes
def test_gradients_match(layout, dtype):
    forwards.gradients.check(masked_output, convert=CONVERT[layout], dtype=dtype)
