"""The licence, the metadata and the workflows agree with each other and with the commands."""

import hashlib
import os
import re
import shlex
import tomllib
from pathlib import Path

from param_decomp.parity.cli.main import main

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
APACHE_2_SHA256 = "cfc7749b96f63bd31c3c42b5c471bf756814053e847c10f3eb003417bc523d30"


def commands(file):
    """What a workflow runs, with "x86" for each of its expressions."""
    lines = re.findall(r"- run: (.*)", (ROOT / file).read_text())
    return [shlex.split(re.sub(r"\$\{\{.*?\}\}", "x86", line)) for line in lines]


def test_the_licence_is_the_one_that_the_metadata_names_word_for_word():
    (file,) = PROJECT["license-files"]
    assert PROJECT["license"] == "Apache-2.0"
    assert hashlib.sha256((ROOT / file).read_bytes()).hexdigest() == APACHE_2_SHA256


def test_the_changelog_starts_with_this_version():
    assert (
        re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == PROJECT["version"]
    )


def test_our_workflow_runs_all_of_ci_and_nothing_else():
    assert commands(".github/workflows/ci.yml") == [[".ci/run"]]
    assert os.access(ROOT / ".ci/run", os.X_OK)


def test_the_recipe_for_a_users_ci_gives_only_options_that_exist():
    ours = [words[1:] for words in commands("docs/ci.md") if words[0] == "parity"]
    assert [name for name, *_ in ours] == ["check", "regen", "merge"]
    for name, *words in ours:
        known = {option for parameter in main.get_command(None, name).params for option in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known
