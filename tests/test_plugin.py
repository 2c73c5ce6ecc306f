"""The pytest plugin, through miniature projects."""

import re
import sys
from pathlib import Path

import pytest

from tests.parity.profiles.miniature import CHECKS

ROOT = Path(__file__).parents[1]

SUITE = """
import pytest
from checks import check

@pytest.fixture
def checked():
    check(0.3, "in a fixture")

def test_tight(checked):
    check(0.9, "tight")

@pytest.mark.parametrize("n", range(6))
def test_loose(n):
    check(n / 100)

def test_many():
    for n in range(50):
        check(0.5 if n == 7 else 0.1, "\\x1b[2Jmany")

def test_expects_a_failure():
    with pytest.raises(AssertionError):
        check(40.0, "planted")
"""

STRANGER = """
import os, sys

def test_nothing_of_ours_is_there():
    assert not {"jax", "numpy", "param_decomp"} & sys.modules.keys()
    variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
    with open("seen", "w") as file:
        print(sorted(variables.items()), sys.path, file=file)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """A plain `pytest` with only xdist and what `arguments` ask for."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    # pytester puts the working folder on PYTHONPATH, which would hide what the plugin does.
    return lambda *arguments: pytester.run(
        "env", f"PYTHONPATH={ROOT}", sys.executable, "-Pm", "pytest", "-q", "-p", "xdist", *arguments
    )


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_checks_closest_to_their_limit_are_printed(pytester, run, workers):
    pytester.makepyfile(checks=CHECKS, test_it=SUITE)
    result = run("-p", "parity", workers, "--junitxml=out.xml")
    result.assert_outcomes(passed=9)
    result.stdout.fnmatch_lines(
        [
            "*parity: 58 checks, closest to their limit first*",
            "*90.0%  test_it.py::test_tight  tight",
            "*50.0%  test_it.py::test_many  \\x1b[[]2Jmany",
            "*30.0%  test_it.py::test_tight  in a fixture",
            "*5.0%  test_it.py::test_loose[[]5[]]  line 13",
            "*4.0%*",
            "9 passed*",
        ],
        consecutive=True,
    )
    assert "parity" not in re.sub(r'hostname="[^"]*"', "", (pytester.path / "out.xml").read_text())


def test_a_failure_comes_first_and_a_crashed_worker_loses_no_earlier_check(pytester, run):
    source = """
        import os
        from checks import check
        def test_passes(): check(0.9)
        def test_fails(): check(None)
        def test_crashes(): os._exit(1)
    """
    pytester.makepyfile(checks=CHECKS, test_it=source)
    result = run("-p", "parity", "-n1", "--max-worker-restart=0")
    result.stdout.fnmatch_lines(["*parity: 2 checks*", "* fail  *test_fails*", "*90.0%*"], consecutive=True)


def test_every_weakened_check_is_listed_with_its_reason_however_far_from_its_limit(pytester, run):
    source = """
        from checks import check
        def test_it():
            check(0.9, "close", weakened=("no \\x1b[2Jtrace",))
            for n in range(4): check(0.5, f"sound {n}")
            check(0.0, "far", weakened=("no \\x1b[2Jtrace",))
    """
    pytester.makepyfile(checks=CHECKS, test_it=source)
    result = run("-p", "parity")
    result.stdout.fnmatch_lines(
        [
            "*90.0%*close  (weakened)",
            *["*50.0%*sound ?"] * 4,
            "weakened: no \\x1b[[]2Jtrace",
            "*90.0%  test_it.py::test_it  close",
            "* 0.0%  test_it.py::test_it  far",
        ],
        consecutive=True,
    )


def test_a_check_whose_module_is_first_imported_by_the_test_counts_and_needs_no_jax(pytester, run):
    source = """
        import sys
        def test_it():
            from checks import check
            check(0.5)
            assert not {"jax", "numpy"} & sys.modules.keys()
    """
    pytester.makepyprojecttoml("[tool.parity]")
    pytester.makepyfile(checks=CHECKS, test_it=source)
    run("-p", "parity").stdout.fnmatch_lines(["*parity: 1 check,*", "1 passed*"])


def test_a_suite_that_does_not_use_us_sees_no_change(pytester, run):
    pytester.makepyprojecttoml("[tool.other]")
    pytester.makepyfile(**{"tests/test_it": STRANGER, "fixtures/data": "X = 1"})

    def observed(*plugin):
        result = run(*plugin, "-n1", "--junitxml=out.xml")
        result.assert_outcomes(passed=1)
        texts = [result.stdout.str(), (pytester.path / "out.xml").read_text()]
        return [re.sub(r"\d", "", text) for text in texts], (pytester.path / "seen").read_text()

    assert observed("-p", "parity") == observed()


def test_workers_of_a_suite_that_uses_us_get_the_defaults_before_an_import_can_start_jax(pytester, run):
    source = """
        import os
        from param_decomp import parity
        AT_IMPORT = os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")
        def test_it(): assert AT_IMPORT == "false"
    """
    pytester.makepyfile(source)
    run("-p", "parity", "-n1").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "sign, content",
    [
        ("pyproject.toml", "[tool.parity]"),
        ("fixtures/old.py", "from param_decomp import parity"),
        ("tests/pins/test_it/logits.npz", ""),
        ("tests/test_it.py", "import param_decomp.parity\nimport flat, nested\ndef test_it(): pass"),
    ],
)
def test_a_project_that_uses_us_is_importable_from_a_subfolder(pytester, run, monkeypatch, sign, content):
    files = {
        "pyproject.toml": "",
        "flat.py": "",
        "src/nested.py": "",
        "tests/test_it.py": "import flat, nested\ndef test_it(): pass",
        sign: content,
    }
    for name, text in files.items():
        (pytester.path / name).parent.mkdir(parents=True, exist_ok=True)
        (pytester.path / name).write_text(text)
    monkeypatch.chdir("tests")
    run("-p", "parity").assert_outcomes(passed=1)
