"""What a failure says beyond its numbers: which side is nearer the truth, and where the two part."""

import contextlib
import dataclasses

import numpy as np

from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path
from ..diagnosis.locate import diverge, unknown
from ..diagnosis.trail import Budget, OverBudget
from ..diagnosis.truth import nearer_the_truth
from ..noise.baseline import Baseline
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from ..reports.divergence import Divergence
from ..reports.report import Report
from ..settings import settings
from .sides import Side


@dataclasses.dataclass(frozen=True)
class Failure:
    """A report that is no pass, with all that went into it."""

    report: Report
    candidate: Side
    reference: Side
    actual: Leaves
    baseline: Baseline

    @property
    def paths(self) -> list[Path]:
        """The bad leaves that both sides have, worst first."""
        shared = self.baseline.expected.keys() & self.actual.keys()
        return [leaf.path for leaf in self.report.bad_leaves if leaf.path in shared]


def explained(failure: Failure) -> Report:
    """The failure's report with its diagnosis. Whatever goes wrong here, the verdict stands."""
    if not settings().locate_seconds or not failure.paths:
        return failure.report
    budget = Budget(settings().locate_seconds, settings().locate_megabytes)
    sides = _traces(failure)
    report = dataclasses.replace(failure.report, divergence=_located(failure, sides, budget))
    with contextlib.suppress(OverBudget):
        budget.spend()
        path = failure.paths[0]
        pair = next(pairs({path: failure.actual[path]}, {path: failure.baseline.expected[path]}))
        if isinstance(pair, Pair) and is_inexact(pair.expected.dtype) and np.isfinite(report.used):
            programs = (side if isinstance(side, Program) else None for side in sides.values())
            if sentence := nearer_the_truth(path, pair.actual, pair.expected, *programs):
                report = report.with_notes(sentence)
    return report


def located(failure: Failure) -> Divergence:
    """Where the two sides part. It was asked for, so a budget of 0 does not turn it off."""
    budget = Budget(settings().locate_seconds or np.inf, settings().locate_megabytes)
    return _located(failure, _traces(failure), budget)


def _traces(failure: Failure) -> dict[str, Program | Untraceable]:
    sides: dict[str, Program | Untraceable] = {}
    for role, side in (("candidate", failure.candidate), ("reference", failure.reference)):
        try:
            sides[role] = side.program(failure.baseline.expected)
        except Untraceable as error:
            sides[role] = error
    return sides


def _located(failure: Failure, sides: dict[str, Program | Untraceable], budget: Budget) -> Divergence:
    programs = []
    for side, traced in sides.items():
        if isinstance(traced, Untraceable):
            return unknown(f"JAX cannot trace the {side} ({traced})")
        programs.append(traced.unrolled)
    try:
        return diverge(programs[0], programs[1], failure.paths, failure.baseline, budget)
    except OverBudget as error:
        return unknown(str(error))
    except Exception as error:  # Any operation may refuse to run alone, and the mismatch must still be shown.
        return unknown(f"running one operation at a time gave {first_line(error)}")
