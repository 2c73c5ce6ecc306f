"""A pin that has been opened, and holding a candidate to it."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from ..checks.check import check, judge_candidate, one_check
from ..checks.passes import follow_pass, with_constant_arguments
from ..checks.sides import Side
from ..comparison.tolerances import Options
from ..devices.simulation import present_device
from ..errors import PinError
from ..files.disk import regen_command
from ..files.drift import allow_for_drift, least_visible_error
from ..files.pin_format import PinRecord
from ..processes.machine import describe, differences, library_changes
from ..programs.calls import Function
from ..programs.trace import first_line
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import Report
from ..reports.text import indented_list
from ..settings import is_exploring
from ..verdict.decide import require_resolution
from ..verdict.standard import Standard
from .case import x64_as
from .drifted import could_be_drift


@dataclasses.dataclass(frozen=True)
class OpenPin:
    """A pin ready to run, under `x64_as(record.x64)`. `args` are shared, so call on copies of them.

    A frozen pin has no `reference`. `caveats` go into each report. `drift` is that of `args` from the inputs
    to which `standard` belongs. `convert` leads from `args` to a new tree that its generator has moved to.
    """

    name: str
    reference: Callable[..., Any] | None
    args: tuple[Any, ...]
    options: Options
    record: PinRecord
    standard: Standard
    caveats: tuple[Finding, ...] = ()
    drift: Report | None = None
    convert: Function | None = None


def check_pin(
    pin: OpenPin,
    candidate: Callable[..., Any],
    rtol: float | None,
    atol: float | None,
    allow_less_precise: bool | float | None,
    convert: Function | None,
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
        # The pin's trail stands in for a PyTorch reference, so that only exploring imports or loads one.
        fn = None if pin.record.pytorch else pin.reference
        reference = None if fn is None else Side(fn, pin.args, options, device)
        side = Side(candidate, pin.args, options, device)
        side = side.converted(pin.convert or convert, lambda: pin.standard.expected)
        if pin.drift is None:
            report = check(side, reference, pin.standard)
        else:
            report = _check_with_drift(pin, pin.drift, side, reference)
        report = require_resolution(report.with_caveats(*pin.caveats))
        if not report.ok:
            return conclude(report.with_caveats(machine_note(pin.record)), pin.name)
        if is_exploring():
            return conclude(_explore_pin(report, pin, side, pin.convert or convert), pin.name)
        # A converted candidate's parameters are not the pin's arguments.
        functions = [x for x in (pin.reference, None if side.call.convert else candidate) if x is not None]
        return conclude(with_constant_arguments(report, pin.args, *functions), pin.name)


def _explore_pin(passed: Report, pin: OpenPin, candidate: Side, convert: Function | None) -> Report:
    """Go beyond a pin's inputs, which takes a reference that still gives the pinned outputs."""
    __tracebackhide__ = True
    if pin.reference is None:
        return passed.with_caveats(Finding(Kind.NOT_EXPLORED, error=None))
    reference = Side(pin.reference, pin.args, candidate.options, candidate.device)
    standard = pin.standard if pin.drift is None else allow_for_drift(pin.drift, pin.record)
    try:
        is_live = judge_candidate(reference, None if pin.record.pytorch else reference, standard).report.ok
    except Exception as error:  # It is the user's code, which may import a PyTorch that is not installed.
        return passed.with_caveats(Finding(Kind.NOT_EXPLORED, error=first_line(error)))
    if not is_live:
        return passed.with_caveats(Finding(Kind.NOT_EXPLORED, error=""))

    def make_sides(args: tuple[Any, ...]) -> tuple[Side, Side]:
        theirs = reference.with_arguments(args)
        ours = Side(candidate.call.fn, args, candidate.options, candidate.device)
        return ours.converted(convert, theirs.expected), theirs

    return follow_pass(passed, (candidate, reference), make_sides)


def _check_with_drift(pin: OpenPin, drift: Report, candidate: Side, reference: Side | None) -> Report:
    """Try the pin's own tolerance, and then allow for the drift. Raise `PinError` if that may not suffice."""
    __tracebackhide__ = True
    record, command = pin.record, rewrite_command(pin.name)
    if (report := judge_candidate(candidate, reference, pin.standard).report).ok:
        for warning in report.warnings:
            warnings.warn(warning, stacklevel=3)
        return report
    report = check(candidate, reference, allow_for_drift(drift, record))
    if report.ok:
        least = least_visible_error(drift, record)
        return report.with_caveats(Finding(Kind.DRIFT_ALLOWED_FOR, smallest=least, command=command))
    if could_be_drift(report, candidate, record, drift):
        raise PinError(
            f"The pin {pin.name} is stale: it stores no inputs, and its generator's have drifted by "
            "rounding. The candidate does not pass, which may be a bug or that drift."
            f"{indented_list(str(report).splitlines())}"
            f"Run {regen_command(pin.name)} to see whether the reference has moved. If it has not, {command} "
            "pins the present inputs. Inputs that are stored, or loaded from a file, do not drift."
        )
    return report


def rewrite_command(name: str) -> str:
    """Return the command that pins drifted inputs, whether `parity regen` finds the pin current or moved."""
    return regen_command(name, "--force", "--accept")


def machine_note(record: PinRecord) -> Finding:
    """Say how this machine and its libraries differ from those that wrote the pin."""
    libraries = library_changes(record.libraries, record.traced_libraries)
    return Finding(Kind.MACHINE, changes=[*libraries, *differences(record.machine, describe())])
