"""Both implementations on other depths, widths, sets of sites and masks than the pinned ones."""

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings

from fixtures import forwards, tiny
from param_decomp import parity
from param_decomp.decomposition.conversion import to_stacked, to_unstacked
from param_decomp.decomposition.sites import Mask

from . import witness
from .strategies import any_sizes, cases, stackable_sizes

pytestmark = pytest.mark.slow


def examples(count):
    # Every example compiles, so shrinking a failure would take minutes.
    return settings(max_examples=count, phases=[Phase.generate])


def few_and_many(few, many):
    return pytest.mark.parametrize("count", [few, pytest.param(many, marks=pytest.mark.sweep)])


four_forwards = jax.jit(forwards.four_forwards)


@few_and_many(6, 12)
@pytest.mark.parametrize(
    "layout, sizes",
    [(jax.jit(to_stacked), stackable_sizes), (lambda model: model, any_sizes)],
    ids=["stacked", "unstacked"],
)
def test_all_four_forwards_match_the_numpy_witness_in_float64(layout, sizes, count):
    @examples(count)
    @given(cases(sizes))
    def holds(case):
        with jax.enable_x64():
            model, tokens, masks = tiny.on_device(case, "float64")
            parity.assert_close(four_forwards(layout(model), tokens, masks), witness.four_forwards(*case))

    holds()


@pytest.mark.sweep
@examples(4)
@given(cases(stackable_sizes))
def test_stacked_and_unstacked_agree_in_float32(case):
    model, *rest = tiny.on_device(case)
    stacked = jax.jit(four_forwards)
    parity.assert_parity(four_forwards, stacked, to_stacked(model), *rest, convert=forwards.unstacking)


@few_and_many(2, 6)
def test_masks_of_ones_give_the_clean_output_whatever_the_routes(count):
    @jax.jit
    def masked(model, tokens, masks):
        return model.masked_output(tokens, masks), to_stacked(model).masked_output(tokens, masks)

    @examples(count)
    @given(cases(stackable_sizes))
    def holds(case):
        model, tokens, masks = case
        ones = {
            site: Mask(np.ones_like(mask.components), np.ones_like(mask.delta), mask.route)
            for site, mask in masks.items()
        }
        clean, _ = witness.forward(model, tokens, {})
        with jax.enable_x64():
            parity.assert_close(masked(*tiny.on_device((model, tokens, ones), "float64")), (clean, clean))

    holds()


@few_and_many(4, 20)
def test_conversion_loses_nothing_either_way(count):
    @jax.jit
    def round_trips(model):
        stacked = to_stacked(model)
        return to_unstacked(stacked), stacked, to_stacked(to_unstacked(stacked))

    @examples(count)
    @given(cases(stackable_sizes))
    def holds(case):
        back, stacked, again = round_trips(case[0])
        parity.assert_close((back, again), (case[0], stacked), rtol=0, atol=0)
        assert jax.tree.structure((back, again)) == jax.tree.structure((case[0], stacked))
        assert list(stacked.sizes.items()) == list(case[0].sizes.items())

    holds()
