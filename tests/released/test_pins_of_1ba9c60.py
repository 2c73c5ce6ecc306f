"""Pins that 1ba9c60 wrote still work, each with its generator in a project of its own."""

import importlib
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

KEPT = Path(__file__).with_name("pins_of_1ba9c60")
WITH_INPUTS = ["plain-float32", "plain-bfloat16", "with_gradients", "made_elsewhere", "near_a_tie"]
NAMES = [*WITH_INPUTS, "without_inputs"]


@pytest.fixture
def old(project):
    """The generators' module. Locating is off, since it takes seconds and reads nothing more of a pin."""
    (project / "pyproject.toml").write_text('[tool.parity]\ngenerators = ["."]\nlocate_seconds = 0')
    shutil.copy(KEPT / "old_generators.py", project)
    shutil.copytree(KEPT, project / "pins/old_generators", ignore=shutil.ignore_patterns("*.py"))
    return importlib.import_module("old_generators")


def file_of(name):
    return f"pins/old_generators/{name}.npz"


def through_its_generator(old, name, candidate):
    generator, _, dtype = name.partition("-")
    return getattr(old, generator).check(candidate, **({"dtype": dtype} if dtype else {}))


def frozen(old, name, candidate):
    return parity.frozen(file_of(name)).check(candidate)


@pytest.mark.parametrize(
    "check, name", [*((through_its_generator, n) for n in NAMES), *((frozen, n) for n in WITH_INPUTS)]
)
def test_a_pin_passes_its_reference_and_fails_a_bug(old, check, name):
    reference = old.routed if name == "near_a_tie" else old.layer
    assert check(old, name, reference).ok
    # The fixed tolerance of float32 would let this pass, so only the stored noise can catch it.
    factor = 1.1 if name == "plain-bfloat16" else 1.00003
    with pytest.raises(parity.Mismatch):
        check(old, name, lambda *args: reference(*args) * factor)


@pytest.mark.parametrize("check", [through_its_generator, frozen])
def test_stored_gradients_fail_a_bug_that_leaves_the_outputs_alone(old, check):
    with pytest.raises(parity.Mismatch, match="gradient"):
        check(old, "with_gradients", lambda x, w: old.layer(x, w + (w - jax.lax.stop_gradient(w)) / 1000))


@pytest.mark.parametrize("check", [through_its_generator, frozen])
def test_a_fragile_decision_that_goes_the_other_way_is_inconclusive_and_a_firm_one_fails(old, check):
    pinned = parity.load(file_of("near_a_tie"))["output"]
    other = 1 if np.allclose(pinned[0], old.X[2] * 1.1) else 2
    with pytest.raises(parity.Inconclusive):
        check(old, "near_a_tie", lambda scores, values: jnp.asarray(values)[jnp.array([other, 0])] * 1.1)
    with pytest.raises(parity.Mismatch):
        check(old, "near_a_tie", lambda scores, values: jnp.asarray(values)[jnp.array([3 - other, 1])] * 1.1)


def test_a_pin_without_inputs_cannot_be_frozen(old):
    with pytest.raises(parity.PinError, match="store_inputs=False"):
        frozen(old, "without_inputs", old.layer)


@pytest.mark.parametrize("name", NAMES)
def test_a_pin_can_be_loaded_shown_and_diffed(old, command, name):
    output = parity.load(file_of(name))["output"]
    assert output.dtype.name == ("bfloat16" if name == "plain-bfloat16" else "float32")
    if name == "near_a_tie":
        np.testing.assert_allclose(output[1], old.X[0] * 1.1, rtol=1e-6)
    else:
        np.testing.assert_allclose(output.astype("float32"), np.tanh(old.X @ old.W), atol=0.01)

    assert f"{output.dtype.name}{list(output.shape)}" in command("show", file_of(name), status=0)
    for factor, status in ((1, 0), (2, 1)):
        np.savez("ours.npz", output=output * output.dtype.type(factor))
        command("diff", "ours.npz", file_of(name), "--key=output", "--void-dtype=bfloat16", status=status)


def test_every_pin_is_current_and_regen_leaves_its_bytes_alone(old, command):
    assert f"{len(NAMES)} current" in command("regen", "--check", status=0)
    command("regen", status=0)
    assert all(Path(file_of(name)).read_bytes() == (KEPT / f"{name}.npz").read_bytes() for name in NAMES)
