import json
import os

import pytest

from tests.parity.pins.project import Project, X, generator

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


def test_a_pin_that_cannot_be_explored_is_a_weakened_check(project, monkeypatch):
    monkeypatch.setenv("PARITY_EXPLORE", "on")
    project.module("fixtures/models.py", generator("doubled", "lambda x: x * 3"))
    test = """
    from fixtures.models import doubled

    def test_it():
        assert "pinned outputs" in doubled.check(lambda x: x + x).weakened[0]
        frozen = parity.frozen("fixtures/pins/models/doubled.npz")
        assert "frozen" in frozen.check(lambda x: x + x).weakened[0]
    """
    project.module("tests/test_models.py", test)
    assert project.pytest().status == 0


def test_a_plain_pass_of_a_pin_names_its_constant_arguments(project):
    test = "def test_it():\n    assert 'all ones: gain' in str(scaled.check(lambda x, y: y * x))\n"
    pin = generator("scaled", "lambda x, gain: x * gain", f"{X}, np.ones(6, 'float32')")
    project.module("tests/test_models.py", pin, test)
    assert project.parity("regen").status == project.pytest().status == 0


@pytest.mark.slow
def test_a_pin_of_pytorch_code_is_explored_where_that_is_installed(project, monkeypatch):
    pytest.importorskip("torch")
    test = """
    def test_it():
        with pytest.raises(parity.Mismatch, match="counterexample"):
            clipped.check(lambda x: x * 1)
    """
    pin = generator("clipped", "lambda x: parity.from_torch(lambda x: x.clamp(max=6))(x)")
    project.module("tests/test_models.py", pin, test)
    assert project.parity("regen").status == 0
    monkeypatch.setenv("PARITY_EXPLORE", "on")
    assert project.pytest().status == 0
