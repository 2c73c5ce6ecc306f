"""Every finding that the framework makes can be put into words."""

import ast
import inspect
import math
import re
import string
from pathlib import Path

import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports import wording
from param_decomp.parity.reports.findings import Finding, Kind

SOURCES = [ast.parse(file.read_bytes()) for file in Path(parity.__file__).parent.rglob("*.py")]
TABLES = (
    wording.OF_A_LEAF,
    wording.WEAKENINGS,
    wording.WARNINGS,
    wording.NOT_SIMULATED,
    wording.BEYOND_THE_INPUTS,
    wording.NOTES,
)


def details_of(kind):
    sentence = wording.ALL_SENTENCES[kind]
    if callable(sentence):
        return set(inspect.signature(sentence).parameters)
    return {field for _, field, _, _ in string.Formatter().parse(sentence) if field}


def kinds_in(node):
    attributes = (
        x for x in ast.walk(node) if isinstance(x, ast.Attribute) and ast.unparse(x.value) == "Kind"
    )
    return [Kind[x.attr] for x in attributes if x.attr in Kind.__members__]


def test_each_kind_stands_in_exactly_one_table():
    assert sorted(kind.name for table in TABLES for kind in table) == sorted(Kind.__members__)


def test_each_finding_is_made_with_the_details_that_its_sentence_needs():
    calls = [x for tree in SOURCES for x in ast.walk(tree) if isinstance(x, ast.Call)]
    made = [(kind, x) for x in calls if ast.unparse(x.func) == "Finding" for kind in kinds_in(x.args[0])]
    assert [kind for kind, call in made if {x.arg for x in call.keywords} != details_of(kind)] == []
    used = {kind for call in calls for kind in kinds_in(call)}
    assert set(Kind) - used == set()


# A value for each detail that cannot be just any text.
NUMBERS = """candidate chance count error factor held left limit matched meant moved peak read reference
relative rms rms_limit row_limit row_times share size smallest times total used"""
EXAMPLES = dict.fromkeys(NUMBERS.split(), 2) | {
    "axes": [("x", 1)],
    "comparisons": [("a line", "never clips")],
    "changes": ["a change"],
    "decisions": ["a line"],
    "effects": [("h100", "y", 0.01, 20.0, "TF32")],
    "index": (1,),
    "kernels": ["k"],
    "matches": [("a", ["b"])],
    "names": ["a"],
    "names_by_value": {"zeros": ["a"]},
    "places": ["b", "c"],
    "products": [("a line", "a remedy")],
    "row": (),
    "sizes": [1.5],
}


def render(kind, **details):
    examples = {name: EXAMPLES.get(name, name) for name in details_of(kind)}
    return wording.sentence(Finding(kind, **examples | details))


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_can_be_put_into_words(kind):
    assert render(kind).strip()


@pytest.mark.parametrize(
    "kind, details, pattern",
    [
        (
            Kind.VALUES_DIFFER,
            {"count": 1000, "size": 2000, "together": False},
            "^1,000 of 2,?000 elements differ ",
        ),
        (Kind.VALUES_DIFFER, {"together": True}, "^2 of 2 elements are off together "),
        (Kind.ANOTHER_FORMULA, {"together": False}, "^another formula: .* 2 of 2 elements differ "),
        (Kind.WORST_ELEMENT, {"error": None}, r"^worst at \(1,\): .*this dtype is exact"),
        (Kind.WORST_ELEMENT, {"error": math.nan}, "NaN never agrees unless allow_nan=True$"),
        (Kind.WORST_ELEMENT, {"error": math.inf}, "must match in place and sign$"),
        (Kind.WORST_ELEMENT, {"error": 0.5}, "off by 0.5, limit 2$"),
        (
            Kind.LESS_PRECISE,
            {"row": (3,), "row_times": 9},
            r"^same formula, 9 times less precise in row \(3,\)",
        ),
        (Kind.LESS_PRECISE, {"times": 5}, r"5 times less precise than the reference \(limit 2\)$"),
        (Kind.LESS_PRECISE, {"times": 5, "row": (3,)}, r"\nrow \(3,\) is the worst, at 2 times$"),
        (Kind.FLIPPED_DECISION, {}, "difference:\n  a line\nchoose inputs"),
        (Kind.FLIPPED_DECISION, {"decisions": []}, "difference\nchoose inputs"),
        (Kind.LOSES_PRECISION_ON_DEVICE, {}, "of its size, 2 times the tolerance$"),
        (Kind.LOSES_PRECISION_ON_DEVICE, {"used": math.inf}, "of its size$"),
        (Kind.OBJECTS_DIFFER, {"may_hold_arrays": True}, "register it as a pytree.$"),
        (Kind.OBJECTS_DIFFER, {"may_hold_arrays": False}, "^found found, expected expected$"),
        (Kind.REFERENCE_UNTRACEABLE, {"may_be_pytorch": True}, "wrap it in parity.from_torch$"),
        (
            Kind.REFERENCE_UNTRACEABLE,
            {"may_be_pytorch": False},
            r"cannot be traced \(reason\), so .* justifies$",
        ),
        (Kind.NO_BACKWARD_PASS, {}, "no backward pass for a,"),
        (Kind.NO_BACKWARD_PASS, {"names": []}, "for all arguments at once,"),
        (Kind.UNDER_ATOL, {"names": ["", "b"]}, "^value, b lies wholly under atol"),
        (Kind.FRAGILE_DECISION, {}, "reaches a: line"),
        (Kind.FRAGILE_DECISION, {"names": ["a", "b"]}, "reaches a and 1 other leaf: line"),
        (Kind.ALL_NAN, {"name": "x"}, "^x is expected to be all NaN"),
        (Kind.ALL_NAN, {"name": ""}, "^value is expected to be all NaN"),
        (Kind.UNKNOWN_OPERATION, {"has_program": True}, "was not followed: place$"),
        (Kind.UNKNOWN_OPERATION, {"has_program": False}, "cautious default: place$"),
        (Kind.LOOSER_ON_DEVICE, {"holds_formula": True}, "still held to that one$"),
        (Kind.LOOSER_ON_DEVICE, {"holds_formula": False}, "2 times looser than their own machine's$"),
        (Kind.NEARER_THE_TRUTH, {"reference": 9, "is_another": False}, "the candidate is nearer the truth$"),
        (Kind.NEARER_THE_TRUTH, {"candidate": 9, "is_another": False}, "the reference is nearer the truth$"),
        (Kind.NEARER_THE_TRUTH, {"is_another": True}, "neither is nearer. They differ in float64 too"),
        (Kind.REFERENCE_CHANGED, {"has_trail": True}, "compare with but the pin's trail"),
        (Kind.REFERENCE_CHANGED, {"has_trail": False}, "and the line cannot be found"),
        (Kind.MACHINE, {}, "excuses no difference:\na change$"),
        (Kind.MACHINE, {"changes": []}, "the same versions, CPU, flags and settings as here$"),
    ],
)
def test_a_sentence_follows_its_details(kind, details, pattern):
    assert re.search(pattern, render(kind, **details))


class Shouting:
    def __repr__(self):
        return "\x1b]0;title\x07\x1b[31m"


@pytest.mark.parametrize("key", ["\x1b[31m", Shouting()], ids=["string", "object"])
def test_a_name_cannot_send_commands_to_the_terminal(key):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: {key: x + 1}, lambda x: {key: x + 2}, np.ones(2, np.float32))
    assert "\x1b" not in str(caught.value) and "x1b" in str(caught.value)
    with pytest.warns(UserWarning, match="x1b") as warned:
        parity.assert_close({key: 1e-12}, {key: 2e-12}, atol=1e-10)
    assert "\x1b" not in str(warned[0].message)
