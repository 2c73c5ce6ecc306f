"""Programs of real size, and of ten times a size. Each has its own process, so that its memory counts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fixtures.transformers_logits import SMOLLM2, TEXT
from param_decomp.decomposition.checkpoint import load_target, tokenize
from param_decomp.decomposition.config import Config
from param_decomp.decomposition.conversion import stack_target, unstack_target
from param_decomp.decomposition.sites import KINDS, matrix_shape
from param_decomp.decomposition.stacked import frozen_output
from param_decomp.decomposition.target import Layer, Target
from param_decomp.decomposition.unstacked import Unstacked

from .timing import checked, empty_cache, first_calls, warm_up

Case = tuple[list[Callable[..., Any]], tuple[Any, ...], bool]
"""The candidate and the reference, their arguments, and whether gradients are compared."""


def _unstacked(target: Any, tokens: Any, epsilon_factor: float = 1.0) -> Any:
    config = dataclasses.replace(target.config, rms_norm_eps=epsilon_factor * target.config.rms_norm_eps)
    return Unstacked(unstack_target(dataclasses.replace(target, config=config)), {}).clean_output(tokens)


def smollm2(dtype: str = "float32", grad: bool = False, epsilon_factor: float = 1.0) -> Case:
    """Thirty layers one by one against a scan, both jitted, on 16 tokens."""
    sides = [jax.jit(functools.partial(_unstacked, epsilon_factor=epsilon_factor)), jax.jit(frozen_output)]
    return sides, (stack_target(load_target(SMOLLM2, dtype)), tokenize(SMOLLM2, TEXT)[:, :16]), grad


def billion() -> Case:
    """1.1 billion random weights in bfloat16, in the shape of TinyLlama, on 8 tokens."""
    small: Config = load_target(SMOLLM2, "bfloat16").config
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000, "num_hidden_layers": 22}
    config = dataclasses.replace(
        small, num_attention_heads=32, num_key_value_heads=4, tie_word_embeddings=False, **sizes
    )
    pool = (np.random.default_rng(0).standard_normal(10_000_019, np.float32) / 50).astype(jnp.bfloat16)
    starts = iter(range(0, pool.size, 7919))

    def draw(*shape: int) -> jax.Array:
        return jnp.asarray(np.resize(np.roll(pool, next(starts)), shape))

    layers = Layer(
        1 + draw(22, 2048), 1 + draw(22, 2048), {k: draw(22, *matrix_shape(config, k)) for k in KINDS}
    )
    target = Target(config, draw(32000, 2048), layers, 1 + draw(2048), draw(32000, 2048))
    return [jax.jit(_unstacked), jax.jit(frozen_output)], (target, jnp.arange(8)[None] * 1000), False


def network(depth: int = 4, width: int = 128, batch: int = 256) -> Case:
    """Layers in a Python loop. The rewrite spells tanh another way."""

    def forward(activation: Callable[[Any], Any], weights: Any, x: Any) -> Any:
        for w in weights:
            x = x + activation(x @ w) / depth
        return x

    rng = np.random.default_rng(0)
    weights = [
        jnp.asarray(rng.standard_normal((width, width), np.float32) / width**0.5) for _ in range(depth)
    ]
    sides = [
        jax.jit(functools.partial(forward, f)) for f in (lambda x: 2 * jax.nn.sigmoid(2 * x) - 1, jnp.tanh)
    ]
    return sides, (weights, jnp.asarray(rng.standard_normal((batch, width), np.float32))), False


CASES: dict[str, Callable[[], Case]] = {
    "SmolLM2": smollm2,
    "SmolLM2, bfloat16": functools.partial(smollm2, "bfloat16"),
    "SmolLM2, gradients": functools.partial(smollm2, grad=True),
    "SmolLM2, wrong epsilon": functools.partial(smollm2, epsilon_factor=1.1),
    "1.1 billion, bfloat16": billion,
    "network": network,
    "network, 10x depth": functools.partial(network, depth=40),
    "network, 10x width": functools.partial(network, width=1280),
    "network, 10x batch": functools.partial(network, batch=2560),
    "network, batch 8,192": functools.partial(network, batch=8192),
}


def row(name: str) -> str:
    warm_up()
    sides, args, grad = CASES[name]()
    first = first_calls(sides, args, grad)
    with empty_cache():
        cost, report = checked(sides, args, grad)
    verdict = report.verdict + " with its line" * bool(report.divergence and report.divergence.line)
    times = f"{first.seconds:.2f} | {cost.seconds:.2f} | {cost.seconds / first.seconds:.1f}"
    return f"| {name} | {verdict} | {times} | {first.memory / 1e9:.2f} | {cost.memory / 1e9:.2f} |"
