"""Drift in inputs that a pin does not store neither hides a bug nor fails correct code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import details_of, raises_finding

pytestmark = pytest.mark.usefixtures("without_diagnosis")

RNG = np.random.default_rng(0)
W32, X32 = RNG.normal(size=(64, 64)).astype("float32") / 8, RNG.normal(size=(16, 64)).astype("float32")
W, X = jnp.asarray(W32, "bfloat16"), jnp.asarray(X32, "bfloat16")
THROUGH_FLOAT16 = jnp.asarray(W32.astype("float16"), "bfloat16")
ONE_ULP = W.at[3, 5].set(jnp.nextafter(W[3, 5], jnp.bfloat16(9)))
OLD = RNG.normal(size=4000).astype("float32")
SPREAD = OLD * (1 + 2e-6 * RNG.normal(size=4000)).astype("float32")
CONCENTRATED = np.where(np.arange(4000) == 7, OLD + np.float32(1e-4), OLD)
double = lambda x: x * 2


def mlp(w, x, approximate=True):
    return jax.nn.gelu(x @ w, approximate) @ w


def drift(bench, reference, old, new, edited=None, **options):
    bench.write(lambda: parity.Case(reference, *old, store_inputs=False, **options))
    return bench.define(lambda: parity.Case(edited or reference, *new, store_inputs=False, **options))


@pytest.mark.parametrize("w", [THROUGH_FLOAT16, ONE_ULP], ids=["spread", "one element"])
def test_an_unchanged_reference_judges_as_sharply_as_ever(bench, w):
    pin = drift(bench, mlp, (W, X), (w, X))
    report = pin.check(mlp)
    assert Kind.JUDGED_BY_LIVE_REFERENCE in report.kinds and not report.weakened
    with raises_finding(Kind.ANOTHER_FORMULA):
        pin.check(lambda w, x: mlp(w, x, False))
    assert bench.regen().status == "current"


def test_a_reference_on_other_lines_is_unchanged(bench):
    first = lambda x: jnp.where(x > 0, x * 2, x)
    moved = lambda x: jnp.where(x > 0, x * 2, x)
    assert not drift(bench, first, (OLD,), (CONCENTRATED,), moved).check(first).weakened


def test_a_warm_check_does_not_call_the_reference(bench):
    calls = []
    pin = drift(bench, lambda x: calls.append(1) or x * 2, (OLD,), (SPREAD,), rtol=0, atol=0)
    pin.check(double)
    calls.clear()
    assert pin.check(double).ok and not calls


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: lambda x: x * factor,
        lambda factor: lambda x: x * jnp.asarray(np.full(4000, factor, "float32")),
        lambda factor: lambda x: (x * 2, factor),
    ],
    ids=["literal", "table", "Python output"],
)
def test_an_edit_to_shared_code_does_not_pass_and_the_old_code_does(bench, make):
    pin = drift(bench, make(2.0), (OLD,), (SPREAD,), make(2.5))
    with pytest.raises(parity.Mismatch):
        pin.check(make(2.5))
    assert pin.check(make(2.0)).ok
    assert bench.regen().headline == "outputs changed"


@pytest.mark.parametrize("has_digest", [True, False])
def test_a_reference_that_may_have_changed_weakens_the_check_by_what_it_states(bench, has_digest):
    pin = drift(bench, double, (OLD,), (SPREAD,), (lambda x: x + x) if has_digest else double)
    if not has_digest:
        bench.edit_record(program=None)
    report = pin.check(double)
    assert report.weakened and bench.regen().status == "current"
    error = details_of(report, Kind.REFERENCE_HELD_WITH_DRIFT)["smallest"]
    with pytest.raises(parity.Mismatch):
        pin.check(lambda x: x * (2 + error))
    seen, unseen = (lambda x: x * (2 + 3 * error)), (lambda x: x * (2 + error))
    assert bench.define(lambda: parity.Case(unseen, SPREAD, store_inputs=False)).check(unseen).weakened
    with pytest.raises((parity.Mismatch, parity.PinError)):
        bench.define(lambda: parity.Case(seen, SPREAD, store_inputs=False)).check(seen)


def test_without_a_reference_the_pins_own_tolerance_comes_first(bench):
    new = np.nextafter(OLD, np.float32(9))
    report = drift(bench, double, (OLD,), (new,), expected=lambda: OLD * 2).check(double)
    assert Kind.INPUTS_MOVED_BY_ROUNDING in report.kinds and not report.weakened


def test_a_pass_that_needs_the_allowance_is_weakened_and_a_plain_bug_fails(bench):
    pin = drift(bench, double, (OLD,), (SPREAD,), expected=lambda: OLD * 2)
    report = pin.check(double)
    assert report.weakened and 1e-6 < details_of(report, Kind.DRIFT_ALLOWED_FOR)["smallest"] < 1e-4
    for wrong in (lambda x: x * 2.02), (lambda x: x[:4]), (lambda x: x * jnp.nan):
        with pytest.raises(parity.Mismatch):
            pin.check(wrong)


TIE = np.float32([1, 1, 0.5])


@pytest.mark.filterwarnings("ignore:no noise could be measured")
@pytest.mark.parametrize(
    "reference, old, new",
    [
        (double, OLD, CONCENTRATED),
        (lambda x: x - 1000, OLD + 1000, np.nextafter(OLD + 1000, np.float32(0))),
        (lambda x: np.argmax(np.asarray(x)), TIE, TIE + np.float32([0, 2**-23, 0])),
    ],
    ids=["concentrated", "magnified", "a flip"],
)
def test_a_failure_that_drift_can_explain_is_stale_and_regen_leads_out(bench, reference, old, new):
    bench.write(lambda: parity.Case(reference, old, expected=lambda: reference(old), store_inputs=False))
    pin = bench.define(
        lambda: parity.Case(reference, new, expected=lambda: reference(new), store_inputs=False)
    )
    with pytest.raises(parity.PinError, match="(?s)is stale.*--force --accept"):
        pin.check(reference)
    assert bench.regen().status == "moved"
    assert bench.regen(force=True, accept=True).status == "replaced"
    assert pin.check(reference).ok


def test_concentrated_drift_is_stale_for_a_pin_without_a_digest(bench):
    pin = drift(bench, double, (OLD,), (CONCENTRATED,))
    bench.edit_record(program=None)
    with pytest.raises(parity.PinError, match="is stale"):
        pin.check(double)
    assert bench.regen().headline == "inputs and outputs changed"
