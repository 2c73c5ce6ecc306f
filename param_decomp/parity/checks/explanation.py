"""What a failure says beyond its numbers: which line is at fault, and which side is nearer the truth."""

import contextlib
import dataclasses
import inspect

import msgspec
import numpy as np

from ..comparison.host import Keys
from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue
from ..diagnosis.budget import Budget, OverBudget
from ..diagnosis.evidence import noisy_trail
from ..diagnosis.locate import Failure, diverge, unknown
from ..diagnosis.overflow import differs_elsewhere, find_overflows, not_finite
from ..diagnosis.pinned_trail import pack_trail, unpack_trail
from ..diagnosis.precision import (
    describe_overflow,
    is_within_own_rounding,
    nearer_the_truth,
    where_device_loses_precision,
    where_precision_is_lost,
    with_overflow,
)
from ..diagnosis.trail import Trail
from ..engine.noise_model import NoiseModel
from ..programs.calls import argument_leaves
from ..programs.edits import keep_outputs
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from ..progress import stage
from ..reports.divergence import Divergence
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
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
    if report.divergence or report.simulated:
        return report
    report = dataclasses.replace(report, divergence=_find_divergence(failure, candidate, reference, budget))
    pair, leaf = _pair_at(failure, paths[0]), standard.leaf(paths[0])
    # In half precision the two questions have already told the formula from the precision.
    if pair and not (leaf and leaf.is_half_precision):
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
    leaves = failure.report.failed_leaves or failure.report.bad_leaves
    paths = [x.path for x in leaves if x.path in shared and not _is_of_another_type(x)]
    return [path for path in paths if failure.reasons.get(path) is not Reason.LESS_PRECISE] or paths


def _pair_at(failure: Judgement, path: Path) -> Pair | None:
    """Return both sides of a leaf, if they are floats of one shape."""
    pair = next(pairs({path: failure.outputs[path]}, failure.standard.only([path]).expected))
    return pair if isinstance(pair, Pair) and is_inexact(pair.expected.dtype) else None


def _is_of_another_type(leaf: LeafReport) -> bool:
    """No value of such a leaf was compared, so nothing is known of the lines that compute it."""
    return any(finding.kind in (Kind.DTYPE, Kind.SHAPE) for finding in leaf.findings)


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
    if not (paths := _failing_paths(failure)):
        return unknown(
            failure.report.bad_leaves[0].summary if failure.report.bad_leaves else "nothing was compared"
        )
    try:
        program = candidate.program(failure.standard.expected)
        is_half = _has_wide_result(failure.standard, paths[0])
        # A cast down in a float32 program is a slip that an edit can undo.
        is_cast = not is_half and _is_coarse(program, paths[0])
        is_imprecise = failure.reasons.get(paths[0]) is Reason.LESS_PRECISE
        if is_imprecise and not is_cast:
            return where_precision_is_lost(
                program.unrolled, paths[0], failure.outputs[paths[0]].value, budget
            )
        if not (paths := [path for path in paths if path in program.computed_paths]):
            return unknown("the failing leaves are not arrays that the candidate computes in JAX")
        found = diverge(_failure_to_explain(failure, paths, candidate, reference), budget)
        pair = _pair_at(failure, paths[0])
        if found.confirmed or not (
            pair and (is_imprecise or (not is_half and is_within_own_rounding(program, pair)))
        ):
            return found
        lost = where_precision_is_lost(program.unrolled, paths[0], pair.actual, budget)
        return lost if lost.candidate else found
    except Untraceable as error:
        return unknown(f"JAX cannot trace the candidate ({error}){error.advice}")
    except OverBudget as error:
        return unknown(str(error))
    except Exception as error:  # Any operation may refuse to run alone, and the mismatch must still be shown.
        return unknown(f"running one operation at a time gave {first_line(error)}")


def _failure_to_explain(
    failure: Judgement, paths: list[Path], candidate: Side, reference: Side | None
) -> Failure:
    """Choose the programs and the standard in which a failure shows most plainly."""
    standard, subject = failure.standard, "the two"
    theirs: Program | Trail | None = None
    with contextlib.suppress(Untraceable):
        theirs = reference.measurable_program(standard.expected).unrolled if reference else None
    with contextlib.suppress(msgspec.DecodeError):  # Without a trail, edits are judged by the outputs alone.
        theirs = unpack_trail(standard.trail) if theirs is None and standard.trail else theirs
    if isinstance(theirs, Trail):
        candidate = candidate.with_cotangent_for_one(theirs.cotangent_for_one)
    if candidate.options.grad and (forward := [path for path in paths if path[0] != "grad"]):
        # An edit of the forward pass does not reach the operations that were derived from it.
        candidate = candidate.without_gradients()
        paths, subject = forward, "their outputs"
    program = candidate.program(standard.expected).with_unused
    is_half, answer = _has_wide_result(standard, paths[0]), failure.answers.get(paths[0])
    paths = [path for path in paths if _has_wide_result(standard, path) == is_half]
    others = [x.path for x in failure.report.leaves if x.verdict == "pass" and x.path in program.names]
    judged = [
        path for path in (*paths, *others) if isinstance(standard.expected[path].value, np.ndarray | Keys)
    ]
    # The trail of a pin with a wide result is that of a wide run, for its float32 leaves too.
    is_wide = bool(answer and is_half) or (
        isinstance(theirs, Trail) and standard.wide is not None and not is_half
    )
    if is_wide:
        truths = {p: x.pair.expected for p, x in failure.answers.items() if _has_wide_result(standard, p)}
        standard = standard.for_wide_runs(truths)
    if answer and is_half:
        program = answer.reading.apply(program, 32)
        theirs = answer.reading.apply(theirs, 32) if isinstance(theirs, Program) else theirs
    if isinstance(theirs, Program):
        theirs = keep_outputs(theirs, judged) if theirs.names.keys() >= set(judged) else None
    elif theirs and (not theirs.outputs.keys() >= set(paths) or (is_half and not answer)):
        theirs = None
    names = _argument_names(candidate, reference)
    return Failure(program, theirs, paths, standard.only(judged), candidate.options, is_wide, names, subject)


def _argument_names(candidate: Side, reference: Side | None) -> dict[Path, str]:
    """Name each array among the arguments after the parameter that takes it."""
    parameters: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # A function need not have a signature.
        signature = inspect.signature(candidate.call.fn).parameters.values()
        parameters = [x.name for x in signature if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names = {}
    for (_, number, *rest), leaf in argument_leaves(candidate.call.args).items():
        given = dict(enumerate(parameters)).get(int(number))
        names[number, *rest] = leaf.name.replace(f"args[{number}]", given, 1) if given else leaf.name
    return names


def _is_coarse(program: Program, path: Path) -> bool:
    outputs = dict(zip(program.names, program.block.outputs, strict=True))
    return outputs.get(path) in NoiseModel(program.block).facts.coarse
