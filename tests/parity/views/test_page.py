"""The HTML page."""

import dataclasses
import html.parser
import math

import numpy as np

from param_decomp import parity
from param_decomp.parity.reports.divergence import Place
from param_decomp.parity.reports.ledger import suspend_recording
from param_decomp.parity.reports.record import Check, FailedTest, ProfileRun, RecordedReport
from param_decomp.parity.views import page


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
    with suspend_recording():
        report = parity.compare({word: actual}, {word: expected})
    place = Place(word, 12, word, word, 3, word)
    growth = tuple((word, ratio) for ratio in (0.0, 0.5, 40.0, math.inf))
    report = dataclasses.replace(report, divergence=parity.Divergence(word, place, place, growth))
    check = Check(
        f"{word}::{word}", word, 1, "fail", math.inf, report=RecordedReport.of(report), weakened=(word,)
    )
    facts = {word: word, "cpu": word}
    failed = ProfileRun(word, "failed", word, facts, [word], [word], facts, tests={word: 1}, checks=[check])
    other = dataclasses.replace(failed, profile=f"{word}2", failures=[FailedTest(word, word)])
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


def test_a_weakened_pass_is_marked_and_its_reason_given():
    weak = Check("test_it.py::test_weak", None, 3, "pass", 0.25, weakened=("it cannot be traced",))
    sound = Check("test_it.py::test_sound", None, 9, "pass", 0.5)
    parsed = Parsed(page.render([ProfileRun("native", "passed", checks=[weak, sound])]))
    assert [attributes["class"] for tag, attributes in parsed.tags if tag == "td"] == ["used weak", "used"]
    text = " ".join(parsed.text.split())
    assert "weak 25.0%" in text and "it cannot be traced test_it.py::test_weak (line 3), under native" in text
