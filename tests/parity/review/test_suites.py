"""`parity review` on whole suites, whose assertions each end in a comment with the right finding."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from .suites import model

SUITES = Path(model.__file__).parent
FINDING = re.compile(r"# (differs|empty|flaky|loose|sound|unmeasured)$")

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("review")]


class Reviewed:
    """A project with some of the suites, after one review."""

    def __init__(self, root, names, *arguments, settings=""):
        self.root, self.files = root, [f"{name}.py" for name in names]
        for name in (*self.files, "model.py"):
            shutil.copy(SUITES / name, root)
        (root / "pyproject.toml").write_text(f"[tool.parity]\n{settings}" if settings else "")
        np.save(root / "saved.npy", model.stacked(*model.transformer_inputs()))
        self.result = self.run(
            "review", "--json=r.json", "--html=r.html", "--diff", "--", *self.files, *arguments
        )
        self.assertions = json.loads((root / "r.json").read_text())["assertions"]
        self.findings = {(x["file"], x["line"]): x["finding"] for x in self.assertions}

    def run(self, *words):
        command = [sys.executable, "-m", "param_decomp.parity", *words]
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True)

    def wanted(self):
        lines = (
            (name, *x) for name in self.files for x in enumerate((SUITES / name).read_text().splitlines(), 1)
        )
        return {(name, number): match[1] for name, number, line in lines if (match := FINDING.search(line))}

    def of_test(self, name):
        return min((x for x in self.assertions if name in x["test"]), key=lambda x: x["line"])

    def failed_tests(self):
        return set(re.findall(r"^(?:FAILED|ERROR) \S*::(\w+)", self.result.stderr, re.MULTILINE))


def line_of(text):
    return next(n for n, line in enumerate((SUITES / "model.py").read_text().splitlines(), 1) if text in line)


def place_of(assertion):
    place = assertion["divergence"]["candidate"]
    return assertion["divergence"]["confirmed"], place["file"], place["line"]


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    return Reviewed(tmp_path_factory.mktemp("review"), ["findings", "harmless"], "-n2")


class TestJaxAlone:
    def test_each_assertion_gets_its_finding(self, reviewed):
        assert reviewed.findings == reviewed.wanted()

    def test_only_the_tests_that_fail_anyway_fail(self, reviewed):
        assert reviewed.failed_tests() == {f"test_fails_by_{x}" for x in ("rounding", "overflow", "a_bug")}
        assert reviewed.result.returncode == 1
        assert (reviewed.root / "effects.txt").read_text() == "once\n"

    def test_the_worst_come_first(self, reviewed):
        order = ["differs", "empty", "flaky", "loose", "sound", "unmeasured"]
        findings = [x["finding"] for x in reviewed.assertions]
        assert findings == sorted(findings, key=order.index)
        assert reviewed.result.stderr.index("\ndiffers: ") < reviewed.result.stderr.index("\nloose: ")

    def test_a_failure_is_put_at_the_line_of_the_side_under_test(self, reviewed):
        assert place_of(reviewed.of_test("fails_by_a_bug")) == (True, "model.py", line_of("x @ w / 4"))
        assert (
            reviewed.of_test("fails_by_a_bug")["failed"] and reviewed.of_test("fails_by_rounding")["failed"]
        )

    @pytest.mark.parametrize(
        "test, kind",
        [("typed", "typed"), ("finite", "finite"), ("monte", "Monte"), ("optimiser", "iteration")],
    )
    def test_an_approximation_is_named(self, reviewed, test, kind):
        assert kind in reviewed.of_test(test)["approximation"]

    def test_the_page_holds_code_as_text(self, reviewed):
        assert "{&#34;a&#34;: dense(X, W)}" in (reviewed.root / "r.html").read_text()


@pytest.fixture(scope="module")
def patched(reviewed):
    assert (reviewed.root / "findings.py").read_text() == (SUITES / "findings.py").read_text()
    subprocess.run(["git", "apply"], cwd=reviewed.root, input=reviewed.result.stdout, text=True, check=True)
    return reviewed


class TestItsPatch:
    def test_the_saved_outputs_fail_without_fma_and_hold_once_patched(self, patched):
        shutil.copy(SUITES / "findings.py", patched.root / "before.py")
        words = [
            "pytest",
            "findings.py",
            "before.py::test_saved_outputs",
            "-k",
            "not a_bug and not overflow and not 5000",
        ]
        result = patched.run("profiles", "--run", "no-fma", "--", *words)
        assert re.findall(r"^FAILED (\S+)", result.stdout, re.MULTILINE) == ["before.py::test_saved_outputs"]

    @pytest.mark.sweep
    def test_it_holds_on_arm(self, patched):
        words = ["--setup", "arm64", "--run", "arm64", "--", "pytest", "findings.py::test_saved_outputs"]
        assert "1 passed" in patched.run("profiles", *words).stdout


def test_pytorch_is_recorded_too(tmp_path):
    found = Reviewed(tmp_path, ["ports"])
    assert found.findings == found.wanted()
    assert found.failed_tests() == {"test_fails_by_its_epsilon"}
    assert place_of(found.of_test("wrong_gelu")) == (True, "model.py", line_of("# activation"))
    assert place_of(found.of_test("epsilon")) == (True, "model.py", line_of("# epsilon"))


@pytest.mark.parametrize("setting", ["review_seconds", "review_megabytes"])
def test_a_limit_leaves_assertions_unmeasured_and_tests_passing(tmp_path, setting):
    found = Reviewed(tmp_path, ["findings"], "-k", "missing_factor", settings=f"{setting} = 1e-3")
    (assertion,) = found.assertions
    assert assertion["finding"] == "unmeasured" and setting in assertion["reason"]
    assert found.result.returncode == 0
