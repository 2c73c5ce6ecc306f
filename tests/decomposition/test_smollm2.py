"""A real checkpoint, downloaded by name. The example makes the checks, so that CI runs the model once."""

import dataclasses
import re
import runpy
import sys

import pytest

from param_decomp.parity.settings import settings

LOCATED = r"with 1e-05 for 1.1e-05 at .*target\.py:\d+.*\n.*iteration 0\)\n.*mean_square \+ epsilon"


@pytest.fixture
def example(pytestconfig, capsys, monkeypatch):
    """Runs the example with some flags, and gives what each of its checks printed."""
    # Locating gives up after a time, which must not decide this test on a busy machine.
    patient = dataclasses.replace(settings(), locate_seconds=1800)
    monkeypatch.setattr("param_decomp.parity.checks.explanation.settings", lambda: patient)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["smollm2.py", *flags])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / "smollm2.py"), run_name="__main__")
        return re.split(r"^\d\. .*\n", capsys.readouterr().out, flags=re.M)[1:]

    return run


@pytest.mark.sweep
@pytest.mark.slow
def test_smollm2_agrees_across_layouts_and_with_transformers_and_a_wrong_epsilon_is_located(example):
    layouts, transformers, wrong_epsilon = example()
    assert layouts.startswith("pass: 30 leaves")
    assert transformers.startswith("transformers_logits/smollm2: pass")
    assert re.search(LOCATED, wrong_epsilon), wrong_epsilon


@pytest.mark.slow
@pytest.mark.sweep
def test_smollm2_in_bfloat16_agrees_across_layouts_and_a_wrong_epsilon_is_located(example):
    layouts, wrong_epsilon = example("--bfloat16")
    assert layouts.startswith("pass: 1 leaf") and "weakened" not in layouts
    assert re.search(LOCATED, wrong_epsilon), wrong_epsilon
