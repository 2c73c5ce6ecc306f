"""Four public checkpoints, cut to two layers, against their ports."""

import pytest

from benchmarks.ports.bugs import LAST, LATER, TUNED

# CI runs each port in one dtype.
IN_CI = {"minilm": "bfloat16", "gpt2": "float32", "resnet": "float32", "smollm2": "bfloat16"}


def test_there_are_forty_bugs_and_twice_ten_more():
    assert [sum(map(len, bugs.values())) for bugs in (TUNED, LATER, LAST)] == [40, 10, 10]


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
