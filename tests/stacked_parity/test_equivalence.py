"""The two implementations on all inputs of one shape, and not only on those of the pins."""

import dataclasses

import jax
import numpy as np
import pytest

from fixtures import forwards, tiny
from param_decomp import parity
from param_decomp.decomposition.conversion import to_stacked


@pytest.mark.slow
def test_the_stacked_model_is_proved_equal_to_the_unstacked_one():
    """With routed, live and frozen sites. The search compiles both sides, hence two layers."""
    rng = np.random.default_rng(0)
    config = dataclasses.replace(tiny.CONFIG, num_hidden_layers=2)
    sizes = {f"layers.{layer}.{site}_proj": 3 for layer in (0, 1) for site in ("self_attn.v", "mlp.down")}
    model, tokens = jax.jit(to_stacked)(tiny.draw_model(rng, config, sizes)), tiny.draw_tokens(rng)
    live = dict(list(sizes.items())[:3])
    args = tiny.on_device((model, tokens, tiny.draw_masks(rng, live, tokens.shape, routed=list(live)[:1])))
    masked_output = jax.jit(lambda model, tokens, masks: model.masked_output(tokens, masks))
    assert parity.assert_equivalent(masked_output, masked_output, *args, convert=forwards.unstacking).proved
