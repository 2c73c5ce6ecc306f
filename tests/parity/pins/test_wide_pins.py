"""Pins that carry a wide result or masks."""

import dataclasses
import functools
import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files.description import describe_pin
from param_decomp.parity.files.npz import pack
from param_decomp.parity.files.pin_format import FORMAT, MANIFEST, decode, encode, read_pin
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import details_of, raises_finding

pytestmark = pytest.mark.usefixtures("without_diagnosis")
X = jnp.asarray(np.random.default_rng(0).normal(size=(8, 32)), "bfloat16")
REAL = np.arange(8) < 5


def norm(x, eps=1e-5, last=lambda h: h * 0.1):
    power = jnp.square(x.astype("float32")).mean(-1, keepdims=True)
    return last(jnp.exp2(x / jnp.sqrt(power + eps).astype(x.dtype) * 1.442695))


BUG = functools.partial(norm, eps=2e-5)


@pytest.fixture
def pin(bench):
    return bench.write(lambda: parity.Case(norm, X))


def test_a_half_precision_pin_sees_a_faint_bug_even_when_frozen(bench, pin):
    assert "outputs when run in float32" in describe_pin(read_pin(bench.file))
    for checked in (pin, parity.frozen(bench.file)):
        assert not checked.check(norm).weakened
        assert not checked.check(functools.partial(norm, last=lambda h: h / 10)).weakened
        with raises_finding(Kind.ANOTHER_FORMULA):
            checked.check(BUG)


def test_a_float32_pin_passes_a_rewrite_of_the_same_precision_until_it_loses_an_element(bench):
    row = np.asarray(X[0], np.float32)
    pin = bench.write(lambda: parity.Case(jnp.expm1, np.float32([*row, 2e-3, 1e-6])))
    for checked in (pin, parity.frozen(bench.file)):
        assert checked.check(lambda x: jnp.where(x == 1e-6, jnp.expm1(x), jnp.exp(x) - 1)).ok
        with raises_finding(Kind.LOST_ELEMENT):
            checked.check(lambda x: jnp.exp(x) - 1)


def test_a_constant_that_only_a_lost_reference_rounds_is_imitated_or_named(bench):
    pin = bench.write(lambda: parity.Case(lambda x: jnp.exp2(x * 1.442695), X))
    report = pin.check(jnp.exp)
    assert report.kinds == {Kind.ROUNDED_CONSTANT} and report.caveats[0].details["side"] == "reference"
    report = parity.frozen(bench.file).check(
        lambda x: jnp.exp2(x.astype("float32") * 1.442695).astype(x.dtype)
    )
    assert report.kinds == {Kind.CONSTANT_AS_PINNED}
    with raises_finding(Kind.LOST_CONSTANTS) as caught:
        parity.frozen(bench.file).check(jnp.exp)
    assert details_of(caught.value.report, Kind.LOST_CONSTANTS)["sizes"][0] == pytest.approx(
        1.44531, abs=5e-6
    )


W = jnp.asarray(np.random.default_rng(1).normal(size=(32, 32)) / 5, "bfloat16")


def layer(x, w=W, width=32, approximate=False):
    return jax.nn.gelu(x @ w * width**-0.5, approximate)


@pytest.mark.parametrize(
    "edit", [{"approximate": True}, {"width": 31.5}, {"w": W * 1.008}], ids=["gelu", "scale", "weights"]
)
def test_an_edited_reference_does_not_take_the_place_of_its_pin(bench, edit):
    bench.write(lambda: parity.Case(layer, X))
    edited = functools.partial(layer, **edit)
    for pin in (bench.define(lambda: parity.Case(edited, X)), parity.frozen(bench.file)):
        with raises_finding(Kind.ANOTHER_FORMULA):
            pin.check(edited)
    assert bench.regen().status == "moved"


def test_a_table_that_only_a_lost_reference_held_is_inconclusive(bench):
    table = jnp.asarray(np.cos(np.arange(32)), "bfloat16")
    pin = bench.write(lambda: parity.Case(lambda x: x * table, X))
    computed = lambda x: x * jnp.cos(jnp.arange(32.0)).astype(x.dtype)
    assert not pin.check(computed).weakened
    with raises_finding(Kind.LOST_TABLES, parity.Inconclusive):
        parity.frozen(bench.file).check(computed)
    with pytest.raises(parity.Mismatch):
        parity.frozen(bench.file).check(lambda x: computed(x) * 1.25)


def rewrite_as_format_1(file):
    """Take out of a pin what the first release did not write."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members[MANIFEST]) | {"format": 1}
    del manifest["wide"]
    for leaf in (about := manifest["noise"]["about"])["leaves"]:
        about["element_limit"], _ = leaf.pop("element_limit"), leaf.pop("coarse")
    file.write_bytes(pack(members | {MANIFEST: json.dumps(manifest).encode()}))


def test_an_early_pin_with_half_precision_only_inside_is_weakened_too(bench):
    mixed = lambda x: norm(x.astype("bfloat16")).astype("float32")
    pin = bench.write(lambda: parity.Case(mixed, X.astype("float32")))
    rewrite_as_format_1(bench.file)
    assert Kind.PIN_WITHOUT_WIDE_RESULT in pin.check(mixed).kinds


def test_a_faint_change_to_code_that_both_sides_share_fails_and_moves_the_pin(bench, pin):
    changed = bench.define(lambda: parity.Case(BUG, X))
    with raises_finding(Kind.REFERENCE_CHANGED):
        changed.check(BUG)
    assert bench.regen().status == "moved"


def test_a_pin_without_a_wide_result_needs_its_reference_until_it_is_forced(bench, pin):
    rewrite_as_format_1(bench.file)
    with raises_finding(Kind.ANOTHER_FORMULA):
        pin.check(BUG)
    assert Kind.HALF_PRECISION_ONLY in parity.frozen(bench.file).check(BUG).kinds
    assert (bench.regen().status, read_pin(bench.file).format) == ("current", 1)
    assert (bench.regen(force=True).status, read_pin(bench.file).format) == ("rewritten", FORMAT)
    with pytest.raises(parity.Mismatch):
        pin.check(BUG)


def test_a_wide_result_that_does_not_fit_its_output_is_damage(bench, pin):
    record = decode(content := bench.file.read_bytes())
    assert encode(record) == content
    cut = {path: value[:1] for path, value in record.wide.values.items()}
    bench.file.write_bytes(
        encode(dataclasses.replace(record, wide=dataclasses.replace(record.wide, values=cut)))
    )
    with pytest.raises(parity.PinError, match="wide result for output does not fit"):
        pin.check(norm)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_pin_keeps_its_masks(bench, elsewhere):
    x = X.astype("float32")
    expected = np.sin(np.asarray(x)) if elsewhere else None
    pin = bench.write(lambda: parity.Case(jnp.sin, x, expected=expected, where=REAL))
    assert "where=5 of 8 positions" in describe_pin(read_pin(bench.file))
    for checked in (pin, parity.frozen(bench.file)):
        assert checked.check(lambda x: jnp.sin(x).at[5].set(np.nan)).ok
        with pytest.raises(parity.Mismatch):
            checked.check(lambda x: jnp.sin(x).at[4].set(0))
    assert bench.regen().status == "current"
    narrower = bench.define(lambda: parity.Case(jnp.sin, x, expected=expected, where=np.arange(8) < 4))
    with pytest.raises(parity.PinError, match="stale(?s:.*)where="):
        narrower.check(jnp.sin)
    assert bench.regen().status == "moved"


def test_a_pin_keeps_what_precision_it_accepts(bench):
    x, cast = jnp.asarray(X, "float32") / 3, lambda x: jnp.tanh(x.astype("bfloat16").astype(x.dtype))
    pin = bench.write(lambda: parity.Case(jnp.tanh, x, allow_less_precise=True))
    for checked in (pin, parity.frozen(bench.file)):
        assert checked.check(cast).ok
        with raises_finding(Kind.LESS_PRECISE):
            checked.check(cast, allow_less_precise=False)
        with raises_finding(Kind.VALUES_DIFFER):
            checked.check(lambda x: cast(x) * 1.0001)


def test_zeros_that_come_of_cancelling_can_be_pinned(bench):
    residue, x = lambda x: (x - x.mean()).mean(), jnp.asarray(X, "float32") / 3
    pin = bench.write(lambda: parity.Case(residue, x, expected=np.zeros((), "float32")))
    assert pin.check(residue).ok
    with pytest.raises(parity.Mismatch):
        pin.check(lambda x: residue(x) + 1e-4)


def test_outputs_of_which_nothing_is_learnt_are_not_pinned(bench):
    bench.define(lambda: parity.Case(jnp.multiply, X, jnp.zeros_like(X)))
    assert bench.regen().status == "refused" and not bench.file.exists()
