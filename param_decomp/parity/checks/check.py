"""The route of every check between functions, from its two sides to its report."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

from ..comparison.where import empty_masks
from ..devices.lost_precision import with_lost_precision
from ..devices.simulation import judge_simulated
from ..devices.standards import add_device_noise
from ..errors import PreconditionFailed
from ..programs.program import Program
from ..programs.pytorch.wrapper import TorchProgram
from ..progress import OutOfTime, time_check
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import Report
from ..verdict.decide import cannot_judge, could_settle, is_settled
from ..verdict.formula import Programs, compare_formulas
from ..verdict.judge import Judgement, judge
from ..verdict.standard import Standard
from .alignment import align
from .explanation import explain
from .omissions import with_omissions
from .sides import Side
from .standards import rough_standards, standard_of


@contextlib.contextmanager
def one_check(name: str | None = None) -> Iterator[None]:
    """A context that shows a check's progress, and is the one exit for a check that cannot be made."""
    __tracebackhide__ = True
    try:
        with time_check():
            yield
        return
    except OutOfTime as error:
        report = Report((cannot_judge(Finding(Kind.OUT_OF_TIME, account=str(error))),))
    except PreconditionFailed as error:
        report = error.report
    conclude(report, name)


def check(candidate: Side, reference: Side | None, standard: Standard | None = None) -> Report:
    """Judge a candidate, raise its warnings, and look for the line of a failure."""
    __tracebackhide__ = True
    judgement = judge_candidate(candidate, reference, standard)
    for warning in judgement.report.warnings:
        warnings.warn(warning, stacklevel=3)
    return (
        explain(judgement, candidate, reference) if judgement.report.verdict == "fail" else judgement.report
    )


def judge_candidate(candidate: Side, reference: Side | None, standard: Standard | None = None) -> Judgement:
    """Judge a candidate by a standard or, without one, by as much measuring as the verdict needs."""
    __tracebackhide__ = True
    require_masks(candidate)
    if standard is None:
        assert reference is not None
        for rough in rough_standards(reference, candidate):
            judgement = _judge(candidate, reference, rough)
            if is_settled(judgement.report, rough):
                return _with_devices_and_omissions(judgement, candidate, reference, rough)
            if not could_settle(judgement.report, rough):
                break
        standard = standard_of(reference)
    return _with_devices_and_omissions(_judge(candidate, reference, standard), candidate, reference, standard)


def require_masks(side: Side) -> None:
    """Raise `PreconditionFailed` if a mask of `where=` leaves nothing to compare."""
    __tracebackhide__ = True
    if empty := empty_masks(side.options.where):
        raise PreconditionFailed(Report(empty))


def _judge(candidate: Side, reference: Side | None, standard: Standard) -> Judgement:
    __tracebackhide__ = True
    outputs, standard = align(candidate, standard)
    programs = _programs(candidate, reference, standard)
    if device := candidate.real_device:
        standard = add_device_noise(standard, programs, device)
    return judge(
        outputs, standard, candidate.options, functools.partial(compare_formulas, programs, outputs, standard)
    )


def _with_devices_and_omissions(
    judgement: Judgement, candidate: Side, reference: Side | None, standard: Standard
) -> Judgement:
    """Go on from the judgement of the outputs as they came. No device has widened `standard`."""
    device, options, has_passed = candidate.device, candidate.options, judgement.report.ok
    programs = _programs(candidate, reference, judgement.standard)
    if device and device.is_simulated:
        sides = (side.notices.is_pytorch for side in (candidate, reference or candidate))
        judgement = judge_simulated(judgement, programs, options, device, *sides)
    report = with_omissions(judgement.report, judgement.standard.expected, candidate.call.args)
    judgement = judgement.with_report(report.with_caveats(*candidate.notices.caveats))
    is_jax = reference and not (reference.notices.is_pytorch or isinstance(reference.call.fn, TorchProgram))
    # Under fixed tolerances nothing else is traced on a CPU.
    if reference and is_jax and has_passed and (device or not options.is_fixed):
        as_written = _programs(candidate.as_written(), reference.as_written(), standard)
        judgement = with_lost_precision(judgement, programs, as_written, standard, options, device)
    return judgement


def _programs(candidate: Side, reference: Side | None, standard: Standard) -> Programs:
    def trace_reference() -> Program | None:
        try:
            return reference.measurable_program(standard.expected) if reference else None
        except (
            Exception
        ):  # It is the user's code. JAX may not trace it, and a pin's may no longer run at all.
            return None

    return Programs(lambda: candidate.measurable_program(standard.expected), trace_reference)
