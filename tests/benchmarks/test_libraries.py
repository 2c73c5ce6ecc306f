"""The runner of the libraries benchmark, on a pair that needs no library."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from benchmarks.libraries.pair import AGREEMENT, Pair, difference, totals, trial


def silu(x, v=""):
    gate = 1 / (1 + jnp.exp(-x))
    gate = gate + 0.01 if v == "leaky gate" else gate
    return x * gate


PAIR = Pair(jax.nn.silu, silu, lambda rng: (rng.normal(size=16),), "leaky gate")


@pytest.mark.parametrize("library_is_candidate", [False, True])
def test_the_line_that_counts_is_on_the_side_of_the_rewrite(library_is_candidate):
    pair = dataclasses.replace(PAIR, library=lambda x: silu(x), library_is_candidate=library_is_candidate)
    trials = [trial(pair, "float32", is_bug) for is_bug in (False, True)]
    assert [(t.verdict, t.line) for t in trials] == [("pass", "none"), ("fail", "right")]
    assert "| all | 0 of 1 | 1 of 1 | 1 | 0 | 0 | 0 | 0 |" in totals(trials)


def test_a_crash_is_counted_and_is_not_a_caught_bug():
    result = trial(dataclasses.replace(PAIR, library=lambda x: 1 / 0), "float32", is_bug=True)
    assert "ZeroDivisionError" in str(result)
    assert "| all | 0 of 0 | 0 of 1 | 0 | 0 | 0 | 1 | 0 |" in totals([result])


def test_labels_are_checked_without_parity():
    assert difference(PAIR, "float32", is_bug=False) <= AGREEMENT < difference(PAIR, "float32", is_bug=True)
    with pytest.raises(ValueError, match="stands for float16"):
        difference(dataclasses.replace(PAIR, library=lambda x: x.astype("float16")), "float32", is_bug=False)


def test_a_library_without_bfloat16_computes_in_float32():
    pair = dataclasses.replace(PAIR, library=lambda x: jnp.fft.rfft(x).real, needs_float32="it takes an FFT")
    assert jax.eval_shape(pair.sides("bfloat16", False)[1], *pair.inputs("bfloat16")).dtype == jnp.bfloat16
