"""What a failure says beyond its numbers: which line is at fault, and which side is nearer the truth."""

import contextlib
import dataclasses

import numpy as np

from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue
from ..diagnosis.locate import diverge, noisy_trail, unknown
from ..diagnosis.overflow import differs_elsewhere, find_overflows, not_finite
from ..diagnosis.pinned_trail import pack_trail, unpack_trail
from ..diagnosis.precision import (
    describe_overflow,
    nearer_the_truth,
    where_device_loses_precision,
    where_precision_is_lost,
    with_overflow,
)
from ..diagnosis.trail import Budget, OverBudget
from ..engine.noise_model import NoiseModel
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from ..progress import stage
from ..reports.divergence import Divergence
from ..reports.findings import Finding, Kind
from ..reports.report import Report
from ..settings import settings
from ..verdict.decide import Reason
from ..verdict.formula import Programs, compare_formulas
from ..verdict.judge import Judgement, judge
from ..verdict.standard import Standard
from .alignment import align
from .sides import Side


@stage("locating", is_limited=False)
def explain(failure: Judgement, candidate: Side, reference: Side | None) -> Report:
    """Add a diagnosis to a failure's report. Whatever goes wrong here, the verdict stands."""
    report, standard, paths = failure.report, failure.standard, _failing_paths(failure)
    if report.divergence or not paths:
        return report
    if reference and standard.is_pinned and not report.simulated and _has_changed(reference, standard):
        changed = Finding(Kind.REFERENCE_CHANGED, has_trail=bool(standard.trail))
        report, reference = report.with_caveats(changed), None
    if not settings().locate_seconds:
        return report
    budget = Budget(settings().locate_seconds, settings().locate_megabytes)
    is_imprecise = failure.reasons.get(paths[0]) is Reason.LESS_PRECISE
    program = candidate.program_or_none(standard.expected) if candidate.device else None
    if program and candidate.device and (report.simulated or is_imprecise):
        report = dataclasses.replace(
            report, divergence=where_device_loses_precision(program, paths[0], candidate.device)
        )
    # A candidate that was simulated has passed on the CPU, where the two sides would only agree again.
    if report.divergence or report.simulated or not (reference or standard.trail or is_imprecise):
        return report
    report = dataclasses.replace(report, divergence=_find_divergence(failure, candidate, reference, budget))
    pair = next(pairs({paths[0]: failure.outputs[paths[0]]}, standard.only(paths[:1]).expected))
    # In half precision the two questions have already told the formula from the precision.
    if (
        isinstance(pair, Pair)
        and is_inexact(pair.expected.dtype)
        and not ((leaf := standard.leaf(paths[0])) and leaf.is_half_precision)
    ):
        with contextlib.suppress(OverBudget):
            budget.spend()
            ours = candidate.program_or_none(standard.expected)
            theirs = reference.program_or_none(standard.expected) if reference else None
            is_another = failure.reasons.get(paths[0]) is Reason.ANOTHER_FORMULA
            if np.isfinite(report.used):
                report = report.with_caveats(*nearer_the_truth(pair, ours, theirs, is_another))
    return report


@stage("locating", is_limited=False)
def locate_failure(failure: Judgement, candidate: Side, reference: Side) -> Divergence:
    """Find where the two sides part. It was asked for, so a budget of 0 does not turn it off."""
    budget = Budget(settings().locate_seconds or np.inf, settings().locate_megabytes)
    return failure.report.divergence or _find_divergence(failure, candidate, reference, budget)


@stage("keeping a trail", is_limited=False)
def trail_to_pin(standard: Standard, reference: Side) -> tuple[bytes, list[Finding]]:
    """Make what a pin keeps of its reference's trail, or a warning that says why that failed."""
    program, given = reference.program_or_none(standard.expected), settings()
    if not (program and standard.noise and given.trail_kilobytes and given.locate_seconds):
        return b"", []
    # Nothing will be compared element by element, so no value is kept beside its fingerprint.
    budget = Budget(given.locate_seconds, given.locate_megabytes, keeps_values=False)
    try:
        catalogue = Catalogue.of(program.weights)
        trail = noisy_trail(program.unrolled, standard.wide is not None, budget, catalogue, for_pin=True)
        content = pack_trail(trail, given.root, int(given.trail_kilobytes * 1000))
        problem = "its outputs alone are over trail_kilobytes in [tool.parity]"
    except Exception as error:  # Any operation may refuse to run alone, and the pin is good without.
        content, problem = b"", str(error) if isinstance(error, OverBudget) else first_line(error)
    return content, [] if content else [Finding(Kind.NO_TRAIL, reason=problem)]


def _failing_paths(failure: Judgement) -> list[Path]:
    """List the bad leaves that both sides have, worst first. Another formula comes before lost precision."""
    shared = failure.standard.expected.keys() & failure.outputs.keys()
    paths = [
        leaf.path for leaf in failure.report.failed_leaves or failure.report.bad_leaves if leaf.path in shared
    ]
    return [path for path in paths if failure.reasons.get(path) is not Reason.LESS_PRECISE] or paths


def _has_wide_result(standard: Standard, path: Path) -> bool:
    return standard.wide is not None and path in standard.wide.values


def _has_changed(reference: Side, pinned: Standard) -> bool:
    """Whether a pin's reference no longer gives the pinned outputs."""
    try:
        outputs, standard = align(reference, pinned)
        programs = Programs(lambda: reference.program(standard.expected), lambda: None)
        options = dataclasses.replace(reference.options, allow_nan=True)
        judgement = judge(
            outputs, standard, options, lambda leaves: compare_formulas(programs, outputs, standard, leaves)
        )
    except Exception:  # It is the user's code. If it no longer runs, that must not hide the mismatch.
        return True
    return bool(judgement.report.failed_leaves)


def _find_divergence(
    failure: Judgement, candidate: Side, reference: Side | None, budget: Budget
) -> Divergence:
    """Name the line that overflows, unless the two sides have parted in a way that may be the cause of it."""
    paths, overflow = _failing_paths(failure), None
    # Any operation may refuse to run alone, and the search for the parting will then say so.
    with contextlib.suppress(Exception):
        sides = failure.outputs[paths[0]].value, failure.standard.expected[paths[0]].value
        if (wrong := not_finite(*sides)) is not None and wrong.any():
            program = candidate.program(failure.standard.expected).unrolled
            overflow = find_overflows(program, paths[0], wrong, budget).direct
    if overflow is None:
        return _find_parting(failure, candidate, reference, budget)
    is_same_formula = failure.reasons.get(paths[0]) is Reason.LESS_PRECISE
    if is_same_formula or (overflow.is_too_large and not differs_elsewhere(*sides)):
        return describe_overflow(overflow)
    return with_overflow(_find_parting(failure, candidate, reference, budget), overflow)


def _find_parting(failure: Judgement, candidate: Side, reference: Side | None, budget: Budget) -> Divergence:
    standard, paths, programs = failure.standard, _failing_paths(failure), []
    if reference is None and standard.trail:
        with contextlib.suppress(Exception):  # A damaged trail is reported below, if it is needed at all.
            candidate = candidate.with_cotangent_for_one(unpack_trail(standard.trail).cotangent_for_one)
    for role, side in (("candidate", candidate), ("reference", reference)):
        try:
            programs += [side.program(standard.expected).unrolled] if side else []
        except Untraceable as error:
            return unknown(f"JAX cannot trace the {role} ({error}){error.advice}")
    if not paths:
        return unknown("the failing leaves are not arrays that both sides compute")
    is_half, answer = _has_wide_result(standard, paths[0]), failure.answers.get(paths[0])
    try:
        # A cast down in a float32 program shows plainly beside the reference, which says more.
        is_cast = reference and not is_half and _is_coarse(programs[0], paths[0])
        if failure.reasons.get(paths[0]) is Reason.LESS_PRECISE and not is_cast:
            return where_precision_is_lost(programs[0], paths[0], failure.outputs[paths[0]].value, budget)
        # The trail of a pin with a wide result is that of a wide run, for its float32 leaves too.
        is_wide = bool(answer and is_half) or (reference is None and standard.wide is not None)
        if is_half and not answer and reference is None:
            return unknown("the pin's trail is that of a wide run, and the candidate was not run wider")
        if is_wide:
            truths = {p: x.pair.expected for p, x in failure.answers.items() if _has_wide_result(standard, p)}
            standard = standard.for_wide_runs(truths)
            programs = [
                answer.reading.apply(program, 32) if answer and is_half else program for program in programs
            ]
        paths = [path for path in paths if _has_wide_result(failure.standard, path) == is_half]
        theirs = programs[1] if reference else unpack_trail(failure.standard.trail)
        return diverge(programs[0], theirs, paths, standard, budget, is_wide)
    except OverBudget as error:
        return unknown(str(error))
    except Exception as error:  # Any operation may refuse to run alone, and the mismatch must still be shown.
        return unknown(f"running one operation at a time gave {first_line(error)}")


def _is_coarse(program: Program, path: Path) -> bool:
    outputs = dict(zip(program.names, program.block.outputs, strict=True))
    return outputs.get(path) in NoiseModel(program.block).facts.coarse
