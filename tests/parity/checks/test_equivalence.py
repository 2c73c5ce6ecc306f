import subprocess
import sys

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from param_decomp import parity
from param_decomp.parity.errors import UnusableError
from param_decomp.parity.reports.findings import Kind
from param_decomp.parity.reports.ledger import open_ledger

pytestmark = pytest.mark.usefixtures("without_diagnosis")

X = jnp.asarray(np.random.default_rng(0).standard_normal((4, 8)), jnp.float32)
FULL = jnp.ones((4, 8), bool)


def masked_mean(x, valid):
    return (x * valid).sum(-1) / valid.sum(-1)


def plain_mean(x, valid):
    return (x * valid).mean(-1)


def window(width):
    def attend(x):
        distance = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        return (distance < width) @ x

    return attend


def failure(*args, **options):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_equivalent(*args, **options)
    return caught.value.report


def details(report, kind):
    [finding] = [x for x in report.caveats if x.kind is kind]
    return finding.details


def test_a_counterexample_is_shrunk_described_located_and_recorded_once(monkeypatch):
    monkeypatch.delenv("PARITY_LOCATE")
    with open_ledger() as ledger:
        report = failure(plain_mean, masked_mean, X, FULL)
    x, valid = report.counterexample
    assert (x == X).all() and isinstance(valid, jax.Array) and (~valid).sum() == 1
    assert details(report, Kind.COUNTEREXAMPLE)["changes"] == ["`valid` has 1 false entry"]
    assert report.divergence and not report.proved and len(str(report).splitlines()) <= 25
    assert [(check.verdict, check.count) for check in ledger.drain()] == [("fail", 1)]
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(plain_mean, masked_mean, *report.counterexample)


def test_a_failure_on_the_given_inputs_has_no_counterexample():
    assert failure(plain_mean, masked_mean, X, FULL.at[0, 1].set(False)).counterexample is None


def test_a_kept_argument_hides_its_fault_and_is_no_ground_for_a_proof():
    assert not parity.assert_equivalent(plain_mean, masked_mean, X, FULL, keep="valid").proved


def test_a_rearrangement_is_proved_and_the_ledger_says_so():
    with open_ledger() as ledger:
        report = parity.assert_equivalent(lambda x, a: x * a + x, lambda x, a: x * (a + 1), X, 0.5)
    assert report.proved and details(report, Kind.PROVED)["names"] == ["a"]
    assert details(report, Kind.SEARCHED)["count"] > 5 and ledger.drain()[0].proved


def test_integers_that_a_trace_had_to_hold_fixed_are_not_proved():
    table = np.arange(4, dtype=np.float32)
    scale = lambda x, i: x * table[np.asarray(i)][:, None]
    report = parity.assert_equivalent(scale, scale, X, np.array([0, 1, 1, 3]))
    assert not report.proved and " i " in details(report, Kind.NOT_PROVED)["obstacle"]


def test_the_search_finds_an_overflow_in_the_same_formula():
    report = failure(lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True), jax.nn.softmax, X)
    assert np.abs(report.counterexample[0]).max() > 80


def test_a_counter_is_aimed_at_the_threshold_that_a_program_holds():
    sides = (lambda x, n: jnp.where(n <= 777, x, 2 * x)), (lambda x, n: jnp.where(n < 777, x, 2 * x))
    assert failure(*sides, X, jnp.int32(0)).counterexample[1] == 777


def test_only_the_leaf_that_matters_is_left_filled():
    params = {name: jnp.zeros(8) for name in "abcde"}
    total = lambda p, x: x + sum(p.values())
    filled = failure(lambda p, x: total(p, x) + p["d"], total, params, X).counterexample[0]
    assert [name for name, value in filled.items() if value.any()] == ["d"]


def test_a_fault_that_takes_two_changes_is_found():
    candidate = lambda x, bias, rate: x + rate * bias
    _, bias, rate = failure(
        candidate, lambda x, bias, rate: x + 0 * bias, X, jnp.zeros(8), 0.0
    ).counterexample
    assert bias.any() and rate > 0


def test_sizes_vary_only_when_asked_and_a_pass_names_the_size_that_it_did_not_reach():
    report = parity.assert_equivalent(window(21), window(20), X[:, :1])
    sizes = [outcome for _, outcome in details(report, Kind.ONE_SIDED)["comparisons"]]
    assert "axis of 22 in place of 4" in sizes[0] and "axis of 21 in place of 4" in sizes[1]
    assert details(report, Kind.AXES_OF_ONE)["axes"] == [("x", 1)]
    assert failure(window(21), window(20), X, shapes="t, _").counterexample[0].shape == (21, 8)


def test_a_size_that_only_one_side_refuses():
    fixed = lambda x: x.reshape(32).sum()
    assert Kind.RAISES in failure(fixed, jnp.sum, X, shapes="b, _").kinds
    report = parity.assert_equivalent(jnp.sum, fixed, X, shapes="b, _")
    assert "reshape" in details(report, Kind.SIZE_NEVER_GREW)["error"]


def test_an_upcast_of_one_side_is_named():
    upcast = lambda x: jnp.tanh(x.astype(jnp.float32)).sum(-1)
    report = parity.assert_equivalent(lambda x: jnp.tanh(x).sum(-1), upcast, X)
    assert details(report, Kind.LONE_UPCAST)["side"] == "reference"
    assert Kind.LONE_UPCAST not in parity.assert_equivalent(upcast, upcast, X).kinds


UNDEFINED = {
    "a tie": (lambda x: 7 - jnp.argmax(x[:, ::-1], -1), lambda x: jnp.argmax(x, -1), (X,)),
    "an overflow": (jax.nn.softplus, lambda x: jnp.log1p(jnp.exp(x)), (X,)),
    "an index out of range": (
        lambda x, i: x.at[i].get(mode="fill", fill_value=0),
        lambda x, i: x[i],
        (X, jnp.int32(1)),
    ),
    "a length beyond the axis": (
        lambda n: n * 1,
        lambda n: (jnp.arange(8) < n).sum(),
        (jnp.int32(3),),
    ),
    "a row before the candidate's first": (
        lambda x, i: x.ravel()[1:][i - 1],
        lambda x, i: x.ravel()[i],
        (X, jnp.array([7, 2, 5, 1])),
    ),
    "two writes to one place": (
        lambda i: jnp.zeros(8).at[i].add(1),
        lambda i: jnp.zeros(8).at[i].set(1),
        (jnp.array([7, 2, 5, 1]),),
    ),
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_inputs_on_which_the_reference_is_not_well_defined_do_not_count(name):
    candidate, reference, args = UNDEFINED[name]
    assert details(parity.assert_equivalent(candidate, reference, *args), Kind.SEARCHED)["rejected"]


def test_a_row_that_is_wholly_masked_does_not_count():
    def attend(fill):
        allowed = lambda valid: valid[:, None] & jnp.ones(8, bool)
        return lambda x, valid: fill(jax.nn.softmax(jnp.where(allowed(valid), x, -1e9)), allowed(valid))

    report = parity.assert_equivalent(attend(jnp.multiply), attend(lambda p, _: p), X, jnp.ones(4, bool))
    assert details(report, Kind.SEARCHED)["rejected"]


def test_a_masked_row_counts_where_the_reference_gives_it_zeros():
    shares = lambda x, valid: jax.nn.softmax(jnp.where(valid, x, -1e9))
    _, valid = failure(shares, lambda x, valid: shares(x, valid) * valid, X, FULL).counterexample
    assert not valid[-1].any()


def test_no_way_to_break_a_tie_explains_another_total():
    every_top = lambda x: x * (x == x.max(-1, keepdims=True))
    one_top = lambda x, order=1: x * jax.nn.one_hot(x[:, ::order].argmax(-1), 8)[:, ::order]
    assert Kind.BEYOND_TIES in failure(every_top, one_top, X).kinds
    assert parity.assert_equivalent(lambda x: one_top(x, -1), one_top, X).ok


def test_a_reference_that_stops_short_of_the_solution_does_not_count():
    def halve(b):
        return jax.lax.while_loop(lambda y: abs(b - y).max() > 1e-6, lambda y: y + 0.99 * (b - y), 0 * b)

    assert details(parity.assert_equivalent(lambda b: b * 1, halve, X[0]), Kind.SEARCHED)["rejected"]
    # A loop that only counts is no solver, and excuses nothing.
    count = lambda b: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + b), (0, 0 * b))[1]
    assert failure(lambda b: 2 * jnp.minimum(b, 7), count, X[0]).counterexample


IDS = np.array([7, 2, 5, 1], np.int32)
# The candidate, the reference, the arguments, and what holds of the last of them in a counterexample.
CORNERS = {
    "a mask of floats": (plain_mean, masked_mean, (X, FULL * 1.0), lambda m: m.min() == 0),
    "an empty row": (
        masked_mean,
        lambda x, valid: (x * valid).sum(-1) / jnp.maximum(valid.sum(-1), 1),
        (X, FULL),
        lambda valid: not valid[-1].any(),
    ),
    "a padding token": (jnp.ones_like, lambda ids: (ids != 0) * 1, (IDS,), lambda ids: 0 in ids),
    "a repeated index": (
        lambda i: jnp.zeros(8).at[i].set(1),
        lambda i: jnp.zeros(8).at[i].add(1),
        (IDS,),
        lambda i: len(set(i)) < 4,
    ),
    "the last row of a table": (
        lambda x, i: x.ravel()[i % 31],
        lambda x, i: x.ravel()[i],
        (X, IDS),
        lambda i: 31 in i,
    ),
    "the first row of a table": (
        lambda x, i: x.ravel().at[0].set(0)[i],
        lambda x, i: x.ravel()[i],
        (X, IDS),
        lambda i: 0 in i,
    ),
    "bytes that overflow": (
        lambda x: (x + x) // 2,
        lambda x: x * 1,
        (jnp.asarray(IDS, jnp.uint8),),
        lambda x: x.max() > 127,
    ),
    "a ring": (lambda x, i: x[i], lambda x, i: x[i % 4], (X, jnp.int32(1)), lambda i: i > 3),
    "a step in Python": (
        lambda x, step: x * (step <= 77),
        lambda x, step: x * (step < 77),
        (X, 3),
        lambda step: step == 77,
    ),
    "a guard at zero": (
        lambda x: x / abs(x),
        lambda x: jnp.where(x == 0, 0, x / abs(x)),
        (X,),
        lambda x: (x == 0).any(),
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_fault_in_a_corner_is_found(name):
    candidate, reference, args, holds = CORNERS[name]
    assert holds(failure(candidate, reference, *args).counterexample[-1])


def test_a_fault_past_the_first_block_is_found():
    blocks = lambda x: x * (1 if len(x) <= 32 else 2)
    assert len(failure(blocks, lambda x: x * 1, X[0], shapes="t").counterexample[0]) == 33


def test_a_reference_in_numpy_is_searched_by_calling_it():
    report = failure(lambda x: jnp.clip(x, -6, 6), lambda x: np.asarray(x) * 1, X)
    assert np.abs(report.counterexample[0]).max() > 6


def test_convert_and_gradients_go_with_the_search():
    candidate = lambda w: jnp.minimum(w, 9).T
    report = failure(candidate, lambda w: w * 1, X, convert=lambda w: (w.T,), grad=True)
    assert report.counterexample[0].shape == X.shape


def test_a_stored_counterexample_is_tried_first_and_forgotten_once_mended(monkeypatch, tmp_path):
    database = InMemoryExampleDatabase()
    hypothesis.settings.register_profile("remembering", database=database, derandomize=False)
    hypothesis.settings.load_profile("remembering")
    clip = lambda limit: lambda x: jnp.minimum(x, limit)
    try:
        first = failure(clip(9.0), clip(10.0), X).counterexample
        monkeypatch.chdir(tmp_path)
        (tmp_path / "pyproject.toml").write_text("[tool.parity]\nsearch_calls = 1e-9")
        assert (failure(clip(9.0), clip(10.0), X).counterexample[0] == first[0]).all()
        parity.assert_equivalent(clip(10.0), clip(10.0), X)
        # With nothing stored, that allowance reaches no input, and the pass says so.
        assert details(parity.assert_equivalent(clip(9.0), clip(10.0), X), Kind.SEARCHED)["left"]
    finally:
        hypothesis.settings.load_profile("seeded")


def test_the_search_is_repeatable():
    first, second = (failure(plain_mean, masked_mean, X, FULL).counterexample for _ in range(2))
    assert (first[1] == second[1]).all()


@hypothesis.settings(max_examples=1)
@hypothesis.given(st.just(X))
def test_it_runs_inside_a_property_test(x):
    assert not failure(plain_mean, masked_mean, x, FULL).counterexample[1].all()


def test_a_plain_pass_names_its_constant_arguments_in_one_line():
    fn = lambda x, p, valid: (x * p["gain"] + p["bias"]) * valid
    report = parity.assert_parity(fn, fn, X, {"gain": jnp.ones(8), "bias": np.zeros(8, np.float32)}, FULL)
    names = {"ones": ["p['gain']"], "zeros": ["p['bias']"], "true": ["valid"]}
    assert details(report, Kind.CONSTANT_ARGUMENTS)["names_by_value"] == names
    assert len(str(report).splitlines()) == 2
    assert not parity.assert_parity(jnp.sin, jnp.sin, X.at[0].set(0)).caveats


def test_exploring_turns_a_plain_check_into_a_search(monkeypatch):
    monkeypatch.setenv("PARITY_EXPLORE", "on")
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(plain_mean, masked_mean, X, FULL)
    monkeypatch.setenv("PARITY_EXPLORE", "yes")
    with pytest.raises(UnusableError, match="on or unset"):
        parity.assert_parity(plain_mean, masked_mean, X, FULL)


def test_exploring_searches_each_variant(monkeypatch):
    fn = lambda x: jnp.minimum(x, 6 if jax.config.jax_disable_jit else 7)
    parity.assert_variants(fn, X)
    monkeypatch.setenv("PARITY_EXPLORE", "on")
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_variants(fn, X)
    assert caught.value.report.name == "eager variant" and caught.value.report.counterexample


@pytest.mark.slow
def test_a_plain_check_imports_neither_hypothesis_nor_the_proof():
    code = "import sys; from param_decomp.parity import assert_parity; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "param_decomp.parity.checks.functions" in modules
    assert {"hypothesis", "param_decomp.parity.proofs.prove"}.isdisjoint(modules.split())
