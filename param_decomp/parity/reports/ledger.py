"""The end of every check: its report goes into the open ledger, and anything but a pass is raised.

Whoever wants to know of checks opens a ledger: the pytest plugin for each test, and each rank of
`run_processes`. While none is open, nothing is kept.
"""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Iterable, Iterator

from ..errors import Inconclusive, Mismatch
from .findings import Finding, Kind
from .record import Check, RecordedReport
from .report import LeafReport, Report, Verdict


class Ledger:
    """The checks of one test function. Repeats fold into one, since a property test makes hundreds."""

    def __init__(self, file: str, function: str) -> None:
        self._file, self._function = file, function
        self._checks: dict[tuple[str | None, int | None, Verdict], Check] = {}

    def add(self, check: Check) -> None:
        """Enter a check under the line that is running now."""
        check = dataclasses.replace(check, line=self._line())
        key = (check.name, check.line, check.verdict)
        self._checks[key] = _fold(self._checks[key], check) if key in self._checks else check

    def drain(self) -> list[Check]:
        """Return the checks that were entered since the last call."""
        checks, self._checks = self._checks, {}
        return list(checks.values())

    def _line(self) -> int | None:
        """Find the line of the test function that is running, or else of whatever else in its file is."""
        frame, line = inspect.currentframe(), None
        while frame:
            if frame.f_globals.get("__file__") == self._file:
                if frame.f_code.co_name == self._function:
                    return frame.f_lineno
                line = line or frame.f_lineno
            frame = frame.f_back
        return line


# A stack, because a test may run pytest itself. It is no context variable, which a test's threads would miss.
_open: list[Ledger] = []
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
    """Enter the report in the open ledger, if there is one, and return it."""
    _enter(report, has_tolerance=True)
    return report


@contextlib.contextmanager
def record_as_check(name: str, failure: type[AssertionError]) -> Iterator[list[Finding]]:
    """Record the block as one check without a tolerance, which passes unless it raises `failure`.

    It yields a list to which the check adds a caveat for each part that it had to leave out.
    """
    __tracebackhide__ = True
    caveats: list[Finding] = []
    try:
        yield caveats
    except failure as error:
        leaf = LeafReport.broken((), name, Finding(Kind.BROKEN_RULE, message=str(error)))
        _enter(Report((leaf,), name=name), has_tolerance=False, text=str(error))
        raise
    _enter(Report((LeafReport((), name, "pass", 0.0, size=1),), tuple(caveats), name), has_tolerance=False)


def _enter(report: Report, has_tolerance: bool, text: str = "") -> None:
    """Enter a report in the open ledger. `text` takes the place of its own, if given."""
    if _open and not _muted.get():
        verdict, recorded = report.verdict, None
        if not report.ok:
            recorded = RecordedReport.of(report)
            recorded = dataclasses.replace(recorded, text=text or recorded.text)
        check = Check(
            test="",
            name=report.name,
            line=None,
            verdict=verdict,
            used=report.used,
            dtypes=report.dtypes,
            report=recorded,
            weakened=report.weakened,
            has_tolerance=has_tolerance,
            simulated=report.simulated,
            unsimulated=report.unsimulated,
            looser=report.looser,
            warnings=report.warnings,
            proved=report.proved,
        )
        absorb([check])


def absorb(checks: Iterable[Check]) -> None:
    """Enter checks in the open ledger, if there is one. They may have been made by another process."""
    if _open:
        for check in checks:
            _open[-1].add(check)


@contextlib.contextmanager
def open_ledger(file: str = "", function: str = "") -> Iterator[Ledger]:
    """Collect the block's checks in a new ledger, each under its line of `function` in `file`."""
    _open.append(Ledger(file, function))
    try:
        yield _open[-1]
    finally:
        _open.pop()


@contextlib.contextmanager
def suspend_recording() -> Iterator[None]:
    """Leave the block's checks unrecorded, since they are steps of a larger one."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def _fold(earlier: Check, later: Check) -> Check:
    # Of failures the last is kept, which is the one that Hypothesis has shrunk.
    kept = earlier if later.verdict == "pass" and earlier.used >= later.used else later
    return dataclasses.replace(
        kept.with_caveats_of(earlier).with_caveats_of(later),
        count=earlier.count + later.count,
        dtypes=tuple(sorted({*earlier.dtypes, *later.dtypes})),
    )
