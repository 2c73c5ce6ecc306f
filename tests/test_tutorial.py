"""The tutorial is followed in a new repository: its titled blocks are files and edits, in order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.parity.revisions.conftest import Repository

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
BLOCK = re.compile(r'^```(python|diff) title="(.*?)"\n(.*?)^```', re.DOTALL | re.MULTILINE)
FIRST, *REFACTORS = filter(None, map(BLOCK.findall, PAGE.split("\n## ")))


def apply(repository, blocks):
    for language, file, text in blocks:
        if language == "python":
            repository.write(file, text)
        else:
            lines = text.splitlines()
            sides = ("\n".join(x[1:] for x in lines if not x.startswith(other)) for other in "+-")
            repository.edit(file, *sides)


def follow(folder, number):
    """Make a refactor on top of the commits before it. The last block of each section is its slip."""
    repository = Repository(folder)
    repository.write("pyproject.toml", "[tool.parity]")
    apply(repository, FIRST)
    for blocks in REFACTORS[: number + 1]:
        repository.commit()
        apply(repository, blocks[:-1])
    return repository


def run_tests(repository):
    command = [sys.executable, "-B", "-m", "pytest", "--tb=short"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(command, cwd=repository.root, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in (1, 2))])
def test_each_refactor_passes(tmp_path, number):
    ran = run_tests(follow(tmp_path, number))
    assert ran.returncode == 0 and "2 checks" in ran.stdout and "weakened" not in ran.stdout, ran.stdout


@pytest.mark.sweep
@pytest.mark.parametrize("number", range(3))
def test_each_slip_is_put_at_its_line(tmp_path, number):
    repository = follow(tmp_path, number)
    apply(repository, REFACTORS[number][-1:])
    _, file, slip = REFACTORS[number][-1]
    line = (repository.root / file).read_text().splitlines().index(slip.splitlines()[-1][1:]) + 1
    ran = run_tests(repository)
    first_named = re.search(r"(?<!HEAD:)src/lm/\w+\.py:\d+", ran.stdout.partition("Mismatch")[2])
    assert first_named and first_named[0] == f"{file}:{line}", ran.stdout
