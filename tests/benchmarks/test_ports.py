"""Four public checkpoints, cut to two layers, against their ports."""

import ast
from pathlib import Path

import pytest

from benchmarks.ports.bugs import LAST, LATER, TUNED

ROOT = Path(__file__).parents[2]
# CI runs each port in one dtype.
IN_CI = {"minilm": "bfloat16", "gpt2": "float32", "resnet": "float32", "smollm2": "bfloat16"}


@pytest.mark.parametrize("name", IN_CI)
def test_each_bug_edits_one_place_of_its_port_and_leaves_valid_code(name):
    folder = ROOT / ("param_decomp/decomposition" if name == "smollm2" else "examples/ports")
    for bug in (bug for bugs in (TUNED, LATER, LAST) for bug in bugs.get(name, ())):
        text = (folder / bug.file).read_text()
        assert text.count(bug.old) == 1, bug.name
        assert ast.dump(ast.parse(text.replace(bug.old, bug.new))) != ast.dump(ast.parse(text)), bug.name


@pytest.mark.sweep_after(4)
@pytest.mark.slow
@pytest.mark.xdist_group("ports")
@pytest.mark.parametrize(
    "name, dtype",
    [
        pytest.param(name, dtype, marks=[pytest.mark.sweep] * (dtype != IN_CI[name]))
        for name in IN_CI
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_port_passes(name, dtype, tmp_path):
    # Importing transformers takes seconds, which no other test should pay.
    from benchmarks.ports.checkpoints import CHECKPOINTS
    from benchmarks.ports.scoring import Trial

    report = Trial(CHECKPOINTS[name], dtype, tmp_path).outcome().report
    assert report.ok and not report.weakened, report
