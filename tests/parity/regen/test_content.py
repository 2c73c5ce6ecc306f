"""What regenerating does to one pin, and what it says."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from tests.parity.pins.project import text_of

X = np.linspace(0.5, 2, 6, dtype="float32")
double = lambda x: x * 2
triple = lambda x: x * 3


@pytest.fixture
def regen_as(bench):
    """Pins `double` on X; then regenerates with another Case, and makes sure that only --accept writes."""
    bench.write(lambda: parity.Case(double, X))

    def regen(*args, **options):
        before = bench.file.read_bytes()
        bench.define(lambda: parity.Case(*args, **options))
        outcome = bench.regen()
        assert bench.file.read_bytes() == before
        return outcome

    return regen


def test_a_rewritten_reference_and_inputs_that_differ_by_rounding_are_current(regen_as):
    assert regen_as(lambda x: x / 3 * 6, np.nextafter(X, np.float32(9))).status == "current"


def test_moved_outputs_are_reported_in_tolerances(regen_as):
    outcome = regen_as(triple, X)
    assert (outcome.status, outcome.headline) == ("moved", "outputs changed")
    assert "times the tolerance" in text_of(outcome)


def test_moved_inputs_come_with_the_new_code_on_the_old_inputs(regen_as):
    innocent, guilty = regen_as(double, X + 1), regen_as(triple, X + 1)
    assert (innocent.headline, guilty.headline) == ("inputs changed", "inputs and outputs changed")
    assert "the new code on the old inputs:\n  pass" in text_of(innocent)
    assert "the new code on the old inputs:\n  fail" in text_of(guilty)


def test_a_long_list_of_moved_inputs_is_abridged(bench):
    bench.write(lambda: parity.Case(max, [X[i % 6] for i in range(30)], rtol=0, atol=0))
    bench.define(lambda: parity.Case(max, [X[i % 6] + 1 for i in range(30)], rtol=0, atol=0))
    text = text_of(bench.regen())
    assert text.count(" tolerances;") == 10 and "and 20 more" in text


def test_a_new_argument_does_not_hide_a_bug(regen_as):
    outcome = regen_as(lambda x, bias: x * 3 + bias, X, X * 0)
    assert outcome.headline == "inputs and outputs changed"
    assert "args[1]: new" in text_of(outcome)


def test_it_says_when_the_old_inputs_no_longer_fit(regen_as):
    assert "a bug in it would go unseen" in text_of(regen_as(double, X[:3]))
    assert "TypeError" in text_of(regen_as(lambda x, y: x[:3] * y if x[0] > 1 else None + 1, X + 1, X[:3]))


@pytest.mark.parametrize(
    "option", [{"rtol": 0.5}, {"grad": True}, {"store_inputs": False}, {"expected": X * 2}]
)
def test_a_changed_option_is_a_move_since_the_file_records_it(regen_as, option):
    assert regen_as(double, X, **option).headline == "settings changed"


def test_widening_the_tolerance_does_not_hide_moved_outputs(regen_as):
    assert regen_as(triple, X, rtol=0.9).headline == "settings and outputs changed"


def test_only_accept_replaces_a_moved_pin_and_it_reports_what_moved(bench, regen_as):
    regen_as(triple, X)
    assert bench.regen(force=True).status == "moved"
    outcome = bench.regen(accept=True)
    assert outcome.status == "replaced" and "times the tolerance" in text_of(outcome)
    np.testing.assert_array_equal(parity.load(bench.file)["output"], X * 3)


def test_force_rewrites_a_current_pin_and_the_same_values_give_the_same_bytes(bench, regen_as):
    before = bench.file.read_bytes(), bench.file.stat().st_ino
    assert bench.regen(accept=True).status == "current"
    assert bench.regen(force=True).status == "rewritten"
    assert bench.file.read_bytes() == before[0] and bench.file.stat().st_ino != before[1]


def test_outputs_made_elsewhere_move_on_their_own(bench):
    bench.write(lambda: parity.Case(double, X, expected=lambda: X + X))
    assert bench.regen().status == "current"
    bench.define(lambda: parity.Case(double, X, expected=lambda: X * 3))
    assert bench.regen().headline == "expected outputs changed"


def test_a_reference_that_misses_the_expected_outputs_is_never_current_nor_accepted(bench):
    bench.define(lambda: parity.Case(triple, X, expected=X * 2))
    assert bench.regen().status == bench.regen(accept=True).status == "disagrees"
    np.testing.assert_array_equal(parity.load(bench.file)["output"], X * 2)


def test_the_noise_of_a_wrong_reference_never_sets_the_tolerance(bench, without_diagnosis):
    bench.define(lambda: parity.Case(lambda x: x * 3001.7, X, expected=X * 2))
    bench.regen()
    mended = bench.define(lambda: parity.Case(double, X, expected=X * 2))
    assert "--force" in str(mended.check(double))
    with pytest.raises(parity.Mismatch):
        mended.check(lambda x: x * 2.0001)
    assert bench.regen(force=True).status == "rewritten"
    assert "--force" not in str(mended.check(double))


def test_beside_outputs_made_elsewhere_the_references_own_mutations_are_pinned(bench):
    def counting(step):
        return lambda state: state.update(n=state["n"] + step) or X

    exact = {"rtol": 0, "atol": 0}
    assert bench.write(lambda: parity.Case(counting(1), {"n": X}, expected=X, **exact)).check(counting(1)).ok
    bench.define(lambda: parity.Case(counting(2), {"n": X}, expected=X, **exact))
    assert bench.regen().status == "moved"


def chaotic(x):
    return jax.lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), x / 3)


CALLS = itertools.count()


def drifting(x):
    return np.asarray(x) + next(CALLS)


@pytest.mark.parametrize("reference", [chaotic, drifting, lambda x: jnp.log(-x), lambda x: {}])
def test_a_pin_that_could_never_pass_is_not_written(bench, reference):
    bench.define(lambda: parity.Case(reference, X))
    assert bench.regen().status == "refused"
    assert not bench.file.exists()


def test_a_refused_reference_leaves_the_old_pin_even_with_accept(bench, regen_as):
    regen_as(lambda x: jnp.log(-x), X)
    before = bench.file.read_bytes()
    assert bench.regen(accept=True).status == "refused"
    assert bench.file.read_bytes() == before


def test_nan_can_be_pinned_when_allowed(bench):
    partly = lambda x: jnp.log(x - 1)
    assert bench.write(lambda: parity.Case(partly, X, allow_nan=True)).check(partly).ok


def test_a_fragile_decision_is_warned_of(bench):
    tied = np.array([0.1, 0.3], "float32")
    bench.define(lambda: parity.Case(lambda x: jnp.where(jnp.exp(x[0] * 3) > jnp.exp(x[1]), x, -x), tied))
    outcome = bench.regen()
    assert outcome.status == "written"
    assert "warning:" in text_of(outcome) and "test_content.py" in text_of(outcome)


@pytest.mark.parametrize(
    "case, message",
    [
        (
            parity.Case(lambda x: [x, object()], X, rtol=0, atol=0),
            "output[1] is of type object, which a pin cannot store",
        ),
        (parity.Case(lambda x: X, np.array([{}])), "args[0] has the dtype object"),
        (parity.Case(double, X, expected=lambda: None), "returned None"),
    ],
)
def test_what_cannot_be_stored_is_named(bench, case, message):
    bench.define(lambda: case)
    assert message in text_of(bench.regen())


def test_a_generator_that_changes_a_setting_does_not_change_the_next_pin(bench):
    bench.define(lambda: jax.config.update("jax_enable_x64", True) or parity.Case(double, X, rtol=0, atol=0))
    assert bench.regen().status == "written"
    assert not jax.config.jax_enable_x64
