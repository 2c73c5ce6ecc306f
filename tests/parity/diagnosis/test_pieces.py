"""Faults in a program that works in pieces, against a reference that works on the whole."""

import functools

import jax
import jax.numpy as jnp
import pytest

from param_decomp import parity

from . import pieces
from .pieces import blockwise, growing_cache, micro_gradient, micro_loss, padded_cache

BATCH, SEQUENCE = (pieces.WEIGHTS, *pieces.BATCH), (pieces.PROJECTIONS, pieces.TOKENS)
WHOLES = {
    micro_loss: (pieces.whole_loss, BATCH),
    micro_gradient: (pieces.whole_gradient, BATCH),
    **dict.fromkeys((padded_cache, growing_cache, blockwise), (pieces.whole_attention, SEQUENCE)),
}
FAULTS = {
    micro_loss: ["own count", "divisor", "activation", "scale", "epsilon"],
    micro_gradient: ["cast", "own count", "no average", "decay", "scale"],
    padded_cache: ["mask", "slot", "position", "scale", "activation"],
    growing_cache: ["position", "scale"],
    blockwise: ["stale total", "stale values", "position", "scale", "activation"],
}


def assert_suspected(divergence, fault):
    assert any(f'"{fault}"' in place.text for place in divergence.places), divergence


@pytest.mark.slow
@pytest.mark.sweep_after(2)
@pytest.mark.parametrize(
    ("program", "fault"),
    [
        pytest.param(program, fault, marks=[pytest.mark.sweep] if number else [])
        for program, faults in FAULTS.items()
        for number, fault in enumerate(faults)
    ],
)
def test_a_fault_in_the_pieces_is_among_the_suspects(program, fault):
    whole, args = WHOLES[program]
    assert_suspected(parity.locate(functools.partial(program, fault=fault), whole, *args), fault)


def test_a_fault_in_the_whole_is_found_against_a_reference_in_pieces():
    candidate = functools.partial(pieces.whole_attention, fault="scale")
    assert "with 0.35 for 0.4" in parity.locate(candidate, padded_cache, *SEQUENCE).fix


def test_a_harmless_rewrite_in_the_pieces_is_not_blamed_for_the_fault_after_it():
    def in_rows(x):
        root = jnp.sqrt(jnp.exp(x))
        return x / (root + 0.01)

    whole = lambda x: x * jax.lax.rsqrt(jnp.exp(x))
    divergence = parity.locate(lambda x: jax.lax.map(in_rows, x), whole, pieces.TOKENS)
    assert divergence.confirmed and "root + 0.01" in divergence.candidate.text
