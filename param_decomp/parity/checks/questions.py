"""The two questions of a check: is it the same formula, and is it as precise?

Half precision's noise is about 1%, and would hide any smaller bug. But the noise belongs to the number format
and the bug to the formula, so the two are judged apart. In float32 one comparison of the outputs answers
both, and they are only asked when that does not pass.
"""

import dataclasses
from collections.abc import Callable

import msgspec
import numpy as np

from ..comparison.pairs import Pair, pairs
from ..comparison.trees import Leaves, Path
from ..noise.baseline import Baseline, only_coarsely
from ..noise.precision import judge_precision
from ..noise.wide import NoWideRun, require_widenable
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.report import LeafReport, Report
from .formula import Formula, compare_formulas
from .sides import Side

# In float64 the candidate has no rounding of its own, which is half of what a tolerance is for. So a float32
# failure is overturned only if the formula uses half of it at most, and a faint bug stays a failure.
_CLEARLY_THE_SAME = 0.5
_FLIPS = "{name} passes but for values that rounding took across a boundary{lines}"


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A report, with what its diagnosis needs."""

    report: Report
    actual: Leaves
    baseline: Baseline
    other_formula: Formula | None = None  # If half-precision programs failed the first question.
    is_imprecise: bool = False  # Whether the formula is the same, and only the second question failed.


def with_questions(
    plain: Judgement, candidate: Side, find_reference: Callable[[], Program | None], allow_nan: bool
) -> Judgement:
    """`plain` compared the outputs element by element, and stands wherever the questions cannot be asked."""
    report, baseline = plain.report, plain.baseline
    noise, is_narrow = baseline.noise, baseline.wide is not None
    is_comparable = all(leaf.dtype or leaf.verdict == "pass" for leaf in report.leaves)
    is_doubtful = noise is not None and noise.is_coarse is False and report.used > 1
    if not is_comparable or not (is_narrow or is_doubtful):
        return plain
    truth = baseline.wide or baseline
    assert noise is not None and truth.noise is not None
    try:
        program = candidate.program(baseline.expected)
        require_widenable(program)
        asked = {
            path: leaf
            for path, leaf in truth.expected.items()
            if path in program.computed and _is_measured(plain, path)
        }
        if not asked:
            raise NoWideRun("JAX computes none of the candidate's outputs")
        formula = compare_formulas(
            program, dataclasses.replace(truth, expected=asked), find_reference, is_narrow
        )
    except (Untraceable, NoWideRun) as error:
        reason = f"the candidate cannot be run wider ({error})"
        if is_narrow:
            return _changed(plain, weakened=(*report.weakened, only_coarsely(reason)))
        return _changed(
            plain, notes=(*report.notes, f"{reason}, so lost precision cannot be told from a bug")
        )

    answers = {leaf.path: leaf for leaf in formula.report.leaves}
    if is_narrow:
        report = report.with_notes(*formula.report.notes)
    if formula.report.verdict == "fail" and formula.report.bad_leaves:
        if not is_narrow and report.verdict == "fail":
            return plain
        changed = {path: _headed(leaf) for path, leaf in answers.items()}
        return dataclasses.replace(plain, report=_with_leaves(report, changed), other_formula=formula)
    if not is_narrow and not (formula.report.ok and formula.report.used <= _CLEARLY_THE_SAME):
        return plain

    changed, notes = {}, []
    for leaf in report.leaves:
        if leaf.path in answers and (is_narrow or leaf.verdict != "pass"):
            changed[leaf.path], has_flips = _precision(leaf, answers[leaf.path], plain, allow_nan)
            lines = "".join(f"\n{line}" for line in noise.leaves[leaf.path].decisions)
            notes += [_FLIPS.format(name=leaf.name, lines=f":{lines}" if lines else "")] * has_flips
    weakened = [*report.weakened, *formula.report.weakened]
    if unasked := [
        baseline.expected[p].name
        for p in truth.expected
        if is_narrow and p not in asked and _errs(baseline, p)
    ]:
        weakened.append(only_coarsely(f"JAX does not compute the candidate's {', '.join(unasked)}"))
    report = dataclasses.replace(_with_leaves(report, changed).with_notes(*notes), weakened=tuple(weakened))
    is_imprecise = bool(report.bad_leaves) and all(leaf.path in changed for leaf in report.bad_leaves)
    return dataclasses.replace(plain, report=report, is_imprecise=is_imprecise)


def _precision(
    plain: LeafReport, formula: LeafReport, judged: Judgement, allow_nan: bool
) -> tuple[LeafReport, bool]:
    """A leaf's final verdict once its formula has not failed, and whether flips were excused for it."""
    baseline, path = judged.baseline, plain.path
    assert baseline.noise is not None
    noise = baseline.noise.leaves[path]
    # A quantiser or a solver allows for either side of its boundary. Other decisions matter to the caller,
    # except in half precision, where every sizeable program flips some.
    may_flip = bool(noise.causes) and ("branch" not in noise.causes or bool(baseline.wide and noise.sigma))
    pair = next(pairs({path: judged.actual[path]}, {path: baseline.expected[path]}))
    if noise.sigma is None or not isinstance(pair, Pair):
        has_flips = may_flip and plain.verdict == "inconclusive"
        report = msgspec.structs.replace(formula, used=0.0) if has_flips else plain
    else:
        truth = baseline.wide.expected[path].value if baseline.wide else None
        report, has_flips = judge_precision(pair, truth, noise, allow_nan)
        if has_flips and not may_flip:
            return plain, False
    if report.verdict == "pass" and formula.verdict != "pass":
        return formula, False
    return msgspec.structs.replace(report, used=max(report.used, formula.used)), has_flips


def _is_measured(plain: Judgement, path: Path) -> bool:
    """Whether both sides have this leaf, as an array that was judged by its noise."""
    expected, noise = plain.baseline.expected, plain.baseline.noise
    if path not in plain.actual or path not in expected or not noise or path not in noise.leaves:
        return False
    return isinstance(value := expected[path].value, np.ndarray) and noise.leaves[path].fits(value)


def _errs(baseline: Baseline, path: Path) -> bool:
    return path in baseline.expected and baseline.noise is not None and baseline.noise.leaves[path].noisy > 0


def _headed(leaf: LeafReport) -> LeafReport:
    if leaf.verdict != "fail":
        return leaf
    first, *rest = leaf.findings
    return msgspec.structs.replace(leaf, findings=(f"another formula: with both run wider, {first}", *rest))


def _with_leaves(report: Report, changed: dict[Path, LeafReport]) -> Report:
    """Each leaf keeps the dtype that the program gave it."""
    leaves = (
        msgspec.structs.replace(changed.get(leaf.path, leaf), dtype=leaf.dtype) for leaf in report.leaves
    )
    return dataclasses.replace(report, leaves=tuple(leaves))


def _changed(judgement: Judgement, **fields: tuple[str, ...]) -> Judgement:
    return dataclasses.replace(judgement, report=dataclasses.replace(judgement.report, **fields))  # type: ignore[arg-type]
