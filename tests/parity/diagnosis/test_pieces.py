import functools

import jax
import jax.numpy as jnp
import pytest

from param_decomp import parity
from param_decomp.parity.diagnosis.locate import diverge
from param_decomp.parity.diagnosis.trail import Budget
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.trace import trace
from param_decomp.parity.verdict.standard import Standard

from . import pieces
from .pieces import blockwise, growing_cache, micro_gradient, micro_loss, padded_cache

BATCH, SEQUENCE = (pieces.WEIGHTS, *pieces.BATCH), (pieces.PROJECTIONS, pieces.TOKENS)
WHOLES = {
    micro_loss: (pieces.whole_loss, BATCH),
    micro_gradient: (pieces.whole_gradient, BATCH),
    **dict.fromkeys((padded_cache, growing_cache, blockwise), (pieces.whole_attention, SEQUENCE)),
}


def located(candidate, reference, args, widened=False, keeps_values=True):
    """Skips the comparison that comes before locating, which would take most of the time."""
    ours, theirs = (trace(Call(fn, args), None).unrolled for fn in (candidate, reference))
    return diverge(ours, theirs, [*ours.names], Standard({}), Budget(600, 512, keeps_values), widened)


def with_fault(program, fault, **options):
    return located(functools.partial(program, fault=fault, **options), *WHOLES[program])


def assert_names(divergence, fault):
    assert divergence.candidate and f'"{fault}"' in divergence.candidate.text, divergence


def test_micro_batches_that_divide_by_their_own_token_counts_fail_at_the_line_that_divides():
    parity.assert_parity(micro_loss, pieces.whole_loss, *BATCH)
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(functools.partial(micro_loss, fault="own count"), pieces.whole_loss, *BATCH)
    divergence = caught.value.report.divergence
    assert_names(divergence, "own count")
    assert (divergence.operation, divergence.reference.text) == ("div", "return total / mask.sum()")


@pytest.mark.parametrize("loop", ["scan", "for"])
@pytest.mark.parametrize(
    ("program", "faults"),
    [
        (micro_loss, ["own count", "divisor", "dropped", "activation", "scale", "epsilon"]),
        (micro_gradient, ["own count", "divisor", "no average", "dropped", "cast", "decay", "scale", "leak"]),
        (padded_cache, ["slot", "mask", "position", "scale", "activation"]),
        (blockwise, ["position", "scale", "activation"]),
    ],
)
def test_a_fault_in_the_pieces_is_found_at_its_line(program, faults, loop):
    for fault in faults:
        assert_names(with_fault(program, fault, loop=loop), fault)


@pytest.mark.parametrize("fault", ["position", "scale"])
def test_a_cache_that_grows_is_followed(fault):
    assert_names(with_fault(growing_cache, fault), fault)


@pytest.mark.parametrize(
    ("program", "faults"),
    [(micro_gradient, ["epsilon", "scale", "leak"]), (padded_cache, ["position", "scale", "activation"])],
)
def test_a_fault_in_the_whole_is_found_against_a_reference_in_pieces(program, faults):
    whole, args = WHOLES[program]
    for fault in faults:
        assert_names(located(functools.partial(whole, fault=fault), program, args), fault)


@pytest.mark.parametrize("fault", ["stale total", "stale values"])
def test_no_line_is_named_inside_an_algorithm_that_the_reference_does_not_have(fault):
    divergence = with_fault(blockwise, fault)
    assert divergence.line is None and "too differently to compare" in str(divergence)


def test_a_harmless_rewrite_in_the_pieces_is_not_blamed_for_the_fault_after_it():
    def in_rows(x):
        root = jnp.sqrt(jnp.exp(x))
        return x / (root + 0.01)

    whole = lambda x: x * jax.lax.rsqrt(jnp.exp(x))
    assert located(lambda x: jax.lax.map(in_rows, x), whole, SEQUENCE[1:]).line is None


def test_two_pieces_that_are_written_out_are_followed_like_those_of_a_loop():
    def halves(weights, x, y):
        first = pieces.token_losses(weights, x[:3], y[:3])
        return jnp.concatenate([first, pieces.token_losses(weights, x[3:], y[3:], "epsilon")])

    assert_names(located(halves, pieces.token_losses, BATCH[:3]), "epsilon")


def test_unequal_pieces_are_blamed_only_if_their_means_are_weighted_alike():
    gradient = jax.grad(lambda w, x: jnp.sin(x * w).mean())

    def split(w, x, combine):
        first, second = gradient(w, x[:2]), gradient(w, x[2:])
        return combine(first, second)

    def blamed(combine):
        return located(lambda w, x: split(w, x, combine), gradient, (pieces.TOKENS[0], pieces.TOKENS))

    assert "x[:2]" in blamed(lambda a, b: (a + b) / 2).candidate.text
    assert blamed(lambda a, b: a / 3 + b * 0.67).line is None


def test_a_loop_that_both_sides_have_is_not_taken_for_work_in_pieces():
    def chain(x, end=None):
        return jnp.sin(jax.lax.scan(lambda h, row: (jnp.tanh(h) + row, None), x[0], x[1:end])[0])

    assert "first missing" in str(located(lambda x: chain(x, -1), chain, SEQUENCE[1:]))


def test_an_output_that_is_one_term_of_the_sum_is_said_to_be_so():
    last = lambda x: jax.lax.scan(lambda _, rows: (jnp.sin(rows).sum(0), None), x[0], x.reshape(3, 2, 8))[0]
    assert "only one of the terms" in str(located(last, lambda x: jnp.sin(x).sum(0), SEQUENCE[1:]))


def test_a_fault_before_the_pieces_keeps_its_measured_error():
    def chunked(x, factor):
        scaled = x * factor
        return sum(jnp.sum(jnp.sin(scaled[i]) * x[i]) for i in range(6))

    whole = lambda x: jnp.sum(jnp.sin(x * 0.7) * x)
    divergence = located(lambda x: chunked(x, 0.701), whole, SEQUENCE[1:])
    assert "scaled =" in divergence.candidate.text and "relative error" in divergence.summary


def test_pieces_that_do_not_fit_in_memory_get_no_line_and_the_setting_to_raise():
    candidate = functools.partial(micro_loss, fault="own count")
    divergence = located(candidate, *WHOLES[micro_loss], keeps_values=False)
    assert divergence.line is None and "raise locate_megabytes" in str(divergence)


def test_pieces_in_half_precision_are_followed_only_when_widened():
    def rows(x, shift):
        shifted = jnp.sin(x).astype(jnp.float32) + shift
        return jnp.tanh(shifted.astype(x.dtype))

    sides = lambda x: jax.lax.map(lambda row: rows(row, 0.75), x), lambda x: rows(x, 0.5)
    args = (pieces.TOKENS.astype(jnp.bfloat16),)
    assert "half precision has too few digits" in str(located(*sides, args))
    assert "shifted =" in located(*sides, args, widened=True).candidate.text
