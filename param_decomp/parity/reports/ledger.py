"""The end of every check: tell the pytest plugin, and raise unless it passed."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Iterator

from ..errors import Inconclusive, Mismatch
from .report import Report

_muted = contextvars.ContextVar("muted", default=False)


def conclude(report: Report, name: str | None = None) -> Report:
    """Record the report under `name`, and raise `Mismatch` or `Inconclusive` unless it is a pass."""
    __tracebackhide__ = True
    report = record(report if name is None else dataclasses.replace(report, name=name))
    if report.verdict == "fail":
        raise Mismatch(report)
    if report.verdict == "inconclusive":
        raise Inconclusive(report)
    return report


def record(report: Report) -> Report:
    """Hand the report to the plugin, where pytest has loaded it."""
    plugin = sys.modules.get("pytest_parity")
    if plugin is not None and not _muted.get():
        plugin.record(report)
    return report


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """A context whose checks are steps of a larger one, and are not recorded."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)
