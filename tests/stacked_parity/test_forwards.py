"""Both implementations against the pins of the stacked one, under measured tolerances."""

import contextlib

import jax
import pytest

from fixtures import forwards
from fixtures.compiling import unoptimized
from param_decomp.decomposition.conversion import to_unstacked

LAYOUTS = {"stacked": lambda model: model, "unstacked": to_unstacked}

pytestmark = [pytest.mark.parametrize("dtype", forwards.DTYPES), pytest.mark.parametrize("layout", LAYOUTS)]


@pytest.fixture(autouse=True)
def _compile_quickly(request, dtype):
    """Every profile runs this suite, some of them emulated, so only two forwards are optimised in full."""
    in_full = (test_clean_output_matches, test_masked_output_matches_with_a_routed_subset)
    with contextlib.nullcontext() if dtype == "float32" and request.function in in_full else unoptimized():
        yield


def masked_output(layout):
    return jax.jit(lambda model, tokens, masks: LAYOUTS[layout](model).masked_output(tokens, masks))


def test_clean_output_matches(layout, dtype):
    candidate = jax.jit(lambda model, tokens: LAYOUTS[layout](model).clean_output(tokens))
    forwards.clean_output.check(candidate, dtype=dtype)


def test_site_inputs_and_weight_deltas_match(layout, dtype):
    candidate = jax.jit(lambda model, tokens: forwards.inputs_and_deltas(LAYOUTS[layout](model), tokens))
    forwards.site_inputs_and_weight_deltas.check(candidate, dtype=dtype)


def test_masked_output_matches_with_all_sites_live(layout, dtype):
    forwards.masked_all_live.check(masked_output(layout), dtype=dtype)


def test_masked_output_matches_with_a_routed_subset(layout, dtype):
    forwards.masked_routed_subset.check(masked_output(layout), dtype=dtype)


def test_gradients_match(layout, dtype):
    forwards.gradients.check(masked_output(layout), dtype=dtype)
