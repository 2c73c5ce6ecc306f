"""Is it the same formula, where a half-precision side has no program that can be run wider?

Most functions take float32 too. So both sides are called again on float32 arguments, and judged as such.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..comparison.host import flat_float64, rms, rms_distance, to_host
from ..comparison.pairs import Pair
from ..comparison.trees import Path, is_tensor, rebuild
from ..engine.rules.widths import HALF, unit_roundoff
from ..errors import PreconditionFailed
from ..noise.wide import obstacles_to_widening
from ..programs.calls import Function
from ..programs.edits import keep_outputs
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..verdict.decide import ROUGHNESS_ROOM, formula_score_of
from ..verdict.evidence import Score
from ..verdict.formula import Answer, Answers
from ..verdict.judge import Judgement
from ..verdict.readings import fragile_quantisers
from ..verdict.standard import LeafStandard, Standard
from .justified import is_rounded_to
from .probes import call_nudged, nudge_arguments
from .sides import Side, is_half_precision

# Nudged by this share, 3% of bfloat16's roundings fall the other way, while float32 code stays nearly linear.
_STEP = 2.0**-14
# Such flips make second differences of 1e-4 of the outputs or more, and the kinks of ReLUs 1e-6.
_LEAST_ROUGHNESS = 2e-5
# Roundings inside a function cannot be told from those of its result by fewer elements than this.
_LEAST_ROUNDED_ELEMENTS = 16

JudgeSides = Callable[[Side, Side, Callable[[Standard], Standard]], Judgement]
"""Judges a candidate against a reference, by a standard that goes through the given function."""


def ask_with_wider_arguments(
    candidate: Side, reference: Side, leaves: Mapping[Path, LeafStandard], judge_sides: JudgeSides
) -> Answers:
    """Answer for those leaves that neither side goes on computing in half precision."""
    if not candidate.has_half_precision_arguments:
        return Answers()
    if any(map(_has_half_precision_kernel, (candidate, reference))):
        return Answers()
    ours, theirs = _in_float32(candidate), _in_float32(reference)
    try:
        sides = [
            {path: np.asarray(to_host(x[path].value)) for path in leaves}
            for x in (ours.outputs(), theirs.expected())
        ]
    except Exception:  # It is the user's code, and it need not take float32.
        return Answers()
    # A side that computes exactly and then rounds its result is known to its last digit.
    rounded = {
        path: unit_roundoff(dtype)
        for path, leaf in leaves.items()
        if (dtype := leaf.expected.dtype) in HALF
        and (
            is_rounded_to(sides[1][path], dtype)
            or (is_rounded_to(sides[0][path], dtype) and path not in _traced(ours))
        )
    }
    try:
        wider = judge_sides(ours, theirs, functools.partial(_with_last_digits, rounded))
    except PreconditionFailed:
        return Answers()

    answers, roughness = (
        Answers(),
        functools.cache(lambda side: _roughness(side, sides[side is theirs], rounded)),
    )
    for leaf in wider.report.leaves:
        standard = wider.standard.leaf(leaf.path) if leaf.path in leaves else None
        if standard is None or (leaf.path in rounded and standard.expected.size < _LEAST_ROUNDED_ELEMENTS):
            continue
        inner = wider.answers.get(leaf.path)
        if standard.is_half_precision and inner is None:
            continue
        pair = inner.pair if inner else Pair(leaf.path, leaf.name, sides[0][leaf.path], standard.expected)
        score = formula_score_of(wider.reasons[leaf.path], leaf.used)
        doubts = inner.doubts if inner else ()
        if score.used > 1:
            # What a side without a trace still rounds to half precision is no difference of formula.
            rough = max(
                (roughness(side)[leaf.path] for side in (ours, theirs) if leaf.path not in _traced(side)),
                default=0.0,
            )
            if rms_distance(pair.actual, pair.expected) <= ROUGHNESS_ROOM * rough:
                if score.used_without_flips <= 1 or not _quantises(ours, leaf.path):
                    continue
                score, doubts = Score(0.0, 0.0), (Finding(Kind.QUANTISER_WITHOUT_TRACE),)
        answers.leaves[leaf.path] = Answer(
            score,
            pair,
            standard.truth_noise,
            other_truths=(standard.truth,) if standard.noise.sigma else (),
            doubts=doubts,
            is_sharp=leaf.path not in rounded,
            is_from_wider_arguments=True,
        )
    return answers


def _in_float32(side: Side) -> Side:
    wider = side.with_arguments(_widen(side.call.args))
    wider.call = dataclasses.replace(wider.call, fn=_returning_float32(side.call.fn))
    return wider


def _returning_float32(fn: Function) -> Function:
    return lambda *args: _widen(fn(*args))


def _widen(tree: Any) -> Any:
    def widen(_: Path, leaf: Any) -> Any:
        return (
            leaf
            if not is_half_precision(leaf)
            else leaf.float()
            if is_tensor(leaf)
            else leaf.astype(np.float32)
        )

    return rebuild(tree, widen)


def _has_half_precision_kernel(side: Side) -> bool:
    """A kernel that is written for half precision may read float32 as something else, so it is given none."""
    program = side.program_or_none({})
    return program is not None and bool(obstacles_to_widening(program))


def _quantises(side: Side, path: Path) -> bool:
    return path in _traced(side) and bool(
        fragile_quantisers(keep_outputs(side.program(side.outputs()), [path]))
    )


def _traced(side: Side) -> set[Path]:
    """Find the leaves whose operations can all be run wider, so that casts down among them do not count."""
    try:
        program = side.measurable_program(side.outputs())
    except Untraceable:
        return set()
    return set(program.computed_paths) - obstacles_to_widening(program).keys()


def _with_last_digits(units: Mapping[Path, float], standard: Standard) -> Standard:
    """Allow for the rounding of the leaves that a side stores in half precision."""
    floors = {
        path: leaf.noise.with_sigma(
            unit / 2**0.5 * np.nan_to_num(np.abs(flat_float64(leaf.expected)), posinf=0.0)
        )
        for path, unit in units.items()
        if (leaf := standard.leaf(path))
    }
    return standard.widen(floors, floors)


def _roughness(
    side: Side, outputs: Mapping[Path, np.ndarray], rounded: Mapping[Path, float]
) -> dict[Path, float]:
    """Measure how far a side's outputs jump between nearby arguments, beyond their own last digits.

    It is 0 for float32 code. The arguments are first moved off half precision's grid, so that casts show too.
    """
    roughness = dict.fromkeys(outputs, 0.0)
    for seed in range(2):
        moved = side.with_arguments(nudge_arguments(side.call.args, seed, 2.0**-10))
        try:
            middle, up, down = (call_nudged(moved, outputs, seed + 2, step) for step in (0, _STEP, -_STEP))
        except Exception:  # It is the user's code, and it may insist on exact inputs.
            return dict.fromkeys(outputs, np.inf)
        for path, own in middle.items():
            with np.errstate(all="ignore"):
                last_digits = 4 * rounded.get(path, 0.0) * np.max(np.abs([own, up[path], down[path]]), 0)
                jumps = rms(np.maximum(np.abs(up[path] + down[path] - 2 * own) - last_digits, 0))
            nearby = flat_float64(outputs[path]) if path in rounded else up[path]
            if np.array_equal(own, nearby):
                jumps = np.inf  # Nothing that it computes from follows its arguments so closely.
            roughness[path] = max(roughness[path], jumps if jumps > _LEAST_ROUGHNESS * rms(own) else 0.0)
    return roughness
