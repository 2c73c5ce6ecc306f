"""Holding a candidate to a pin that has been opened."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..checks.judge import judge
from ..comparison.tolerances import Options
from ..files.pin_format import Record
from ..noise.baseline import Baseline
from ..processes.machine import describe, differences
from ..reports.ledger import conclude
from ..reports.report import Report
from .case import x64_as


@dataclasses.dataclass(frozen=True)
class OpenPin:
    """A pin ready to run, under `x64_as(record.x64)`. `args` are shared, so call on copies of them.

    A frozen pin has no `reference`.
    """

    name: str
    reference: Callable[..., Any] | None
    args: tuple[Any, ...]
    options: Options
    record: Record

    @property
    def baseline(self) -> Baseline:
        """The pinned outputs and their noise."""
        return self.record.baseline


def check(pin: OpenPin, candidate: Callable[..., Any], rtol: float | None, atol: float | None) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the candidate gives the pinned outputs."""
    __tracebackhide__ = True
    if not callable(candidate):
        raise TypeError(
            f"check takes a function, which it runs on the pin's inputs, not a {type(candidate).__name__}. "
            "Write .check(forward), and not .check(forward(params, x))."
        )
    options = pin.options
    if rtol is not None:
        options = dataclasses.replace(options, rtol=rtol)
    if atol is not None:
        options = dataclasses.replace(options, atol=atol)
    with x64_as(pin.record.x64):
        report = judge(candidate, pin.args, pin.baseline, options, pin.reference, pinned=True)
        if not report.ok:
            report = report.with_notes(machine_note(pin.record))
    return conclude(report, pin.name)


def machine_note(record: Record) -> str:
    """How this machine differs from the one that wrote the pin."""
    changes = differences(record.machine, describe())
    if not changes:
        return "the pin was recorded with the same versions, CPU, flags and settings as here"
    return "\n".join(["the pin was recorded under other conditions, which excuses no difference:", *changes])
