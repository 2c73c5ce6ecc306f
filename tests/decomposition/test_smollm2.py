"""A real checkpoint, downloaded by name. The example makes the checks, so that CI runs the model once."""

import re
import runpy
import sys

import pytest


@pytest.fixture
def _compile_once_and_quickly():
    """Overrides conftest.py's: at this size, optimising pays."""


@pytest.mark.slow
def test_smollm2_agrees_across_layouts_and_with_transformers_and_a_wrong_epsilon_is_located(
    pytestconfig, capsys, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["smollm2.py"])
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "smollm2.py"), run_name="__main__")
    _, layouts, transformers, wrong_epsilon = re.split(r"^\d\. .*\n", capsys.readouterr().out, flags=re.M)
    assert layouts.startswith("pass: 30 leaves")
    assert transformers.startswith("transformers_logits/smollm2: pass")
    assert re.search(r"candidate .*target\.py:\d+ .*iteration 0\)\n.*mean_square \+ epsilon", wrong_epsilon)
