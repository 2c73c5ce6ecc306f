"""The sampler's log-probabilities against the trainer's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixtures import tiny
from param_decomp import parity
from param_decomp.decomposition import sampling
from param_decomp.decomposition.conversion import stack_target
from param_decomp.decomposition.decoding import decode_step, empty_cache
from param_decomp.decomposition.sampling import log_probabilities, sample, top_k_set
from param_decomp.decomposition.stacked import frozen_output

CONFIG = dataclasses.replace(tiny.CONFIG, num_hidden_layers=2)
FIRST, LENGTH, TOP_K = np.int32([3, 11]), 9, 5


@functools.cache
def target(dtype="float32"):
    return tiny.on_device(jax.jit(stack_target)(tiny.draw_target(np.random.default_rng(0), CONFIG)), dtype)


@functools.cache
def drawn(top_k, dtype="float32"):
    return jax.jit(lambda target: sample(target, FIRST, jax.random.key(0), LENGTH, top_k))(target(dtype))


@jax.jit
def trainer(target, tokens, kept):
    return log_probabilities(frozen_output(target, tokens[:, :-1]), tokens[:, 1:], kept)


def judged(sampled, kept, dtype="float32"):
    return parity.measure(trainer, target(dtype), sampled.tokens, kept).compare(sampled.log_probabilities)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_cached_decoding_gives_the_log_probabilities_of_the_full_forward(dtype):
    sampled = drawn(None, dtype)
    report = judged(sampled, sampled.kept, dtype)
    assert sampled.kept.all() and report.ok, report


@pytest.mark.slow
def test_a_bfloat16_sampler_fails_against_a_float32_trainer_on_the_same_weights():
    sampled, widened = drawn(None, "bfloat16"), tiny.on_device(target("bfloat16"), "float32")
    baseline = parity.measure(trainer, widened, sampled.tokens, sampled.kept)
    assert baseline.compare(sampled.log_probabilities).verdict == "fail"


def test_top_k_in_the_sampler_alone_fails_and_passes_once_the_kept_set_is_replayed():
    sampled = drawn(TOP_K)
    assert (np.sum(sampled.kept, axis=-1) == TOP_K).all()
    assert judged(sampled, np.ones_like(sampled.kept)).verdict == "fail"
    replayed = judged(sampled, sampled.kept)
    assert replayed.ok, replayed


@pytest.mark.slow
def test_a_sampler_that_loses_its_cached_values_fails(monkeypatch):
    def forgetful(target, cache, token):
        return decode_step(target, dataclasses.replace(cache, values=cache.values.at[:, :, 0].set(0)), token)

    monkeypatch.setattr(sampling, "decode_step", forgetful)
    sampled = drawn.__wrapped__(None)
    assert judged(sampled, sampled.kept).verdict == "fail"


def test_decoding_past_the_capacity_gives_nan_and_not_plausible_logits():
    step, cache, finite = jax.jit(decode_step), empty_cache(target(), batch=2, capacity=2), []
    for _ in range(3):
        cache, logits = step(target(), cache, FIRST)
        finite.append(np.isfinite(logits).mean())
    assert finite == [1, 1, 0]


def test_top_k_keeps_exactly_k_at_a_tie():
    assert jax.jit(top_k_set, static_argnums=1)(jnp.array([3.0, 1, 1, 0]), 2).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("top_k", [0, CONFIG.vocab_size + 1])
def test_a_top_k_outside_the_vocabulary_is_refused(top_k):
    with pytest.raises(ValueError, match="top_k must be from 1 to the 29 tokens"):
        drawn(top_k)
