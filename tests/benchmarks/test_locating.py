import linecache

from click.testing import CliRunner

from benchmarks.detection.programs import FAMILIES
from benchmarks.detection.scoring import inputs
from benchmarks.locating import main, right_lines


def test_a_bug_in_a_rewrite_is_not_found_at_the_line_that_cuts_the_batch():
    family = FAMILIES["accumulation"]
    lines = right_lines(family.program, "scan: own token count", inputs(family, "float32", 1, seed=0))
    text = "".join(linecache.getline(*line) for line in lines)
    assert "own token count" in text
    assert "reshape" not in text


def test_lines_are_counted_by_outcome():
    result = CliRunner().invoke(main, "--family offset_variance --dtype float32")
    assert result.exit_code == 0, result.output
    assert "| float32 | formula bugs | 1 | 0 | 0 | 0 |" in result.output
    assert "| float32 | precision bugs | 1 | 0 | 0 | 0 |" in result.output
