"""Running one port against its checkpoint, and telling whether a failure names the planted fault."""

import dataclasses
import importlib
import itertools
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from param_decomp import parity
from param_decomp.parity.checks.check import check, one_check
from param_decomp.parity.checks.explanation import trail_to_pin
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options

_copies = itertools.count()


class Outcome(NamedTuple):
    """`place` is "weight", "line", "wrong" or "none", and "" for a check that did not fail."""

    report: parity.Report
    place: str


class Trial:
    """One checkpoint in one dtype. It is run and traced once, for all the variants of its port."""

    def __init__(self, checkpoint, dtype, scratch, is_cut=True, is_pinned=False):
        self.checkpoint, self.dtype, self.scratch = checkpoint, dtype, Path(scratch)
        model = checkpoint.model(dtype, is_cut)
        model.save_pretrained(self.scratch / "model")
        self.inputs = checkpoint.inputs(checkpoint.source, dtype)
        self.reference = Side(parity.from_torch(model, checkpoint.call), self.inputs, Options())
        self.pin = None
        if is_pinned:
            standard = standard_of(self.reference)
            self.pin = dataclasses.replace(standard, trail=trail_to_pin(standard, self.reference)[0])

    def outcome(self, bug=None):
        folder = self.scratch / f"port_{next(_copies)}"
        shutil.copytree(self.checkpoint.folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
        line = bug and planted(bug, folder)
        sys.path.insert(0, str(self.scratch))
        try:
            importlib.invalidate_caches()
            importlib.import_module(folder.name)
        finally:
            sys.path.pop(0)
        module = lambda name: importlib.import_module(f"{folder.name}.{name}")
        port = self.checkpoint.build(module, self.scratch / "model", self.dtype)
        side = Side(port, self.inputs, Options())
        with one_check():
            report = check(side, None if self.pin else self.reference, self.pin)
        return Outcome(
            report, place(report.divergence, bug, line) if bug and report.verdict == "fail" else ""
        )


def planted(bug, folder):
    """Put the bug in a copy of the port, and return its line."""
    file = folder / bug.file
    text = file.read_text()
    assert text.count(bug.old) == 1, f"{bug.name}: {bug.old!r} stands {text.count(bug.old)} times"
    file.write_text(text.replace(bug.old, bug.new))
    return text[: text.index(bug.old)].count("\n") + 1


def place(divergence, bug, line):
    """A line is right only if it is the one that was changed, shown as the place or as its caller."""
    if divergence is None or divergence.candidate is None:
        return "none"
    if divergence.weight:
        return "weight" if bug.weight and re.search(bug.weight, divergence.weight) else "wrong"
    shown = [f"{divergence.file}:{divergence.line}:", *divergence.candidate.callers]
    return "line" if any(f"{bug.file}:{line}:" in text for text in shown) else "wrong"
