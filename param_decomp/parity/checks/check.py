"""The route of every check between functions, from its two sides to its report."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping

from ..comparison.close import compare_leaves
from ..comparison.trees import Path
from ..comparison.where import empty_masks
from ..devices.lost_precision import with_lost_precision
from ..devices.simulation import judge_simulated
from ..devices.standards import add_device_noise
from ..engine.rules.widths import FLOAT32
from ..errors import PreconditionFailed
from ..noise.free_runs import furthest_moves
from ..programs.calls import argument_leaves
from ..programs.program import Program
from ..programs.pytorch.wrapper import TorchProgram
from ..progress import OutOfTime, time_check
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import Report
from ..verdict.blanks import Origins, origins_by_value, origins_in, require_information
from ..verdict.decide import cannot_judge, could_settle, is_settled, require_resolution
from ..verdict.formula import Answers, Programs, compare_formulas
from ..verdict.judge import Judgement, judge
from ..verdict.standard import LeafStandard, Standard
from ..verdict.updates import lost_updates
from .alignment import align, narrow_like
from .explanation import explain
from .omissions import with_omissions
from .probes import with_probes
from .sides import Side
from .standards import is_beyond_flips, rough_standards, standard_of
from .wider_arguments import ask_with_wider_arguments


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
        moves = functools.cache(lambda: furthest_moves(reference.measurable_program(reference.expected())))
        for rough in rough_standards(reference, candidate):
            judgement = _judge(candidate, reference, rough)
            if rough.has_untried_decisions and is_beyond_flips(judgement, moves):
                rough = dataclasses.replace(rough, has_untried_decisions=False)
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


def _judge(
    candidate: Side,
    reference: Side | None,
    standard: Standard,
    adjust: Callable[[Standard], Standard] | None = None,
) -> Judgement:
    """Judge the candidate's own outputs. `adjust` is given for a check on wider arguments."""
    __tracebackhide__ = True
    maker = functools.cache(lambda: reference if reference and _gives(reference, standard) else None)
    most_unit = FLOAT32 if adjust else math.inf
    outputs, aligned = align(candidate, standard, maker, most_unit)
    programs = _programs(candidate, reference, aligned)
    if device := candidate.real_device:
        aligned = add_device_noise(aligned, programs, device)
    aligned = adjust(aligned) if adjust else aligned

    wider = Answers()

    def ask(leaves: Mapping[Path, LeafStandard]) -> Answers:
        answers = compare_formulas(programs, outputs, aligned, leaves)
        left = {p: x for p, x in leaves.items() if x.is_half_precision and p not in answers.leaves}
        if left and not adjust and (theirs := maker()):
            wider.leaves = (
                wider.leaves or ask_with_wider_arguments(candidate, theirs, left, _judge_live).leaves
            )
            answers.leaves |= wider.leaves
        return answers

    judgement = judge(outputs, aligned, candidate.options, ask)
    if (probed := with_probes(judgement, candidate, maker, most_unit)) is not aligned:
        judgement = judge(outputs, probed, candidate.options, ask)
    return judgement


def _judge_live(candidate: Side, reference: Side, adjust: Callable[[Standard], Standard]) -> Judgement:
    return _judge(candidate, reference, standard_of(reference), adjust)


def _gives(reference: Side, standard: Standard) -> bool:
    """Whether calls of the reference speak for a standard. A pin's may be edited, or not be its maker."""
    if not standard.is_pinned:
        return True
    try:
        outputs = narrow_like(reference.expected(), standard.expected)
        expected = narrow_like(standard.expected, outputs)
        return compare_leaves(outputs, expected, rtol=0, atol=0, allow_nan=True).ok
    except Exception:  # It is the user's code, and a pin's may no longer run at all.
        return False


def _with_devices_and_omissions(
    judgement: Judgement, candidate: Side, reference: Side | None, standard: Standard
) -> Judgement:
    """Go on from the judgement of the outputs as they came. No device has widened `standard`."""
    device, options, has_passed = candidate.device, candidate.options, judgement.report.ok
    programs = _programs(candidate, reference, judgement.standard)
    if device and device.is_simulated:
        sides = (side.notices.is_pytorch for side in (candidate, reference or candidate))
        judgement = judge_simulated(judgement, programs, options, device, *sides)
    if device and device.taken_for:
        unknown = Finding(Kind.UNKNOWN_DEVICE, device=device.name, like=device.taken_for)
        judgement = judgement.with_caveats(unknown)

    def find_origins() -> Origins:
        if program := programs.reference():
            return origins_in(program)
        return origins_by_value(standard.expected, argument_leaves(candidate.call.args))

    report = require_resolution(require_information(judgement, find_origins))
    report = with_omissions(report, candidate.call.args)
    if report.ok:
        arguments = argument_leaves(candidate.call.args)
        report = report.with_caveats(*lost_updates(judgement.standard, arguments, programs.reference))
    judgement = judgement.with_report(report.with_caveats(*candidate.notices.caveats))
    is_jax = reference and not (reference.notices.is_pytorch or isinstance(reference.call.fn, TorchProgram))
    # Under fixed tolerances nothing else is traced on a CPU.
    if (
        reference
        and is_jax
        and has_passed
        and options.allow_less_precise < math.inf
        and (device or not options.is_fixed)
    ):
        as_written = _programs(candidate.as_written(), reference.as_written(), standard)
        judgement = with_lost_precision(judgement, programs, as_written, standard, options, device)
    return judgement


def _programs(candidate: Side, reference: Side | None, standard: Standard) -> Programs:
    def trace_reference() -> Program | None:
        try:
            return reference.measurable_program(standard.expected) if reference else None
        except Exception:  # It is the user's code. JAX may not trace it, and a pin's may no longer run.
            return None

    return Programs(lambda: candidate.measurable_program(standard.expected), trace_reference)
