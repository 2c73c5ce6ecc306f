"""Every finding that the framework makes can be put into words."""

import ast
import inspect
import string
from pathlib import Path

import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports import wording
from param_decomp.parity.reports.findings import Kind

SOURCES = [ast.parse(file.read_bytes()) for file in Path(parity.__file__).parent.rglob("*.py")]
TABLES = wording.OF_A_LEAF, wording.WEAKENINGS, wording.WARNINGS, wording.NOT_SIMULATED, wording.NOTES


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


class Shouting:
    def __repr__(self):
        return "\x1b]0;title\x07\x1b[31m"


@pytest.mark.parametrize("key", ["\x1b[31m", Shouting()], ids=["string", "object"])
def test_a_name_cannot_send_commands_to_the_terminal(key):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: {key: x + 1}, lambda x: {key: x + 2}, np.ones(2, np.float32))
    assert "\x1b" not in str(caught.value) and "x1b" in str(caught.value)
    with pytest.warns(UserWarning, match="x1b") as warned:
        parity.assert_close({key: 1e-12}, {key: 2e-12})
    assert "\x1b" not in str(warned[0].message)
