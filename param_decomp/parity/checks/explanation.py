"""What a failure says beyond its numbers: which side is nearer the truth, and which line is at fault."""

import contextlib
import dataclasses

import numpy as np

from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue
from ..diagnosis.locate import diverge, noisy_trail, unknown
from ..diagnosis.pinned_trail import pack_trail, unpack_trail
from ..diagnosis.precision import nearer_the_truth, where_precision_is_lost
from ..diagnosis.trail import Budget, OverBudget
from ..engine.noise_model import NoiseModel
from ..noise.baseline import Baseline
from ..programs.trace import Untraceable, first_line
from ..progress import stage
from ..reports.divergence import Divergence
from ..reports.report import Report
from ..settings import settings
from .questions import Judgement
from .sides import Side


@stage("locating", is_limited=False)
def explained(failure: Judgement, candidate: Side, reference: Side | None) -> Report:
    """The failure's report with its diagnosis. Whatever goes wrong here, the verdict stands."""
    paths = _failing(failure)
    if (
        not settings().locate_seconds
        or not paths
        or not (reference or failure.baseline.trail or failure.is_imprecise)
    ):
        return failure.report
    budget = Budget(settings().locate_seconds, settings().locate_megabytes)
    report = dataclasses.replace(failure.report, divergence=_located(failure, candidate, reference, budget))
    pair = next(pairs({paths[0]: failure.actual[paths[0]]}, {paths[0]: failure.baseline.expected[paths[0]]}))
    # In half precision the two questions have already told the formula from the precision.
    if failure.baseline.wide or not (isinstance(pair, Pair) and is_inexact(pair.expected.dtype)):
        return report
    with contextlib.suppress(OverBudget):
        budget.spend()
        programs = (
            side.program_or_none(failure.baseline.expected) if side else None
            for side in (candidate, reference)
        )
        if np.isfinite(report.used) and (sentence := nearer_the_truth(pair, *programs)):
            report = report.with_notes(sentence)
    return report


@stage("locating", is_limited=False)
def located(failure: Judgement, candidate: Side, reference: Side) -> Divergence:
    """Where the two sides part. It was asked for, so a budget of 0 does not turn it off."""
    budget = Budget(settings().locate_seconds or np.inf, settings().locate_megabytes)
    return _located(failure, candidate, reference, budget)


@stage("keeping a trail", is_limited=False)
def trail_to_pin(baseline: Baseline, reference: Side) -> tuple[bytes, list[str]]:
    """What a pin keeps of its reference's trail, and a warning if that could not be made."""
    program, given = reference.program_or_none(baseline.expected), settings()
    if not (program and baseline.noise and given.trail_kilobytes and given.locate_seconds):
        return b"", []
    # Nothing will be compared element by element, so no value is kept beside its fingerprint.
    budget = Budget(given.locate_seconds, given.locate_megabytes, keeps_values=False)
    try:
        catalogue = Catalogue.of(program.weights)
        trail = noisy_trail(program.unrolled, baseline.wide is not None, budget, catalogue, for_pin=True)
        content = pack_trail(trail, given.root, int(given.trail_kilobytes * 1000))
        problem = "" if content else "its outputs alone are over trail_kilobytes in [tool.parity]"
    except Exception as error:  # Any operation may refuse to run alone, and the pin is good without.
        content, problem = b"", str(error) if isinstance(error, OverBudget) else first_line(error)
    warnings = [f"the pin has no trail, so only a reference that still runs can locate a failure: {problem}"]
    return content, warnings if problem else []


def _failing(failure: Judgement) -> list[Path]:
    """The bad leaves that both sides have, worst first."""
    shared = failure.baseline.expected.keys() & failure.actual.keys()
    return [leaf.path for leaf in failure.report.bad_leaves if leaf.path in shared]


def _located(failure: Judgement, candidate: Side, reference: Side | None, budget: Budget) -> Divergence:
    programs = []
    for role, side in (("candidate", candidate), ("reference", reference)):
        try:
            programs += [side.program(failure.baseline.expected).unrolled] if side else []
        except Untraceable as error:
            return unknown(f"JAX cannot trace the {role} ({error}){error.advice}")
    paths, baseline, formula = _failing(failure), failure.baseline, failure.other_formula
    try:
        # A cast down in a float32 program shows plainly beside the reference, which says more.
        is_cast = (
            len(programs) == 2 and not baseline.wide and bool(NoiseModel(programs[0].block).facts.coarse)
        )
        if failure.is_imprecise and not is_cast:
            return where_precision_is_lost(programs[0], paths[0], failure.actual[paths[0]].value, budget)
        widened = bool(formula and baseline.wide)
        if formula and widened:
            programs[: len(formula.sides)] = [side.applied(unrolled=True) for side in formula.sides]
            paths = [path for path in paths if path in formula.baseline.expected]
        elif baseline.wide and reference is None:
            return unknown("the pin's trail is that of a wide run, and the candidate was not run wider")
        theirs = programs[1] if reference else unpack_trail(baseline.trail)
        standard = formula.baseline if formula and widened else baseline
        return diverge(programs[0], theirs, paths, standard, budget, widened)
    except OverBudget as error:
        return unknown(str(error))
    except Exception as error:  # Any operation may refuse to run alone, and the mismatch must still be shown.
        return unknown(f"running one operation at a time gave {first_line(error)}")
