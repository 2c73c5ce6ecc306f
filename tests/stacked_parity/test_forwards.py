"""Both implementations against the pins of the stacked one, under measured tolerances."""

import jax
import pytest

from fixtures import forwards
from param_decomp.decomposition.conversion import to_unstacked

LAYOUTS = {"stacked": lambda model: model, "unstacked": to_unstacked}

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)
both_dtypes = pytest.mark.parametrize("dtype", forwards.DTYPES)
# In bfloat16 `make test` takes only the routed forward, which runs frozen, live and routed sites.
slow_in_bfloat16 = pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)]
)


def masked_output(layout):
    return jax.jit(lambda model, tokens, masks: LAYOUTS[layout](model).masked_output(tokens, masks))


@slow_in_bfloat16
def test_clean_output_matches(layout, dtype):
    candidate = jax.jit(lambda model, tokens: LAYOUTS[layout](model).clean_output(tokens))
    forwards.clean_output.check(candidate, dtype=dtype)


@slow_in_bfloat16
def test_site_inputs_and_weight_deltas_match(layout, dtype):
    candidate = jax.jit(lambda model, tokens: forwards.inputs_and_deltas(LAYOUTS[layout](model), tokens))
    forwards.site_inputs_and_weight_deltas.check(candidate, dtype=dtype)


@slow_in_bfloat16
def test_masked_output_matches_with_all_sites_live(layout, dtype):
    forwards.masked_all_live.check(masked_output(layout), dtype=dtype)


@both_dtypes
def test_masked_output_matches_with_a_routed_subset(layout, dtype):
    forwards.masked_routed_subset.check(masked_output(layout), dtype=dtype)


@pytest.mark.slow
@both_dtypes
def test_gradients_match(layout, dtype):
    forwards.gradients.check(masked_output(layout), dtype=dtype)
