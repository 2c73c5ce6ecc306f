"""What a failure says beyond its numbers: which side is nearer the truth, and which line is at fault."""

import contextlib
import dataclasses

import numpy as np

from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..diagnosis.locate import diverge, unknown
from ..diagnosis.precision import nearer_the_truth, where_precision_is_lost
from ..diagnosis.trail import Budget, OverBudget
from ..engine.noise_model import NoiseModel
from ..programs.trace import Untraceable, first_line
from ..reports.divergence import Divergence
from ..reports.report import Report
from ..settings import settings
from .questions import Judgement
from .sides import Side


def explained(failure: Judgement, candidate: Side, reference: Side | None) -> Report:
    """The failure's report with its diagnosis. Whatever goes wrong here, the verdict stands."""
    paths = _failing(failure)
    if not settings().locate_seconds or not paths or not (reference or failure.is_imprecise):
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


def located(failure: Judgement, candidate: Side, reference: Side) -> Divergence:
    """Where the two sides part. It was asked for, so a budget of 0 does not turn it off."""
    budget = Budget(settings().locate_seconds or np.inf, settings().locate_megabytes)
    return _located(failure, candidate, reference, budget)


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
            return unknown(f"JAX cannot trace the {role} ({error})")
    paths, baseline, formula = _failing(failure), failure.baseline, failure.other_formula
    try:
        # A cast down in a float32 program shows plainly beside the reference, which says more.
        is_cast = (
            len(programs) == 2 and not baseline.wide and bool(NoiseModel(programs[0].block).facts.coarse)
        )
        if failure.is_imprecise and not is_cast:
            return where_precision_is_lost(programs[0], paths[0], failure.actual[paths[0]].value, budget)
        if formula and baseline.wide:
            programs[: len(formula.sides)] = [side.applied(unrolled=True) for side in formula.sides]
            paths = [path for path in paths if path in formula.baseline.expected]
            return diverge(programs[0], programs[1], paths, formula.baseline, budget, widened=True)
        return diverge(programs[0], programs[1], paths, baseline, budget)
    except OverBudget as error:
        return unknown(str(error))
    except Exception as error:  # Any operation may refuse to run alone, and the mismatch must still be shown.
        return unknown(f"running one operation at a time gave {first_line(error)}")
