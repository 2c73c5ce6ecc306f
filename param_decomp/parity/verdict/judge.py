"""`judge`: gather the evidence on each leaf, have `decide` choose, and describe what did not pass."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..comparison.close import all_nan_notes, compare_leaves, judge_fixed
from ..comparison.host import flat_float64, rms
from ..comparison.pairs import Pair, dtype_name, pairs
from ..comparison.tolerances import Options, is_inexact, tolerance_for
from ..comparison.trees import Leaves, Path
from ..noise.levels import LeafNoise
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from .decide import LOST_IN_HALF_PRECISION, MOST_FLIPPED, REACH_MARGIN, Reason, decide, require_evidence
from .describe import Description, describe_elements, describe_flips, describe_precision
from .evidence import Evidence
from .formula import Answer, Answers
from .precision import PrecisionScore, score_precision
from .scores import room_for, score_elements
from .standard import LeafStandard, Standard

_FAR_ABOVE = 64.0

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
    coarse: dict[str, float] = {}
    for path, (pair, leaf) in measured.items():
        answer, precision = answers.leaves.get(path), None
        if answer and answer.score.used_without_flips <= 1:
            precision = score_precision(pair, leaf, answer.other_truths, allow_nan)
        evidence = Evidence(
            direct[path], answer.score if answer else None, precision, bool(answer and answer.doubts)
        )
        verdict, reasons[path], used = decide(evidence, leaf, options.allow_less_precise)
        findings, picture = _describe(reasons[path], pair, leaf, answer, precision, allow_nan)
        size, dtype = _count_checked(leaf), dtype_name(pair.expected.dtype)
        reports.append(LeafReport(path, pair.name, verdict, used, size, dtype, findings, picture))
        caveats += _flip_caveats(reasons[path], leaf, precision)
        caveats += _justified_noise_caveats(pair, leaf, answer) if path in standard.justified else ()
        if (
            leaf.is_half_precision
            and leaf.noise.sigma
            and size
            and leaf.expected.any()
            and not (answer and answer.is_sharp)
        ):
            is_rounded = answer and answer.is_from_wider_arguments
            coarse[leaf.name] = _smallest_seen(answer.noise if answer and is_rounded else leaf.noise, leaf)

    fixed, faint = judge_fixed(others, None, None, allow_nan)
    if coarse:
        caveats.append(Finding(Kind.HALF_PRECISION_ONLY, names=list(coarse), smallest=max(coarse.values())))
    caveats += _unmeasured_caveats([pair for pair in others if isinstance(pair, Pair)], faint)
    caveats += all_nan_notes(standard.expected) if allow_nan else ()
    report = Report((*reports, *fixed), tuple(caveats), looser=standard.looser)
    if Kind.VANISHING_LEAF in report.kinds and not any(leaf.size for leaf in report.leaves):
        report = require_evidence(report, Finding(Kind.ONLY_NOISE))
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
        case Reason.ANOTHER_FORMULA if answer and leaf.is_half_precision:
            return describe_elements(answer.pair, answer.noise, True, Kind.ANOTHER_FORMULA)
        case Reason.ANOTHER_FORMULA | Reason.DIFFERS:
            return describe_elements(pair, leaf.noise, allow_nan, Kind.VALUES_DIFFER)
        case Reason.LESS_PRECISE if precision:
            return describe_precision(precision, pair)
        case Reason.FORMULA_FLIPPED if answer:
            return describe_flips(answer.pair, answer.noise, True)
        case Reason.FLIPPED:
            return describe_flips(pair, leaf.noise, allow_nan)
        case Reason.FORMULA_DOUBTFUL if answer:
            return Description(answer.doubts)
        case Reason.SWAMPED:
            return Description((Finding(Kind.SWAMPED, relative=leaf.noise.relative),))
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
    if reason is Reason.ONLY_FLIPS:
        yield Finding(Kind.FLIPS_EXCUSED, name=leaf.name, decisions=leaf.noise.decisions)
        if precision and precision.flipped_share > MOST_FLIPPED and leaf.noise.reach:
            smallest = REACH_MARGIN * rms(leaf.noise.reach.flat()) / (rms(leaf.expected) or 1.0)
            yield Finding(Kind.MOSTLY_FLIPS, name=leaf.name, smallest=smallest)


def _justified_noise_caveats(pair: Pair, leaf: LeafStandard, answer: Answer | None) -> Iterator[Finding]:
    """State the resolution where the problem alone bounds the candidate's noise loosely, or not at all."""
    if (sigma := leaf.noise.sigma) is None:
        return
    if not leaf.expected.any() and pair.actual.any():
        yield Finding(Kind.AGAINST_ZEROS, name=leaf.name, size=leaf.noise.rms_limit * rms(sigma.flat()))
    is_judged = answer and leaf.is_half_precision and _count_checked(leaf) and leaf.expected.any()
    if is_judged and (smallest := _smallest_seen(leaf.noise, leaf)) > LOST_IN_HALF_PRECISION:
        yield Finding(Kind.ILL_CONDITIONED, name=leaf.name, smallest=smallest)


def _smallest_seen(noise: LeafNoise, leaf: LeafStandard) -> float:
    """Find the smallest error that is sure to fail if it is spread over a leaf, as a share of its size."""
    assert noise.sigma is not None
    sizes = np.abs(flat_float64(leaf.expected))
    # A mask's fill, or a few values far above the rest, would make the figure look small.
    finite = np.unique(sizes[np.isfinite(sizes) & (sizes > 0)])
    real = sizes <= _FAR_ABOVE * (np.median(finite) if finite.size else 0.0)
    return noise.rms_limit * room_for(noise) * rms(noise.sigma.flat()[real]) / (rms(sizes[real]) or 1.0)


def _unmeasured_caveats(unmeasured: list[Pair], faint: list[str]) -> Iterator[Finding]:
    if faint:
        yield Finding(Kind.UNDER_ATOL, names=faint)
    floats = [pair for pair in unmeasured if is_inexact(pair.expected.dtype)]
    if differing := [
        pair for pair in floats if not np.array_equal(pair.actual, pair.expected, equal_nan=True)
    ]:
        smallest = max(tolerance_for(pair.expected.dtype).rtol for pair in differing)
        yield Finding(Kind.UNMEASURED_LEAVES, names=[pair.name for pair in differing], smallest=smallest)
