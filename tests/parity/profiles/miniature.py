"""Miniature projects for the `parity` command. Their checks are made by hand, so no child imports JAX."""

import dataclasses
import json
import textwrap
import time
import types
from pathlib import Path

import psutil
from click.testing import CliRunner

from param_decomp.parity.cli.main import main

CHECKS = """
from param_decomp.parity.reports.findings import Finding, Kind
from param_decomp.parity.reports.ledger import record
from param_decomp.parity.reports.report import LeafReport, Report

def check(used, name=None, weakened=()):
    used = float("inf") if used is None else used
    verdict = "pass" if used <= 1 else "fail"
    leaf = LeafReport((), "", verdict, used, 1, "float32", (Finding(Kind.BROKEN_RULE, message="differs"),))
    record(Report((leaf,), tuple(Finding(Kind.STORED_WEAKENING, text=text) for text in weakened), name))
    assert verdict == "pass", "differs"
"""


@dataclasses.dataclass(frozen=True)
class Project:
    root: Path

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def tests(self, text, name="test_it.py"):
        self.write(
            name, "import os, signal, time, pytest\nfrom checks import check\n" + textwrap.dedent(text)
        )

    def settings(self, text):
        self.write("pyproject.toml", "[tool.parity]\n" + textwrap.dedent(text))

    def parity(self, *words):
        return CliRunner().invoke(main, words, catch_exceptions=False)

    def check(self, *words):
        """The result of `parity check`, and its record by profile."""
        result = self.parity("check", "--json", str(self.root / "out.json"), *words)
        content = json.loads((self.root / "out.json").read_text())
        assert content["exit_status"] == result.exit_code
        return result, {run["profile"]: run for run in content["profiles"]}


def eventually(condition):
    """Whether a condition comes true. The limit only keeps a broken run from hanging."""
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def clock_that_leaps(seconds, when):
    """In place of the `time` module: a limit of `seconds` passes once `when()` holds, whatever the load."""
    return types.SimpleNamespace(monotonic=lambda: time.monotonic() + seconds * when(), sleep=time.sleep)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
