"""The record as a file: merging several, and refusing bad ones."""

import json

import pytest

from param_decomp.parity.reports import record
from param_decomp.parity.reports.record import Check, FailedTest, ProfileRun
from tests.parity.profiles.miniature import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def run(used, **fields):
    check = Check("test_it.py::test_it", "logits", 3, "pass" if used <= 1 else "fail", used)
    return ProfileRun(
        "native", "passed" if used <= 1 else "failed", checks=[check], tests={"passed": 1}, **fields
    )


@pytest.mark.parametrize("first, second", [("x86.json", "arm.json"), ("x86/out.json", "arm/out.json")])
def test_reports_of_two_machines_merge_into_one_matrix(project, first, second):
    project.write(first, record.to_json([run(0.1, machine={"jax": "0.8.0", "cpu": "Zen"})]))
    project.write(second, "")
    (project.root / second).write_bytes(record.to_json([run(2.5)]).replace("\n", "\r\n").encode("utf-8-sig"))
    result = project.parity("merge", first, second, "--json", "both.json", "--html", "new/both.html")
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert result.exit_code == 1 and "jax 0.8.0, Zen" in lines
    assert lines[2:4] == ["x86/native arm/native test_it.py", "10.0% FAIL 2.5x test_it logits"]
    assert project.parity("merge", "both.json").output == result.output
    assert "arm/native" in (project.root / "new" / "both.html").read_text()


def altered(**fields):
    content = json.loads(record.to_json([run(0.1)]))
    content["profiles"][0]["checks"][0].update(fields)
    return json.dumps(content)


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "Cannot read"),
        ("", "not a parity report"),
        (altered()[:-40], "not a parity report"),
        ("[]", "no format"),
        ('{"format": 1, "profiles": []}', "no profiles"),
        ('{"format": 2}', "newer release"),
        ('{"format": 1, "profiles": [{}]}', "missing required field `profile`"),
        (altered(used="low"), "got `str` - at `$.profiles[0].checks[0].used`"),
        (altered(verdict="fine"), "'fine' - at `$.profiles[0].checks[0].verdict`"),
        (
            altered(report={"leaves": [], "divergence": {"summary": "", "growth": [{}]}}),
            "divergence.growth[0]",
        ),
    ],
)
def test_a_bad_report_is_refused_by_name(project, content, message):
    if content is not None:
        project.write("bad.json", content)
    result = project.parity("merge", "bad.json")
    assert result.exit_code == 2 and "bad.json" in result.output and message in result.output


def test_a_file_given_twice_or_a_report_in_which_nothing_ran_is_not_a_pass(project):
    project.write("a.json", record.to_json([run(0.1)]))
    project.write("none.json", record.to_json([ProfileRun("arm64", "not run")]))
    assert "Two columns" in project.parity("merge", "a.json", "a.json").output
    assert project.parity("merge", "none.json").exit_code == 2


def test_a_file_name_that_is_not_utf_8_survives_the_record_and_the_page(project):
    runs = [run(2.5, failures=[FailedTest("caf\udce9.py::test_it", "caf\udce9.py:3")])]
    project.write("a.json", record.to_json(runs))
    assert record.read(project.root / "a.json") == runs
    assert project.parity("merge", "a.json", "--html", "a.html").exit_code == 1
    assert "caf\\udce9.py:3" in (project.root / "a.html").read_text("utf-8")
