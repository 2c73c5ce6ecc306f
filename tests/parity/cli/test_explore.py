import json
import os

import pytest

from tests.parity.pins.project import Project, generator

TESTS = """
from fixtures.models import doubled

def test_proved():
    doubled.check(lambda x: x + x)

def test_clipped():
    doubled.check(lambda x: 2 * jnp.minimum(x, 5))
"""


@pytest.fixture
def project(tmp_path, without_diagnosis):
    project = Project(tmp_path)
    project.module("fixtures/models.py", generator("doubled"))
    project.module("tests/test_models.py", TESTS)
    assert project.parity("regen").status == 0
    return project


@pytest.mark.slow
def test_explore_proves_and_searches_the_pins_of_an_unedited_suite(project):
    assert project.pytest().status == 0
    ran = project.parity("check", "--explore", "--json", "run.json")
    assert ran.status == 1 and "counterexample: `x`" in ran.text and "(proved)" in ran.text
    checks = json.loads((project.root / "run.json").read_text())["profiles"][0]["checks"]
    assert {(x["verdict"], x["proved"]) for x in checks} == {("pass", True), ("fail", False)}
    assert "PARITY_EXPLORE" not in os.environ


def test_a_pin_is_not_explored_against_a_reference_that_has_changed(project, monkeypatch):
    monkeypatch.setenv("PARITY_EXPLORE", "on")
    project.module("fixtures/models.py", generator("doubled", "lambda x: x * 3"))
    test = "def test_it():\n    assert 'NOT_EXPLORED' in str(doubled.check(lambda x: x + x).kinds)\n"
    project.module("tests/test_models.py", "from fixtures.models import doubled\n", test)
    assert project.pytest().status == 0
