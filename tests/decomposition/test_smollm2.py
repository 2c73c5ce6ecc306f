"""A real checkpoint, downloaded by name. The example makes the checks, so that CI runs the model once."""

import dataclasses
import re
import runpy
import sys

import pytest

from param_decomp.parity.settings import settings


@pytest.mark.slow
def test_smollm2_agrees_across_layouts_and_with_transformers_and_a_wrong_epsilon_is_located(
    pytestconfig, capsys, monkeypatch
):
    # Locating gives up after a time, which must not decide this test on a busy machine.
    patient = dataclasses.replace(settings(), locate_seconds=1800)
    monkeypatch.setattr("param_decomp.parity.checks.explanation.settings", lambda: patient)
    monkeypatch.setattr(sys, "argv", ["smollm2.py"])
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "smollm2.py"), run_name="__main__")
    _, layouts, transformers, wrong_epsilon = re.split(r"^\d\. .*\n", capsys.readouterr().out, flags=re.M)
    assert layouts.startswith("pass: 30 leaves")
    assert transformers.startswith("transformers_logits/smollm2: pass")
    located = r"candidate .*target\.py:\d+ .*iteration 0\)\n.*mean_square \+ epsilon"
    assert re.search(located, wrong_epsilon), wrong_epsilon
