"""The two questions of a check: is it the same formula, and is it as precise?

Half precision's noise is about 1%, and would hide any smaller bug. But the noise belongs to the number format
and the bug to the formula, so the two are judged apart. In float32 one comparison of the outputs answers
both, and they are only asked when that does not pass.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import msgspec
import numpy as np

from ..comparison.close import shares_of
from ..comparison.host import to_host, widened
from ..comparison.pairs import Pair, pairs
from ..comparison.trees import Leaves, Path
from ..noise.baseline import Baseline, judge_leaves, only_coarsely, without_flips
from ..noise.precision import SAME_FORMULA, Precision, judge_precision
from ..noise.scalars import without_lost_digits
from ..noise.wide import NoWideRun, in_float64, require_widenable
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.report import LeafReport, Report
from .formula import Formula, LostTables, WideTrial, compare_formulas
from .sides import Side

# In float64 the candidate has no rounding of its own, which is half of what a tolerance is for. So a float32
# failure is overturned only if the formula uses half of it at most, and a faint bug stays a failure.
_CLEARLY_THE_SAME = 0.5
_FLIPS = "{name} passes but for values that rounding took across a boundary{lines}"
_MOSTLY_FLIPS = (
    "the formula of {name} is the same, but flipped decisions could hide a loss of precision in most of it"
)


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A report, with what its diagnosis needs."""

    report: Report
    actual: Leaves
    baseline: Baseline
    other_formula: Formula | None = None  # If half-precision programs failed the first question.
    is_imprecise: bool = False  # Whether the formula is the same, and only the second question failed.


def with_exact_scalars(plain: Judgement, candidate: Side, allow_nan: bool) -> Judgement:
    """A pass, if digits that a float32 candidate loses in its constants explain all that is wrong."""
    noise = plain.baseline.noise
    if noise is None or noise.is_coarse or not 1 < plain.report.used < math.inf:
        return plain
    try:
        found = without_lost_digits(candidate.program(plain.baseline.expected), plain.actual)
    except (Untraceable, jax.errors.JaxRuntimeError):  # A device lacks float64, or a callback refuses to run.
        return plain
    if found is None or not (report := judge_leaves(found[0], plain.baseline, allow_nan)).ok:
        return plain
    return dataclasses.replace(plain, report=report.with_notes(found[1]), actual=found[0])


def with_questions(
    plain: Judgement, candidate: Side, find_reference: Callable[[], Program | None], allow_nan: bool
) -> Judgement:
    """`plain` compared the outputs element by element, and stands wherever the questions cannot be asked."""
    report, baseline = plain.report, plain.baseline
    noise, is_narrow = baseline.noise, baseline.wide is not None
    is_comparable = all(leaf.dtype or leaf.verdict == "pass" for leaf in report.leaves)
    is_doubtful = noise is not None and noise.is_coarse is False and report.used > 1
    if not is_comparable or not (is_narrow or is_doubtful):
        return dataclasses.replace(plain, report=without_flips(report, plain.actual, baseline))
    truth = baseline.wide or baseline
    assert noise is not None and truth.noise is not None
    try:
        program = candidate.program(baseline.expected)
        require_widenable(program)
        measured = {path: leaf for path, leaf in truth.expected.items() if _is_measured(plain, path)}
        untouched = {p: plain.actual[p] for p in measured if p[0] == "args" and p not in program.names}
        asked = {p: leaf for p, leaf in measured.items() if p in program.computed_paths or p in untouched}
        if not asked:
            raise NoWideRun("JAX computes none of the candidate's outputs")
        trial = WideTrial(dataclasses.replace(truth, expected=asked), truth.noise, untouched)
        formula = compare_formulas(program, trial, find_reference, is_narrow)
    except (Untraceable, NoWideRun) as error:
        reason = (
            str(error) if isinstance(error, LostTables) else f"the candidate cannot be run wider ({error})"
        )
        report = without_flips(report, plain.actual, baseline)
        if is_narrow:
            report = dataclasses.replace(report, weakened=(*report.weakened, only_coarsely(reason)))
        else:
            report = report.with_notes(f"{reason}, so lost precision cannot be told from a bug")
        return dataclasses.replace(plain, report=report)

    answers = {leaf.path: _headed(leaf) for leaf in formula.report.leaves}
    if is_narrow:
        report = report.with_notes(*formula.report.notes)
    if formula.report.verdict == "fail" and formula.report.bad_leaves:
        if not is_narrow and report.verdict == "fail":
            return plain
        return dataclasses.replace(plain, report=_with_leaves(report, answers), other_formula=formula)
    if not is_narrow and not (formula.report.ok and formula.report.used <= _CLEARLY_THE_SAME):
        return plain

    # A constant that one side rounds is no error of its operations, so there its own wide result counts too.
    own = in_float64(program) if is_narrow and any(side.scalars for side in formula.sides) else None
    report = dataclasses.replace(report, weakened=(*report.weakened, *formula.report.weakened))
    judgement = with_precision(dataclasses.replace(plain, report=report), answers, own or {}, allow_nan)
    weakened = list(judgement.report.weakened)
    if is_narrow and candidate.kernels:
        kernels = ", ".join(sorted(candidate.kernels))
        weakened.append(
            only_coarsely(f"the wide run takes the registered function for {kernels}, and not the kernel")
        )
    if unasked := [
        baseline.expected[p].name
        for p in truth.expected
        if is_narrow and p not in asked and _errs(baseline, p)
    ]:
        weakened.append(only_coarsely(f"JAX does not compute the candidate's {', '.join(unasked)}"))
    return dataclasses.replace(
        judgement, report=dataclasses.replace(judgement.report, weakened=tuple(weakened))
    )


def with_precision(
    plain: Judgement, answers: dict[Path, LeafReport], own: Leaves, allow_nan: bool
) -> Judgement:
    """The second question, for the leaves that have `answers` to the first.

    `own` is another result of the candidate's that is known to be right.
    """
    report, noise, wide = plain.report, plain.baseline.noise, plain.baseline.wide
    assert noise is not None
    changed, notes, weakened = {}, [], list(report.weakened)
    for leaf in report.leaves:
        if leaf.path in answers and _is_measured(plain, leaf.path) and (wide or leaf.verdict != "pass"):
            truths = [
                to_host(x[leaf.path].value) for x in ((wide.expected, own) if wide else ()) if leaf.path in x
            ]
            precision = _precision(leaf, answers[leaf.path], plain, truths, allow_nan)
            changed[leaf.path] = precision.report
            lines = "".join(f"\n{line}" for line in noise.leaves[leaf.path].decisions)
            notes += [_FLIPS.format(name=leaf.name, lines=f":{lines}" if lines else "")] * precision.has_flips
            weakened += [_MOSTLY_FLIPS.format(name=leaf.name)] * precision.is_mostly_excused
    report = dataclasses.replace(
        _with_leaves(report, changed),
        notes=tuple(dict.fromkeys((*report.notes, *notes))),
        weakened=tuple(dict.fromkeys(weakened)),
    )
    is_imprecise = bool(report.bad_leaves) and all(
        leaf.findings[0].startswith(SAME_FORMULA) for leaf in report.bad_leaves
    )
    return dataclasses.replace(plain, report=report, is_imprecise=is_imprecise)


def _precision(
    plain: LeafReport, formula: LeafReport, judged: Judgement, truths: list[np.ndarray], allow_nan: bool
) -> Precision:
    """A leaf's final verdict, once its formula has not failed."""
    baseline, path = judged.baseline, plain.path
    assert baseline.noise is not None
    noise = baseline.noise.leaves[path]
    # A quantiser or a solver allows for either side of its boundary. Other decisions matter to the caller,
    # except in half precision, where every sizeable program flips some.
    may_flip = bool(noise.causes) and ("branch" not in noise.causes or bool(baseline.wide and noise.sigma))
    pair = next(pairs({path: judged.actual[path]}, {path: baseline.expected[path]}))
    if noise.sigma is None or not isinstance(pair, Pair):
        has_flips = may_flip and plain.verdict == "inconclusive"
        precision = Precision(msgspec.structs.replace(formula, used=0.0) if has_flips else plain, has_flips)
    else:
        # No wide result excuses a candidate from the reference's own infinities and NaN.
        special = ~np.isfinite(pair.expected)
        if shares_of(
            widened(pair.actual[special]), widened(pair.expected[special]), np.ones(1), allow_nan
        ).any():
            return Precision(plain)
        precision = judge_precision(pair, truths, noise, allow_nan)
        if precision.has_flips and not may_flip:
            return Precision(plain)
    if precision.report.verdict == "pass" and formula.verdict != "pass":
        return Precision(formula)
    used = max(precision.report.used, formula.used)
    return precision._replace(report=msgspec.structs.replace(precision.report, used=used))


def _is_measured(plain: Judgement, path: Path) -> bool:
    """Whether both sides have this leaf, as an array that was judged by its noise."""
    expected, noise = plain.baseline.expected, plain.baseline.noise
    if path not in plain.actual or path not in expected or not noise or path not in noise.leaves:
        return False
    return isinstance(value := expected[path].value, np.ndarray) and noise.leaves[path].fits(value)


def _errs(baseline: Baseline, path: Path) -> bool:
    return path in baseline.expected and baseline.noise is not None and baseline.noise.leaves[path].noisy > 0


def _headed(leaf: LeafReport) -> LeafReport:
    if leaf.verdict == "pass":
        return leaf
    first, *rest = leaf.findings
    heading = "another formula: " * (leaf.verdict == "fail") + "with both run wider"
    return msgspec.structs.replace(leaf, findings=(f"{heading}, {first}", *rest))


def _with_leaves(report: Report, changed: dict[Path, LeafReport]) -> Report:
    """Each leaf keeps the dtype that the program gave it."""
    leaves = (
        msgspec.structs.replace(changed.get(leaf.path, leaf), dtype=leaf.dtype) for leaf in report.leaves
    )
    return dataclasses.replace(report, leaves=tuple(leaves))
