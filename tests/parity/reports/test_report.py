"""A `Report` and its `Divergence`, as text and as JSON."""

import dataclasses
import json
import math

import msgspec
import numpy as np

from param_decomp import parity
from param_decomp.parity import Divergence, Report
from param_decomp.parity.reports.codec import from_json_value, to_json_value
from param_decomp.parity.reports.divergence import Place
from param_decomp.parity.reports.findings import Finding, Kind
from param_decomp.parity.reports.ledger import suspend_recording
from param_decomp.parity.reports.record import RecordedReport
from param_decomp.parity.reports.report import ErrorMap, LeafReport

NOTE = Finding(Kind.STORED_NOTE, text="a note")
WEAKENED = [Finding(Kind.STORED_WEAKENING, text=text) for text in ("no trace", "in place")]
GOOD = LeafReport(("output", 0), "output[0]", "pass", 0.25, 4, "float32")
BAD = LeafReport(
    ("output", 1),
    "output[1]",
    "fail",
    math.inf,
    2,
    "int8",
    (Finding(Kind.BROKEN_RULE, message="differs"),),
    ErrorMap("", "", ((3.0,),)),
)


def test_each_leaf_has_its_path():
    with suspend_recording():
        report = parity.compare({"a": [1.0, 2.0], "b": 3.0}, {"a": [1.0, 2.5], "c": 3.0})
    verdicts = {leaf.path: leaf.verdict for leaf in report.leaves}
    assert verdicts == {("a", 0): "pass", ("a", 1): "fail", ("b",): "fail", ("c",): "fail"}


def test_the_reasons_for_a_weaker_rule_come_before_the_notes():
    passed = Report((GOOD,), (NOTE, *WEAKENED, *WEAKENED))
    assert str(passed).splitlines()[1:] == ["weakened: no trace", "weakened: in place", "note: a note"]
    assert passed.ok and passed.weakened == ("no trace", "in place")
    failed = dataclasses.replace(passed, leaves=(BAD,))
    assert str(failed).splitlines()[1] == "  output[1]: differs"
    assert str(failed).splitlines()[-3:] == str(passed).splitlines()[1:]


def test_a_long_failure_gives_its_answer_first_and_the_rest_in_its_details():
    leaves = tuple(msgspec.structs.replace(BAD, name=f"output[{i}]") for i in range(60))
    divergence = Divergence("Confirmed: with 2 for 3", Place("/model.py", 3, "x + 3", "add"), confirmed=True)
    report = Report(leaves, (NOTE,), "logits", divergence)
    lines = str(report).splitlines()
    assert len(lines) == 25 and lines[1].startswith("Confirmed") and "model.py:3" in lines[2]
    assert "note: a note" in lines and "more lines with pytest -v" in lines[-1]
    assert "output[59]" in report.details and "output[59]" not in str(report)


def test_json_gives_back_all_but_the_leaves_that_passed():
    place = Place("/elsewhere/model.py", 3, "x + 1", "add", 2, "mixer", ("main.py:9",))
    divergence = Divergence(
        "They part", place, None, (("here", np.float32(2)), ("there", math.inf)), ("a cast",)
    )
    report = Report((GOOD, BAD), (NOTE, *WEAKENED), "logits", divergence)
    written = json.loads(json.dumps(to_json_value(RecordedReport.of(report)), allow_nan=False))
    assert [(leaf["used"], leaf["findings"]) for leaf in written["leaves"]] == [(None, ["differs"])]
    assert written["divergence"]["summary"] == "They part. Hint: a cast."
    assert written["divergence"]["growth"] == [
        {"label": "here", "ratio": 2},
        {"label": "there", "ratio": None},
    ]
    read = from_json_value(RecordedReport, written)
    assert read == RecordedReport.of(report) and read.text == report.details


def test_a_divergence_names_the_absolute_file_and_shows_and_records_the_relative_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = str(tmp_path.resolve() / "src" / "model.py")
    divergence = Divergence("They part", Place(file, 3, "x + 1", "add"), Place("", 0, "", "sub"))
    assert (divergence.file, divergence.line) == (file, 3)
    assert "  src/model.py:3  (add)" in str(divergence) and "(no source line)" in str(divergence)
    assert [divergence.for_record().candidate.file, divergence.for_record().reference.file] == [
        "src/model.py",
        "",
    ]
    unplaced = Divergence("They part", divergence.reference)
    assert (unplaced.file, unplaced.line, unplaced.operation) == (None, None, "sub")
