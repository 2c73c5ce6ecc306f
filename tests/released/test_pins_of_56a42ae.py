"""Pins that 56a42ae wrote still work, each with its generator in a project of its own."""

import importlib
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from param_decomp import parity

KEPT = Path(__file__).with_name("pins_of_56a42ae")
NAMES = sorted(file.stem for file in KEPT.glob("*.npz"))
REFERENCES = {
    "with_a_constant": "scaled",
    "with_a_table": "tabled",
    "with_a_quantiser": "quantised",
    "mixed": "two_dtypes",
    "nnx_list": "listed",
}


@pytest.fixture
def old(project):
    """The generators' module. Locating is off, except in the test of the trail."""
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


def times(factor, fn):
    scale = lambda x: (x.astype("float32") * factor).astype(x.dtype)
    return lambda *args: jax.tree.map(scale, fn(*args))


@pytest.mark.parametrize(
    "check, name",
    [*((through_its_generator, n) for n in NAMES), *((frozen, n) for n in NAMES if n != "without_inputs")],
)
def test_a_pin_passes_its_reference_and_fails_a_faint_bug(old, check, name):
    reference = getattr(old, REFERENCES.get(name, "layer"))
    if name == "scalar_gradients":
        reference = lambda x, w: old.layer(x, w).sum()
    assert check(old, name, reference).ok
    # Only the stored noise can catch this factor and, in half precision, only the stored wide result.
    factor = {"made_elsewhere": 1.1, "with_a_table": 1.0005}.get(name, 1.00005)
    with pytest.raises(parity.Mismatch):
        check(old, name, times(factor, reference))


@pytest.mark.parametrize("check", [through_its_generator, frozen])
def test_the_stored_constants_let_a_reciprocal_pass(old, check):
    assert check(old, "with_a_constant", lambda x, w: old.layer(x, w) / 10).ok


@pytest.mark.parametrize("check", [through_its_generator, frozen])
def test_the_stored_mask_leaves_its_rows_out(old, check):
    assert check(old, "masked_gradients", lambda x, w: old.layer(x, w) * old.ROWS[:, None]).ok


def test_the_stored_trail_locates_a_bug(old, project):
    (project / "pyproject.toml").write_text('[tool.parity]\ngenerators = ["."]')
    with pytest.raises(parity.Mismatch) as caught:
        frozen(old, "plain-float32", lambda x, w: jnp.sin(x @ w))
    assert caught.value.report.divergence.operation == "sin"


@pytest.mark.parametrize("name", NAMES)
def test_a_pin_can_be_shown_and_diffed(old, command, name):
    assert "output" in command("show", file_of(name), status=0)
    command("diff", file_of(name), file_of(name), status=0)


def test_every_pin_is_current_and_regen_leaves_its_bytes_alone(old, command):
    pytest.importorskip("torch")
    assert f"{len(NAMES)} current" in command("regen", status=0)
    assert all(Path(file_of(name)).read_bytes() == (KEPT / f"{name}.npz").read_bytes() for name in NAMES)


def test_a_frozen_nnx_list_reaches_a_jitted_candidate_with_only_the_keys_of_its_arrays(old):
    def candidate(layers, x):
        assert {key: list(layer) for key, layer in layers.items()} == {0: ["w"], 1: ["w"]}
        return old.listed(layers, x)

    assert frozen(old, "nnx_list", jax.jit(candidate)).ok


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_scalars_trail_locates_a_bug_in_the_backward_pass(old, project, command, is_rewritten):
    (project / "pyproject.toml").write_text('[tool.parity]\ngenerators = ["."]')
    if is_rewritten:
        command("regen", "--force", "old_generators/scalar_gradients", status=0)
    faulty = jax.custom_vjp(lambda x: x)
    faulty.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * 1.001,))

    def candidate(x, w):
        h = x @ w
        h = faulty(h)
        return jnp.tanh(h).sum()

    with pytest.raises(parity.Mismatch) as caught:
        frozen(old, "scalar_gradients", candidate)
    assert "cotangent * 1.001" in caught.value.report.divergence.candidate.text, caught.value

    ignoring = jax.custom_vjp(lambda x: x)
    ignoring.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.ones(()),))
    with pytest.raises(parity.Mismatch) as caught:
        frozen(old, "scalar_gradients", lambda x, w: ignoring(old.layer(x, w).sum()))
    # The released trail starts from a cotangent of 1, at which this rule is right.
    assert (caught.value.report.divergence.candidate is not None) == is_rewritten, caught.value
