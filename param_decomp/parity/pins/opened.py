"""A pin that has been opened, and holding a candidate to it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ..checks.check import check, one_check
from ..checks.sides import Side
from ..comparison.tolerances import Options
from ..devices.simulation import present_device
from ..files.pin_format import PinRecord
from ..processes.machine import describe, differences
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import Report
from ..verdict.standard import Standard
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
    record: PinRecord
    standard: Standard


def check_pin(
    pin: OpenPin,
    candidate: Callable[..., Any],
    rtol: float | None,
    atol: float | None,
    allow_less_precise: bool | float | None,
) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the candidate gives the pinned outputs."""
    __tracebackhide__ = True
    if not callable(candidate):
        raise TypeError(
            f"check takes a function, which it runs on the pin's inputs, not a {type(candidate).__name__}. "
            "Write .check(forward), and not .check(forward(params, x))."
        )
    given: dict[str, Any] = {"rtol": rtol, "atol": atol, "allow_less_precise": allow_less_precise}
    if allow_less_precise is None and (rtol, atol) != (None, None):
        given["allow_less_precise"] = False  # The check's own tolerance wins over that of the Case.
    options = dataclasses.replace(pin.options, **{key: x for key, x in given.items() if x is not None})
    device = present_device()
    with x64_as(pin.record.x64), one_check(pin.name):
        # The pin's trail stands in for a PyTorch reference, so that no check imports or loads one.
        fn = None if pin.record.pytorch else pin.reference
        reference = None if fn is None else Side(fn, pin.args, options, device)
        report = check(Side(candidate, pin.args, options, device), reference, pin.standard)
        return conclude(report if report.ok else report.with_caveats(machine_note(pin.record)), pin.name)


def machine_note(record: PinRecord) -> Finding:
    """Say how this machine differs from the one that wrote the pin."""
    return Finding(Kind.MACHINE, changes=differences(record.machine, describe()))
