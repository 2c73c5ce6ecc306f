"""Planting and scoring in the benchmark of named lines. Nothing here installs the zoo."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.lines import RewriteBug
from benchmarks.lines.__main__ import main
from benchmarks.lines.planting import Pair, edit_line, find_line
from benchmarks.lines.running import SETS, full_name, load_set
from benchmarks.lines.scoring import Outcome, Score, score, totals_table

PROGRAM = """import numpy as np
reference = lambda x: x + x
candidate = lambda x: 2 * x
arguments = lambda: (np.arange(4.0),)
"""
BUGS = """from benchmarks.lines import RewriteBug
BUGS = [RewriteBug("double", "triple", "2 * x", "3 * x"), RewriteBug("double", "harmless", "2 * x", "x * 2")]
"""


@pytest.fixture
def outside_set(tmp_path):
    (tmp_path / "double.py").write_text(PROGRAM)
    (tmp_path / "__init__.py").write_text(BUGS)
    return str(tmp_path)


def test_a_bug_is_planted_in_a_copy_that_is_then_removed(outside_set):
    with load_set(outside_set)[0].pair() as pair:
        assert (pair.candidate(1), pair.reference(1), pair.lines) == (3, 2, (3,))
        assert pair.candidate.__code__.co_filename == str(pair.file)
        assert "3 * x" in pair.file.read_text()
    assert not pair.file.exists() and pair.candidate.__module__ not in sys.modules
    assert Path(outside_set, "double.py").read_text() == PROGRAM


def test_an_edit_must_name_one_place_in_one_line():
    with pytest.raises(ValueError, match="not 3 times"):
        find_line(PROGRAM, "lambda")
    with pytest.raises(ValueError, match="once in line 2"):
        edit_line(PROGRAM, 2, "2 * x", "3 * x")
    with pytest.raises(ValueError, match="line break"):
        edit_line(PROGRAM, 3, "2 * x", "x\n")


@pytest.mark.slow
def test_labels_show_a_bug_that_changes_nothing(outside_set, without_diagnosis):
    assert CliRunner().invoke(main, [outside_set, "--labels", "-k", "triple"]).exit_code == 0
    result = CliRunner().invoke(main, [outside_set, "--labels"])
    assert result.exit_code == 1 and "2 of 3 verdicts" in result.output


def test_a_run_prints_a_row_for_each_bug(outside_set, without_diagnosis):
    rows = CliRunner().invoke(main, [outside_set]).output.splitlines()
    assert rows[0].split()[:2] == ["double/triple", "none"]
    assert rows[1].split()[:3] == ["double/harmless", "not", "caught"]


@pytest.mark.parametrize(
    "suspects, outcome",
    [
        ([("ours.py", 3), ("ours.py", 4)], Outcome.FIRST),
        ([("ours.py", 4), ("ours.py", 3)], Outcome.AMONG),
        ([("ours.py", 4), ("theirs.py", 3)], Outcome.MISSED),
        ([], Outcome.NONE),
    ],
)
def test_only_the_edited_line_of_the_edited_file_counts(suspects, outcome):
    pair = Pair(abs, abs, (), {}, Path("ours.py").resolve(), (3,))
    divergence = SimpleNamespace(suspects=suspects, confirmed=True)
    assert score("zoo", pair, "fail", divergence) == Score("zoo", outcome, True)


def test_the_totals_count_wrong_confirmations():
    scores = [Score("zoo", outcome, True) for outcome in (Outcome.FIRST, Outcome.AMONG, Outcome.MISSED)]
    table = totals_table([*scores, Score("rewrites", Outcome.MISSED)])
    assert "| zoo | 3 | 1 | 2 | 3 | 1 | 2 |" in table and "| all | 4 | 1 | 2 | 3 | 1 | 2 |" in table


@pytest.mark.parametrize("name", sorted(path.stem for path in SETS.glob("[!_.]*")))
def test_each_set_has_distinct_names_and_edits_that_leave_valid_code(name):
    bugs = load_set(name)
    assert len({full_name(bug) for bug in bugs}) == len(bugs)
    for bug in bugs:
        if isinstance(bug, RewriteBug):
            source = (bug.folder / f"{bug.program}.py").read_text()
            ast.parse(edit_line(source, find_line(source, bug.old), bug.old, bug.new))
