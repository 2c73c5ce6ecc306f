"""`judge`: gather the evidence on each leaf, have `decide` choose, and describe what did not pass."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..comparison.close import all_nan_notes, compare_leaves, judge_fixed
from ..comparison.pairs import Pair, dtype_name, pairs
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaves, Path
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from .decide import MOST_FLIPPED, Reason, decide, require_evidence
from .describe import Description, describe_elements, describe_flips, describe_precision
from .evidence import Evidence
from .formula import Answer, Answers
from .precision import PrecisionScore, score_precision
from .scores import score_elements
from .standard import LeafStandard, Standard

AskFormula = Callable[[Mapping[Path, LeafStandard]], Answers]
"""Answers, for as many of these leaves as it can, whether the candidate has the reference's formula."""


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A report, with what a diagnosis needs to know of how it came about."""

    report: Report
    outputs: Leaves
    standard: Standard
    reasons: Mapping[Path, Reason] = dataclasses.field(default_factory=dict)
    answers: Mapping[Path, Answer] = dataclasses.field(default_factory=dict)

    def with_report(self, report: Report) -> "Judgement":
        return dataclasses.replace(self, report=report)

    def with_caveats(self, *caveats: Finding) -> "Judgement":
        return self.with_report(self.report.with_caveats(*caveats))


def no_program(leaves: Mapping[Path, LeafStandard]) -> Answers:
    """Answer for a candidate that is only values, of which the formula cannot be asked."""
    is_half = any(leaf.is_half_precision for leaf in leaves.values())
    return Answers(caveats=[Finding(Kind.VALUES_ONLY)] if is_half else [])


def judge(outputs: Leaves, standard: Standard, options: Options, ask: AskFormula = no_program) -> Judgement:
    """Hold outputs to a standard. Explicit tolerances among the `options` take the place of its noise."""
    allow_nan = options.allow_nan
    if options.is_fixed:
        report = compare_leaves(
            outputs, standard.expected, rtol=options.rtol, atol=options.atol, allow_nan=allow_nan
        )
        return Judgement(report, outputs, dataclasses.replace(standard, noise=None, wide=None))
    measured: dict[Path, tuple[Pair, LeafStandard]] = {}
    others = []
    for pair in pairs(outputs, standard.expected):
        if isinstance(pair, Pair) and (leaf := standard.leaf(pair.path)):
            measured[pair.path] = pair, leaf
        else:
            others.append(pair)

    direct = {path: score_elements(pair, leaf.noise, allow_nan) for path, (pair, leaf) in measured.items()}
    # In float32 one comparison answers both questions, unless it does not pass.
    doubtful = {p: leaf for p, (_, leaf) in measured.items() if leaf.is_half_precision or direct[p].used > 1}
    answers = ask(doubtful) if doubtful else Answers()

    reports, reasons, caveats = [], {}, [*standard.caveats, *answers.caveats, *standard.noise_notes()]
    for path, (pair, leaf) in measured.items():
        answer, precision = answers.leaves.get(path), None
        if answer and answer.score.used_without_flips <= 1:
            precision = score_precision(pair, leaf, answer.other_truths, allow_nan)
        verdict, reasons[path], used = decide(
            Evidence(direct[path], answer.score if answer else None, precision), leaf
        )
        findings, picture = _describe(reasons[path], pair, leaf, answer, precision, allow_nan)
        size, dtype = _count_checked(leaf), dtype_name(pair.expected.dtype)
        reports.append(LeafReport(path, pair.name, verdict, used, size, dtype, findings, picture))
        caveats += _flip_caveats(reasons[path], leaf, precision)

    fixed, faint = judge_fixed(others, None, None, allow_nan)
    caveats += _unmeasured_caveats([pair for pair in others if isinstance(pair, Pair)], faint, standard)
    caveats += all_nan_notes(standard.expected) if allow_nan else ()
    report = require_evidence(Report((*reports, *fixed), tuple(caveats)))
    report = dataclasses.replace(report, looser=standard.looser)
    return Judgement(report, outputs, standard, reasons, answers.leaves)


def _describe(
    reason: Reason,
    pair: Pair,
    leaf: LeafStandard,
    answer: Answer | None,
    precision: PrecisionScore | None,
    allow_nan: bool,
) -> Description:
    match reason:
        case Reason.ANOTHER_FORMULA if answer and leaf.wide is not None:
            return describe_elements(answer.pair, leaf.truth_noise, True, Kind.ANOTHER_FORMULA)
        case Reason.ANOTHER_FORMULA | Reason.DIFFERS:
            return describe_elements(pair, leaf.noise, allow_nan, Kind.VALUES_DIFFER)
        case Reason.LESS_PRECISE if precision:
            return describe_precision(precision, pair.expected.shape)
        case Reason.FORMULA_FLIPPED if answer:
            return describe_flips(answer.pair, leaf.truth_noise, True)
        case Reason.FLIPPED:
            return describe_flips(pair, leaf.noise, allow_nan)
        case Reason.SWAMPED:
            noise = leaf.truth_noise if answer else leaf.noise
            return Description((Finding(Kind.SWAMPED, relative=noise.relative),))
    return Description(())


def _count_checked(leaf: LeafStandard) -> int:
    """Count the elements on which the noise sets a bound."""
    if leaf.truth_noise.standing == "vanishing":
        return 0
    sigma = leaf.truth_noise.sigma
    return (
        int(np.count_nonzero(sigma.codes < np.iinfo(sigma.codes.dtype).max)) if sigma else leaf.expected.size
    )


def _flip_caveats(reason: Reason, leaf: LeafStandard, precision: PrecisionScore | None) -> Iterator[Finding]:
    if reason is Reason.RESEMBLES_FLIPS:
        yield Finding(Kind.UNCONFIRMED_FLIPS, name=leaf.name)
    elif reason is Reason.ONLY_FLIPS:
        yield Finding(Kind.FLIPS_EXCUSED, name=leaf.name, decisions=leaf.noise.decisions)
        if precision and precision.flipped_share > MOST_FLIPPED:
            yield Finding(Kind.MOSTLY_FLIPS, name=leaf.name)


def _unmeasured_caveats(unmeasured: list[Pair], faint: list[str], standard: Standard) -> Iterator[Finding]:
    if faint:
        yield Finding(Kind.UNDER_ATOL, names=faint)
    floats = [pair for pair in unmeasured if is_inexact(pair.expected.dtype)]
    if floats and standard.noise is not None:
        yield Finding(Kind.UNMEASURED_LEAVES, names=[pair.name for pair in floats])
        if in_place := [pair.name for pair in floats if pair.path[0] == "args"]:
            yield Finding(Kind.UPDATED_IN_PLACE, names=in_place)
