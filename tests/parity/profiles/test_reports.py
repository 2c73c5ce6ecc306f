"""The record as a file: merging several, refusing bad ones, and the HTML page."""

import dataclasses
import html.parser
import json

import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports import record
from param_decomp.parity.reports.ledger import muted
from param_decomp.parity.reports.record import Check, Details, Failure, Growth, Parting, Place, Run
from param_decomp.parity.views import page


def run(used, **fields):
    check = Check("test_it.py::test_it", "logits", 3, "pass" if used <= 1 else "fail", used)
    return Run("native", "passed" if used <= 1 else "failed", checks=[check], tests={"passed": 1}, **fields)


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
        ('{"format": 1, "profiles": [{}]}', "incomplete"),
        (altered(used="low"), "profiles.checks.used cannot be 'low'"),
        (altered(verdict="fine"), "verdict cannot be 'fine'"),
    ],
)
def test_a_bad_report_is_refused_by_name(project, content, message):
    if content is not None:
        project.write("bad.json", content)
    result = project.parity("merge", "bad.json")
    assert result.exit_code == 2 and "bad.json" in result.output and message in result.output


def test_a_file_given_twice_or_a_report_in_which_nothing_ran_is_not_a_pass(project):
    project.write("a.json", record.to_json([run(0.1)]))
    project.write("none.json", record.to_json([Run("arm64", "not run")]))
    assert "Two columns" in project.parity("merge", "a.json", "a.json").output
    assert project.parity("merge", "none.json").exit_code == 2


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def failing_page(word):
    expected = np.ones((4, 8), np.float32)
    actual = expected.copy()
    actual[2, 5] = 2
    with muted():
        details = record.typed(Details, parity.compare({word: actual}, {word: expected}).to_json(), "report")
    place = Place(word, 12, word, word, 3, word)
    growth = [Growth(word, ratio) for ratio in (0.0, 0.5, 40.0, None)]
    details = dataclasses.replace(details, divergence=Parting(word, place, place, growth))
    check = Check(f"{word}::{word}", word, 1, "fail", None, report=details)
    facts = {word: word, "cpu": word}
    failed = Run(word, "failed", word, facts, [word], [word], facts, tests={word: 1}, checks=[check])
    other = dataclasses.replace(failed, profile=f"{word}2", failures=[Failure(word, word)])
    return Parsed(page.render([failed, other]))


def test_the_page_shows_the_lines_the_growth_and_where_the_errors_lie():
    parsed = failing_page("attention")
    assert "attention:12" in parsed.text and "iteration 3" in parsed.text
    heights = [float(attributes["cy"]) for tag, attributes in parsed.tags if tag == "circle"][:4]
    assert heights == sorted(set(heights), reverse=True)
    assert ("path", {"class": "gross", "d": "M5 2h1v1h-1z"}) in parsed.tags


def test_the_page_loads_nothing_and_keeps_names_and_source_as_text():
    word = '"></pre></title><script>alert(1)</script>&amp;'
    parsed = failing_page(word)
    assert [tag for tag, _ in parsed.tags] == [tag for tag, _ in failing_page("x" * len(word)).tags]
    assert f"{word}:12" in parsed.text
    addresses = [attributes.get("src") or attributes.get("href") for _, attributes in parsed.tags]
    assert set(addresses) == {None, "#check-0"}
