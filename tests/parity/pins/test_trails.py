"""A pin locates a failure by its trail, and tells a broken loader from a stale pin."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.files.pin_format import encode, read_pin
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import has_finding

from .project import text_of

RNG = np.random.default_rng(0)
WEIGHTS, X = RNG.normal(size=(12, 16, 16)).astype("f4") / 4, RNG.normal(size=(8, 16)).astype("f4")


def network(weights, x, gains=(1.5,) * 12):
    for i, gain in enumerate(gains):
        hidden = jnp.tanh(x @ weights[i])
        hidden = hidden * gain  # scaled
        x = x + jnp.sin(hidden) / 3
    return x


def case():
    return parity.Case(network, jnp.asarray(WEIGHTS), jnp.asarray(X))


def divergence(pin, layer, gain=1.501):
    gains = [gain if i == layer else 1.5 for i in range(12)]
    with pytest.raises(parity.Mismatch) as caught:
        pin.check(lambda weights, x: network(weights, x, gains))
    return caught.value.report.divergence


@pytest.fixture
def settings(bench, monkeypatch):
    monkeypatch.chdir(bench.root)
    return lambda text: (bench.root / "pyproject.toml").write_text(f"[tool.parity]\n{text}")


def test_a_frozen_pin_names_both_lines(bench):
    bench.write(case)
    found = divergence(parity.frozen(bench.file), 7)
    assert found.candidate.text.endswith("# scaled") and found.iteration == 7
    assert (found.reference.file, found.reference.line) == ("tests/parity/pins/test_trails.py", found.line)


@pytest.mark.slow
def test_a_trail_keeps_to_its_cap_and_says_where_it_is_thin(bench, settings):
    settings("trail_kilobytes = 9")
    bench.write(case)
    assert 6000 < len(read_pin(bench.file).trail) <= 9000
    early, late = (divergence(parity.frozen(bench.file), layer) for layer in (0, 11))
    assert all(x.confirmed and x.candidate.text.endswith("# scaled") for x in (early, late))
    unmended = divergence(
        parity.frozen(bench.file), 11, gain=np.linspace(1, 2, X.shape[-1], dtype=np.float32)
    )
    assert not unmended.confirmed and any("trail_kilobytes" in hint for hint in unmended.hints), unmended


@pytest.mark.parametrize("kilobytes, is_warned", [(0, False), (0.1, True)])
def test_a_pin_can_do_without(bench, settings, kilobytes, is_warned):
    settings(f"trail_kilobytes = {kilobytes}")
    bench.define(case)
    assert ("the pin has no trail" in text_of(bench.regen())) == is_warned
    assert "with 1.5 for 1.501" in divergence(parity.frozen(bench.file), 0).fix


def test_a_damaged_trail_changes_no_verdict(bench):
    bench.write(case)
    record = read_pin(bench.file)
    bench.file.write_bytes(encode(dataclasses.replace(record, trail=record.trail[:100])))
    assert parity.frozen(bench.file).check(network)
    assert divergence(parity.frozen(bench.file), 0).candidate.text.endswith("# scaled")


def test_a_pin_in_bfloat16_locates_by_its_wide_run(bench):
    def case():
        return parity.Case(network, jnp.asarray(WEIGHTS, jnp.bfloat16), jnp.asarray(X, jnp.bfloat16))

    bench.write(case)
    assert divergence(parity.frozen(bench.file), 2, gain=1.625).candidate.text.endswith("# scaled")


def test_no_weight_reaches_the_file_through_nnx_jit(bench):
    def case():
        model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
        return parity.Case(
            nnx.jit(lambda model, x: model(x)[:, :4]), model, jnp.ones((1, 256)), store_inputs=False
        )

    bench.write(case)
    assert bench.file.stat().st_size < 10_000


@pytest.mark.parametrize(
    "mistake, findings",
    [
        (lambda w: w | {"a": w["a"].T}, {Kind.NORM_MOVED: {}, Kind.INPUT_REORDERED: {}}),
        (
            lambda w: w | {"a": w["b"] + 0},
            {Kind.NORM_MOVED: {}, Kind.HOLDS_OTHER_INPUT: {"name": "args[0]['b']"}},
        ),
        (lambda w: w | {"a": w["a"][:8]}, {Kind.INPUT_RETYPED: {"now": "float32[8, 16]"}}),
    ],
)
def test_a_broken_loader_fails_the_check_and_names_the_leaf(bench, mistake, findings):
    forward = jax.jit(lambda w, x: x @ w["a"] @ w["b"])

    def generator(load):
        def case():
            weights = load({"a": WEIGHTS[0], "b": WEIGHTS[1]})
            return parity.Case(forward, weights, X, expected=X @ WEIGHTS[0] @ WEIGHTS[1], store_inputs=False)

        return case

    bench.write(generator(dict))
    with pytest.raises(parity.Mismatch) as caught:
        bench.define(generator(mistake)).check(forward)
    for kind, details in findings.items():
        assert has_finding(caught.value.report, kind, leaf="args[0]['a']", **details)
    assert "--accept" not in str(caught.value)
