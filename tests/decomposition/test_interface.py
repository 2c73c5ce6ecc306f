"""What both implementations promise apart from their numbers. Nearly all of it needs only tracing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixtures import tiny
from param_decomp.decomposition.conversion import to_stacked
from param_decomp.decomposition.sites import Factors, parse_site, random_components
from param_decomp.decomposition.stacked import Stacked, Stacks
from param_decomp.decomposition.unstacked import Unstacked

SITE = "layers.1.mlp.up_proj"
CONFIG = dataclasses.replace(tiny.CONFIG, num_hidden_layers=2)
RNG = np.random.default_rng(0)
MODEL, TOKENS = tiny.draw_model(RNG, CONFIG, {SITE: 3}), tiny.draw_tokens(RNG)
MASK = tiny.draw_masks(RNG, {SITE: 3}, TOKENS.shape, [SITE])[SITE]

both = pytest.mark.parametrize("layout", [to_stacked, lambda model: model], ids=["stacked", "unstacked"])


def traced(layout, masks, model=MODEL):
    return jax.eval_shape(lambda model, masks: layout(model).masked_output(TOKENS, masks), model, masks)


@both
@pytest.mark.parametrize(
    "masks, message",
    [
        ({"layers.0.mlp.up_proj": MASK}, "layers.0.mlp.up_proj has a mask but is not decomposed"),
        (
            {SITE: dataclasses.replace(MASK, components=MASK.components[..., :1])},
            r"\(2, 7, 3\), not \(2, 7, 1\)",
        ),
        ({SITE: dataclasses.replace(MASK, delta=MASK.delta[:1])}, "`delta` of shape"),
        ({SITE: dataclasses.replace(MASK, route=MASK.route[0])}, "`route` of shape"),
        ({SITE: dataclasses.replace(MASK, route=MASK.delta)}, "must be boolean"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(layout, masks, message):
    with pytest.raises(ValueError, match=message):
        traced(layout, masks)


@both
def test_float32_components_and_masks_leave_a_bfloat16_target_in_bfloat16(layout):
    model = Unstacked(tiny.on_device(MODEL.target, "bfloat16"), MODEL.components)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert traced(layout, {SITE: MASK}, model).dtype == jnp.bfloat16


@both
def test_a_model_with_no_sites_still_runs(layout):
    bare = Unstacked(MODEL.target, {})
    assert traced(layout, {}, bare).shape == (2, 7, CONFIG.vocab_size)
    assert jax.eval_shape(lambda model: layout(model).site_inputs(TOKENS), bare) == {}


@both
def test_a_site_past_the_last_layer_is_refused(layout):
    model = Unstacked(MODEL.target, {"layers.2.mlp.up_proj": MODEL.components[SITE]})
    with pytest.raises(ValueError, match="last layer is 1|target's are 0 to 1"):
        traced(layout, {}, model)


def test_factors_of_the_wrong_shape_are_refused():
    factors = MODEL.components[SITE]
    with pytest.raises(ValueError, match=r"needs V of shape \(16, C\) and U of shape \(C, 24\)"):
        Unstacked(MODEL.target, {SITE: Factors(factors.V, factors.U[:, :1])}).weight_deltas()


def test_stacks_of_unequal_depth_are_refused():
    stacks = Stacks(0, {"q": Factors(np.zeros((2, 16, 1)), np.zeros((1, 1, 36)))})
    with pytest.raises(ValueError, match="must cover as many layers"):
        Stacked(MODEL.target, stacks).weight_deltas()


@pytest.mark.parametrize(
    "name", ["up", "layers.1.self_attn.up_proj", "layers.01.mlp.up_proj", "layers.1.mlp.x_proj"]
)
def test_a_name_that_is_no_site_is_refused_with_examples(name):
    with pytest.raises(ValueError, match="is not a site.*layers.0.mlp.up_proj"):
        parse_site(name)


def test_a_token_past_the_vocabulary_gives_nan_and_not_another_tokens_row():
    assert np.isnan(jax.jit(MODEL.target.embed)(np.array([[CONFIG.vocab_size]]))).all()


def test_the_stacked_program_does_not_grow_with_depth_and_the_unstacked_one_does():
    def equations(layout, depth):
        config = dataclasses.replace(CONFIG, num_hidden_layers=depth)
        model = jax.eval_shape(layout, tiny.draw_model(np.random.default_rng(0), config, {}))
        return len(jax.make_jaxpr(type(model).clean_output)(model, TOKENS).eqns)

    assert equations(to_stacked, 2) == equations(to_stacked, 3)
    assert equations(lambda model: model, 2) < equations(lambda model: model, 3)


def test_a_sites_random_components_do_not_depend_on_the_other_sites():
    @jax.jit
    def drawn(key):
        return random_components(CONFIG, {"layers.0.mlp.up_proj": 3, SITE: 3}, key), random_components(
            CONFIG, {SITE: 3}, key
        )

    together, alone = drawn(jax.random.key(0))
    np.testing.assert_array_equal(together[SITE].V, alone[SITE].V)
    assert not np.array_equal(together[SITE].V, together["layers.0.mlp.up_proj"].V)
