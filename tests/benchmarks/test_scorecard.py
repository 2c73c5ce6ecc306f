import dataclasses
import math

import pytest
from click.testing import CliRunner

from benchmarks.scorecard.__main__ import STORED, main
from benchmarks.scorecard.groups import all_groups, sample
from benchmarks.scorecard.scores import Change, Score, changes, read, write

BUG = Score("detection/norm/float32", 'a "bug", quoted', "fail", "fail", 30.0, False, "y = x, z")
GROUP = "detection/long_sum/float32"


@pytest.mark.parametrize(
    "before, after, change",
    [
        ({}, {"verdict": "pass", "line": ""}, Change.WRONG),
        ({"verdict": "pass"}, {}, Change.VERDICT),
        ({}, {"weakened": True}, Change.WEAKENED),
        ({}, {"line": "z = x"}, Change.LINE),
        ({}, {"share": 61.0}, Change.SHARE),
        ({}, {"share": math.inf}, Change.SHARE),
        ({}, {"share": 59.0}, None),
        ({"share": 0.0}, {"share": 0.15}, None),
        ({"share": math.inf}, {"share": math.inf}, None),
    ],
)
def test_a_check_is_listed_under_the_gravest_way_in_which_it_moved(before, after, change):
    moved = changes([dataclasses.replace(BUG, **before)], [dataclasses.replace(BUG, **after)])
    assert list(moved) == ([change] if change else [])


def test_a_check_that_only_one_side_has_is_listed():
    assert (list(changes([BUG], [])), list(changes([], [BUG]))) == ([Change.MISSING], [Change.NEW])


def test_scores_come_back_from_their_file(tmp_path):
    write(tmp_path / "scores.csv", scores := [BUG, dataclasses.replace(BUG, group="z", share=math.inf)])
    assert read(tmp_path / "scores.csv") == scores


def test_the_samples_of_many_commits_reach_every_group_and_each_has_every_suite():
    groups = sorted({score.group for score in read(STORED)})
    samples = [sample(groups, 0.03, f"commit {number}") for number in range(400)]
    assert {group for some in samples for group in some} == set(groups)
    assert all(len({group.split("/")[0] for group in some}) == 5 for some in samples)
    assert samples[0] == sample(groups, 0.03, "commit 0") != samples[1]


@pytest.mark.slow
def test_every_group_of_the_benchmarks_is_stored():
    assert set(all_groups()) == {score.group for score in read(STORED)}


@pytest.mark.slow
def test_the_command_fails_on_a_verdict_that_is_no_longer_right_until_that_is_stored(tmp_path):
    first, *rest = (score for score in read(STORED) if score.group == GROUP)
    file = tmp_path / "scores.csv"
    write(file, [dataclasses.replace(first, wanted="inconclusive", verdict="inconclusive"), *rest])
    run = lambda *words: CliRunner().invoke(main, [GROUP, "--file", str(file), *words])
    assert (result := run()).exit_code == 1 and f"{GROUP} / {first.check}: inconclusive" in result.output
    assert run("--update").exit_code == 0 and read(file)[0].verdict == first.verdict
