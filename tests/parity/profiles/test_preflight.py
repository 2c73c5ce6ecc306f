"""The probe, for real: what it confirms, and each way in which a profile fails it."""

import time
import types

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.processes import machine
from param_decomp.parity.processes.packages import Release
from param_decomp.parity.profiles import launch as launching
from param_decomp.parity.profiles import preflight, survey
from param_decomp.parity.profiles.setup import builds
from param_decomp.parity.profiles.table import Profile
from param_decomp.parity.settings import settings

PATIENT = 300


def inspect(project, seconds=PATIENT, **row):
    return preflight.inspect(launching.launch(Profile("tried", **row), project.root), seconds)


def pretending(**facts):
    """A prefix that answers as the probe would."""
    event = f'{{"kind": "probe", "canary": {{}}, "machine": {facts}}}'.replace("'", '"')
    return ("sh", "-c", f"echo Welcome; echo '@parity {event}'")


def test_a_flag_that_this_jaxlib_lacks_is_named(project):
    with pytest.raises(preflight.UnavailableError, match="does not know --xla_cpu_no_such_flag=1"):
        inspect(project, env={"XLA_FLAGS": "--xla_cpu_no_such_flag=1"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "row, message",
    [
        ({"env": {"XLA_FLAGS": "--xla_cpu_enable_fast_math=perhaps"}}, "does not accept the value perhaps"),
        ({"platform": "abacus"}, "JAX finds no abacus device"),
    ],
)
def test_a_bad_value_or_a_missing_platform_is_named(project, row, message):
    with pytest.raises(preflight.UnavailableError, match=message):
        inspect(project, **row)


@pytest.mark.parametrize(
    "row, message",
    [
        ({"prefix": ("no-such-program",)}, "Cannot start no-such-program"),
        ({"prefix": ("env",), "python": "no-such-python"}, "(?s)status 127.*`python` setting"),
        ({"needs": "abacus"}, "only on abacus"),
        ({"release": Release("jax", "0.8.0")}, "not set up. Run `parity profiles --setup tried`"),
        ({"platform": "cuda", "prefix": pretending(device="cpu")}, "finds no cuda device"),
    ],
)
def test_a_profile_that_cannot_run_here_says_why(project, row, message):
    with pytest.raises(preflight.UnavailableError, match=message):
        inspect(project, **row)


@pytest.mark.parametrize(
    "row, seconds, message",
    [
        ({"prefix": ("sh", "-c", "kill -SEGV $$")}, PATIENT, "killed by SIGSEGV"),
        ({"prefix": ("sh", "-c", "sleep 3600")}, 0.1, "did not start within 0.1 s"),
        ({"emulates": "arm64", "prefix": pretending(architecture="x86-64")}, PATIENT, "not on arm64"),
        ({"release": Release("jax", "0.8"), "prefix": pretending(jax="0.9.0")}, PATIENT, "imports jax 0.9.0"),
        ({"release": Release("optax", "1"), "prefix": pretending(optax="2")}, PATIENT, "imports optax 2"),
    ],
)
def test_a_crash_a_hang_or_an_impostor_is_an_error_even_under_all(
    project, monkeypatch, row, seconds, message
):
    monkeypatch.setattr(builds, "problem", lambda profile: None)
    if seconds < PATIENT:  # A faster clock shortens the wait for a stack that never comes.
        clock = types.SimpleNamespace(monotonic=lambda: 30 * time.monotonic(), sleep=time.sleep)
        monkeypatch.setattr("param_decomp.parity.processes.child.time", clock)
    with pytest.raises(UnusableError, match=message) as caught:
        inspect(project, seconds, **row)
    assert not isinstance(caught.value, preflight.UnavailableError)


def test_the_canary_speaks_for_another_jax_and_for_no_other_library(project, monkeypatch):
    monkeypatch.setattr(preflight, "inspect", lambda *_: preflight.ProbeResult({"jax": "0"}, {"sum": "same"}))
    choices = survey.choose(["jax==0.8.0", "Optax==0.2.2"], settings())
    runs = survey.run_all(choices, survey.Plan(settings(), None))
    assert {run.profile: run.moved for run in runs} == {"jax==0.8.0": [], "optax==0.2.2": None}


FLAKE = """
    import jax, jax.numpy as jnp, numpy as np
    from param_decomp import parity

    def model(x, w):
        return jnp.tanh(x @ w) * x + x

    @parity.pin
    def outputs():
        random = np.random.default_rng(0)
        return parity.Case(jax.jit(model), *random.normal(size=(2, 32, 32)).astype("float32"))

    @parity.pin
    def bits():
        random = np.random.default_rng(0)
        return parity.Case(jax.jit(model), *random.normal(size=(2, 32, 32)).astype("float32"), rtol=0, atol=0)

    def test_measured():
        outputs.check(jax.jit(model))

    def test_bit_exact():
        bits.check(jax.jit(model))
"""


@pytest.mark.slow
def test_a_bit_exact_pin_fails_on_another_machine_while_the_measured_one_holds(project):
    other = "no-fma" if machine.architecture() == "x86-64" else "other-matmul"
    project.write("test_flake.py", FLAKE)
    project.settings("profiles.idle.env.UNUSED = '1'")
    assert project.parity("profiles", "--run", "native", "--", "parity", "regen").exit_code == 0
    result, runs = project.check("--profile", "idle", "--profile", other)
    verdicts = {
        (name, check["name"]): check["verdict"] for name, run in runs.items() for check in run["checks"]
    }
    assert verdicts == {
        ("idle", "test_flake/outputs"): "pass",
        ("idle", "test_flake/bits"): "pass",
        (other, "test_flake/outputs"): "pass",
        (other, "test_flake/bits"): "fail",
    }
    assert result.exit_code == 1 and runs["idle"]["moved"] == [] and runs[other]["moved"]
    assert "XLA_FLAGS: not set -> --xla_cpu_" in result.output
    assert (
        project.parity("profiles", "--run", other, "--", "parity", "regen", "--check", "*/outputs").exit_code
        == 0
    )
