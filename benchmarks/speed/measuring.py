"""`measure` on a small transformer, at two depths."""

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fixtures import tiny
from param_decomp import parity
from param_decomp.decomposition.conversion import stack_target
from param_decomp.decomposition.stacked import frozen_output

from .ratios import Row, at_most, seconds


def small_transformer(layers: int = 4, tokens: int = 16) -> tuple[Any, ...]:
    """The arguments of `frozen_output`, at a width of 64."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    config = dataclasses.replace(
        tiny.CONFIG, num_hidden_layers=layers, num_attention_heads=4, rms_norm_eps=1e-5, **sizes
    )
    rng = np.random.default_rng(0)
    target = stack_target(tiny.on_device(tiny.draw_target(rng, config)))
    return jax.block_until_ready((target, jax.device_put(tiny.draw_tokens(rng, (2, tokens), config))))


def _cold(layers: int, tokens: int) -> tuple[float, float, list[float]]:
    """The first jitted call's time, `measure`'s own with nothing cached, and the latter's compilations."""
    args, compiles = small_transformer(layers, tokens), []

    def listen(event: str, duration: float, **details: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(duration)

    jax.clear_caches()
    first = seconds(lambda: jax.block_until_ready(jax.jit(frozen_output)(*args)))
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    measuring = seconds(lambda: parity.measure(jax.jit(frozen_output), *args))
    jax.monitoring.unregister_event_duration_listener(listen)
    return first, measuring, compiles


def rows() -> Iterator[Row]:
    _cold(4, 12)  # Imports, and the start of the backend.
    runs = [_cold(4, tokens) for tokens in (15, 16, 17)]
    cost = statistics.median(measuring / first for first, measuring, _ in runs)
    yield at_most("`measure` on a small transformer", "its first jitted call", cost, 4)
    usual, deep = runs[1][2], _cold(40, 16)[2]
    measured = f"{len(deep)} compilations for {len(usual)}, in {sum(deep) / sum(usual):.2f}x the time"
    yield Row("`measure` on ten times the layers", "4 layers", measured, "no more", len(deep) <= len(usual))
