"""The small transformer that the pins are timed on."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fixtures import tiny
from param_decomp.decomposition.conversion import stack_target


def small_transformer(layers: int = 4, tokens: int = 16) -> tuple[Any, ...]:
    """The arguments of `frozen_output`, at a width of 64."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    config = dataclasses.replace(
        tiny.CONFIG, num_hidden_layers=layers, num_attention_heads=4, rms_norm_eps=1e-5, **sizes
    )
    rng = np.random.default_rng(0)
    target = stack_target(tiny.on_device(tiny.draw_target(rng, config)))
    return jax.block_until_ready((target, jax.device_put(tiny.draw_tokens(rng, (2, tokens), config))))
