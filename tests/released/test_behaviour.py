"""A program written against 1ba9c60: its settings, exit statuses, results and errors. Only add to it."""

import inspect
import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

X = np.float32([1, 2])

EVERY_SETTING = """
[tool.parity]
generators = ["made"]
tests = ["checks"]
matmul_precision = "highest"
locate_seconds = 60
locate_megabytes = 64.5
timeout = 900

[tool.parity.profiles.mine]
description = "a profile of my own"
env = {{ TEXT = "a b", NUMBER = 3, SWITCH = true }}
platform = "cpu"
prefix = ["env", "ROOT={{root}}"]
shell = false
python = '{python}'
directory = '{root}'
timeout = 600.5

[tool.parity.profiles.never-run]
jax = "0.8.0"

[tool.parity.profiles.prefix-as-text]
prefix = "sh -c"
shell = true
"""

GENERATOR = """
import numpy as np
from param_decomp import parity

@parity.pin(bias=[0, 1])
def biased(bias):
    return parity.Case(model, np.float32([1, 2]), np.float32([bias, bias]))

def model(x, bias):
    y = x * 3
    return y + bias
"""

TESTS = """
import jax, pytest
from param_decomp import parity

@pytest.mark.parity_devices(2)
def test_right():
    parity.assert_close(jax.device_count(), 2)

def test_wrong():
    parity.assert_close(1.0, 2.0)
"""


@pytest.fixture
def configured(project):
    """A project that gives every setting, with a generator and tests where the settings say."""
    (project / "pyproject.toml").write_text(EVERY_SETTING.format(python=sys.executable, root=project))
    for name, text in (("made/models.py", GENERATOR), ("checks/test_two.py", TESTS)):
        (project / name).parent.mkdir()
        (project / name).write_text(text)
    return project


def test_every_setting_is_accepted_and_a_profile_gives_its_variables_to_a_command(configured, command):
    write = 'echo "$TEXT,$NUMBER,$SWITCH,$JAX_PLATFORMS,$ROOT" > seen'
    assert "a profile of my own" in command("profiles", "--run", "mine", "--", "sh", "-c", write, status=0)
    assert (configured / "seen").read_text() == f"a b,3,true,cpu,{configured}\n"


@pytest.mark.parametrize("table", ["tool.parity", "tool.parity.profiles.mine"])
def test_an_unknown_setting_is_refused_by_name(project, command, table):
    (project / "pyproject.toml").write_text(f"[{table}]\ncolour = 1")
    assert "colour" in command("profiles", status=2)


@pytest.mark.parametrize("precision", ["highest", "high", "default", "float32", "tensorfloat32", "bfloat16"])
def test_functions_run_under_the_matmul_precision_that_is_set(project, precision):
    (project / "pyproject.toml").write_text(f'[tool.parity]\nmatmul_precision = "{precision}"')
    seen = set()

    def noting(x):
        seen.add(jax.config.jax_default_matmul_precision)
        return x

    parity.assert_parity(noting, noting, X, rtol=0, atol=0)
    assert seen == {precision}


def test_the_exit_statuses_of_regen_show_and_audit(configured, command):
    command("regen", "--check", status=1)
    command("show", "models/biased-0", status=2)
    command("audit", status=2)

    command("regen", status=0)
    command("regen", "--check", status=0)
    command("regen", "absent", status=2)
    command("show", "models/biased-0", status=0)
    # A bias of zero hides the line that adds it.
    command("audit", "models/biased-0", status=1)
    command("audit", "models/biased-1", status=0)


def test_the_exit_statuses_of_diff(project, command):
    np.save("a.npy", X)
    np.save("b.npy", X + 1)
    command("diff", "a.npy", "a.npy", status=0)
    command("diff", "a.npy", "b.npy", status=1)
    command("diff", "a.npy", "absent.npy", status=2)


@pytest.mark.parametrize(
    "words",
    [
        ("check", "--profile", "absent"),
        ("profiles", "--run", "absent", "--", "true"),
        ("merge", "absent.json"),
        ("absent",),
    ],
    ids=" ".join,
)
def test_a_name_that_means_nothing_gives_status_2(project, command, words):
    assert "absent" in command(*words, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("test, status", [("right", 0), ("wrong", 1)])
def test_check_and_merge_exit_as_the_tests_do(configured, command, test, status):
    command("check", "--json", "record.json", "--", "-k", test, status=status)
    assert f"test_{test}" in command("merge", "record.json", "--html", "page.html", status=status)
    assert f"test_{test}" in (configured / "page.html").read_text()


@pytest.mark.slow
def test_profiles_exits_with_1_if_its_command_fails(project, command):
    command("profiles", "--run", "native", "--", "python", "-c", "raise SystemExit(7)", status=1)


def test_the_package_runs_as_a_module():
    ran = subprocess.run([sys.executable, "-m", "param_decomp.parity", "-h"], capture_output=True, text=True)
    assert ran.returncode == 0 and "regen" in ran.stdout


def test_the_devices_marker_is_registered(pytestconfig):
    assert any(line.startswith("parity_devices(") for line in pytestconfig.getini("markers"))


@pytest.mark.parametrize("actual, verdict", [(X, "pass"), (X + 1, "fail"), (X[:1], "fail")])
def test_a_report_has_a_verdict_a_share_and_a_text(actual, verdict):
    report = parity.compare(actual, X)
    assert isinstance(report, parity.Report) and report.verdict == verdict and verdict in str(report)
    assert report.ok is bool(report) is (report.used <= 1) is (verdict == "pass")
    assert math.isinf(report.used) is (actual.shape != X.shape)


def test_a_baseline_judges_outputs():
    baseline = parity.measure(jnp.exp, X)
    assert isinstance(baseline, parity.Baseline)
    assert baseline.compare(np.exp(X)).ok and not baseline.compare(np.exp(X) * np.float32(1.00003)).ok


def test_a_divergence_has_a_file_a_line_an_operation_and_an_iteration():
    def reference(x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=2)[0]

    def candidate(x):
        return jax.lax.scan(lambda x, _: (jnp.cos(x), None), x, length=2)[0]

    found = parity.locate(candidate, reference, X)
    line = inspect.getsourcelines(candidate)[1] + 1
    assert isinstance(found, parity.Divergence) and f":{line}" in str(found)
    assert (found.file, found.line, found.operation, found.iteration) == (__file__, line, "cos", 0)
    assert parity.locate(reference, reference, X) is None


def test_a_timing_has_three_times_and_a_count():
    timing = parity.time_dispatch(jax.jit(lambda x: x + 1), X, repeats=2)
    assert timing.compile > 0 and 0 < timing.dispatch <= timing.completion and timing.recompiles == 0


def test_every_error_but_pin_error_is_an_assertion_error_and_none_catches_another():
    names = ["Mismatch", "Inconclusive", "DonationError", "DispatchError", "CollectiveError", "PinError"]
    errors = [getattr(parity, name) for name in names]
    assert [issubclass(error, AssertionError) for error in errors] == [True] * 5 + [False]
    assert issubclass(parity.PinError, Exception)
    assert all(issubclass(one, other) is (one is other) for one in errors for other in errors)


def test_a_mismatch_carries_its_report():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_close(X + 1, X)
    assert caught.value.report.verdict == "fail" and str(caught.value.report) in str(caught.value)
