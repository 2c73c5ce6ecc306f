"""The finding on each call of an assertion, from its values, its tolerance and its measured rounding."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..comparison.host import rms, rms_distance
from ..engine.rules.widths import HALF
from ..noise.samples import distance
from ..programs.trace import Untraceable, first_line
from ..progress import advance
from ..reports.review import RTOLS, Assessment, Need
from .approximations import TYPED, Case, approximation_in
from .comparisons import Comparison
from .diagnosis import Check
from .measurement import Elements, Measurement, Unmeasurable
from .origins import Origins
from .sites import has_expected_first

LOOSE = 100.0
"""An assertion is loose if it allows this many times what rounding needs, at a typical element."""
# No machine moves an element by more than this share of what any correct rewrite may need.
_REACH_OF_A_MACHINE = 0.5
# The largest error among many elements varies twofold between machines, so a few that pass narrowly show that
# others would fail.
_CLOSE_CALL, _ELEMENTS_OF_A_CLOSE_CALL = 0.5, 256
# Two sides are the same values, and not two zeros, if they agree to this share.
_ALIKE = 0.25
# Held in float32, two half-precision programs of one formula agree to this share.
_SAME_FORMULA = 1e-4
# A few values that were made unseen may be approximate in a way that we cannot see. To accuse them takes the
# first number of elements, or the second and a confirmed fix, or an error of this share.
_MANY_ELEMENTS, _SEVERAL_ELEMENTS, _GROSS = 32, 4, 0.02

_NOT_RECORDED = "neither side is a result of JAX or PyTorch that was recorded"
_TOO_LONG = "more calls lie behind it than a review replays"


@dataclasses.dataclass
class Assessor:
    """Assesses the comparisons of one line of one test. A line is diagnosed once, which takes seconds."""

    origins: Origins
    is_diagnosed: bool = False

    def assess(self, comparisons: Sequence[Comparison]) -> list[Assessment]:
        """Give a finding for each comparison. A fault of ours makes one `unmeasured`."""
        problems = {x: problem for x in comparisons if (problem := _problem_with(x))}
        usable = [x for x in comparisons if x not in problems]
        found: dict[Comparison, Assessment] = {}
        try:
            measurement = Measurement(usable, self.origins) if usable else None
        except Exception as error:
            measurement, problems = None, problems | dict.fromkeys(usable, _reason(error))
        for comparison in sorted(usable, key=_relative_error, reverse=True) if measurement else ():
            try:
                assert measurement is not None
                found[comparison] = self._assess(comparison, measurement)
            except Exception as error:
                problems[comparison] = _reason(error)
        return [found.get(x) or _by_values_alone(x, problems[x]) for x in comparisons]

    def _assess(self, comparison: Comparison, measurement: Measurement) -> Assessment:
        advance()
        elements = measurement.elements(comparison)
        case = Case(
            comparison,
            measurement,
            elements,
            (measurement.program_of(comparison, 0), measurement.program_of(comparison, 1)),
        )
        is_beyond = bool((elements.error > elements.needed).any())
        is_cut_short = any(measurement.is_cut_short(comparison, side) for side in (0, 1))
        may_differ = is_beyond or _hides_in_half_precision(case)
        approximation = (
            approximation_in(case) if may_differ or is_cut_short or _looseness(elements) > LOOSE else ""
        )
        if is_cut_short and not approximation:
            raise Unmeasurable(_TOO_LONG)
        if may_differ and not approximation and (finding := self._difference(case)):
            return finding
        if not comparison.has_passed:
            if approximation and is_beyond:
                reason = f"It fails by {_share(elements)}, beyond rounding. It rests on {approximation}."
                return Assessment("differs", reason, _relative_error(comparison), approximation)
            times = _rounded(_ratio(elements.error, elements.allowed))
            reason = f"It failed only by rounding, with {times} times the error that it allows."
            return Assessment("flaky", reason, math.inf, need=_need(comparison, elements))
        if approximation or is_beyond:
            elements = elements._replace(
                needed=elements.needed + 2 * _largest_nearby(elements, approximation)
            )
        finding = _by_tolerance(case, elements, approximation)
        return dataclasses.replace(finding, approximation=approximation, need=_need(comparison, elements))

    def _difference(self, case: Case) -> Assessment | None:
        """Find out whether an error beyond the noise comes from another formula."""
        comparison, elements, tested = case.comparison, case.elements, _tested_side(case)
        if not any(case.programs):
            raise Unmeasurable(
                f"its sides differ by {_share(elements)}, and neither is computed from anything"
            )
        has_reference, size = all(case.programs), _relative_error(comparison)
        check = Check(comparison, self.origins, tested, has_reference)
        if not check.has_another_formula:
            return None
        is_plain = (
            has_reference
            or not comparison.has_passed
            or elements.error.size >= _MANY_ELEMENTS
            or size > _GROSS
        )
        is_wanted = not (is_plain and self.is_diagnosed) and (
            is_plain or elements.error.size >= _SEVERAL_ELEMENTS
        )
        divergence = check.divergence() if is_wanted else None
        if not (is_plain or (divergence and divergence.confirmed)):
            raise Unmeasurable(
                f"it is off by {_share(elements)} from a few unrecorded values, which may be approximate"
            )
        self.is_diagnosed = True
        times = _ratio(elements.error, elements.needed)
        by = (
            f"{_rounded(times)} times what rounding explains"
            if 2 < times < math.inf
            else "which rounding does not explain"
        )
        outcome = "passes, but" if comparison.has_passed else "fails, and not by rounding:"
        reason = f"It {outcome} the two sides differ by {_share(elements)}, {by}."
        return Assessment("differs", reason, size + bool(divergence), divergence=divergence)


def _by_tolerance(case: Case, elements: Elements, approximation: str) -> Assessment:
    """Grade the tolerance of a comparison whose sides are as close as they are meant to be."""
    comparison, trusted = case.comparison, 1 - _tested_side(case)
    is_real = (np.abs(elements[trusted]) > elements.needed).any()
    if is_real and _passes_zeros(comparison, trusted):
        return _empty(comparison, trusted)
    if any(case.programs) and (finding := _flakiness(case)):
        return finding
    if (looseness := _looseness(elements)) > LOOSE and approximation in ("", TYPED):
        smallest = 1 / _ratio(np.abs(elements.expected), elements.allowed) if elements.expected.any() else 0.0
        seen = f"{_percent(smallest)} of every value" if smallest else f"{elements.allowed.min():.2g}"
        need = "its last digits need" if approximation else "rounding needs"
        return Assessment(
            "loose",
            f"It allows {_rounded(looseness)} times what {need}. "
            f"The smallest error that it would see is {seen}.",
            looseness,
        )
    if approximation:
        return Assessment("sound", f"It is meant to be approximate, since it rests on {approximation}.")
    used = _percent(_ratio(elements.error, elements.allowed))
    return Assessment("sound", f"It uses {used} of its tolerance, which fits its rounding.", looseness)


def _flakiness(case: Case) -> Assessment | None:
    """Try a comparison on other machines, if rounding could bring it near its tolerance."""
    comparison, here = case.comparison, case.elements
    if not (here.error + _REACH_OF_A_MACHINE * here.needed > here.allowed).any():
        return None
    failures, moves = [(0.0, "")], [(0.0, "")]
    for machine, actual, expected in case.measurement.sides_elsewhere(comparison, here):
        allowed = comparison.allowed(expected)
        failures.append((_ratio(distance(actual, expected), allowed), machine))
        moves.append((_ratio(distance(actual - expected, here.actual - here.expected), allowed), machine))
    times, machine = max(failures)
    if times > 1:
        by = f"by {_rounded(times)} times its tolerance" if times < math.inf else "since it allows no error"
        return Assessment("flaky", f"It fails {machine}, {by}.", times)
    share, machine = max(moves)
    if share > _CLOSE_CALL and here.error.size >= _ELEMENTS_OF_A_CLOSE_CALL:
        reason = f"It moves by {_percent(share)} of its tolerance {machine}, and a machine may double that."
        return Assessment("flaky", reason, share)
    return None


def _by_values_alone(comparison: Comparison, problem: str) -> Assessment:
    """Without a measurement, only values that agree show that zeros would pass in their place."""
    is_readable = comparison.leaves and comparison.has_passed and _has_one_shape(comparison)
    if (
        is_readable
        and comparison.side(1).any()
        and _relative_error(comparison) < _ALIKE
        and _passes_zeros(comparison, 1)
    ):
        return _empty(comparison, 1)
    return Assessment("unmeasured", f"{problem[0].upper()}{problem[1:]}.")


def _empty(comparison: Comparison, trusted: int) -> Assessment:
    largest = np.nanmax(np.abs(comparison.side(trusted)))
    return Assessment(
        "empty",
        f"An output of zeros would pass: the values reach {largest:.2g}, under {comparison.tolerance}.",
    )


def _passes_zeros(comparison: Comparison, trusted: int) -> bool:
    values = comparison.side(trusted)
    return bool((np.abs(values) <= comparison.allowed(values if trusted else np.zeros(values.size))).all())


def _problem_with(comparison: Comparison) -> str:
    if comparison.problem or not comparison.leaves:
        return comparison.problem or "it compares no floats"
    if not _has_one_shape(comparison):
        return "its sides have different shapes"
    return "" if any(side.origin for leaf in comparison.leaves for side in leaf.sides) else _NOT_RECORDED


def _has_one_shape(comparison: Comparison) -> bool:
    try:
        return all(leaf.shape is not None for leaf in comparison.leaves)
    except ValueError:
        return False


def _reason(error: Exception) -> str:
    if isinstance(error, Unmeasurable):
        return str(error)
    return (
        f"its calls could not be replayed ({error if isinstance(error, Untraceable) else first_line(error)})"
    )


def _tested_side(case: Case) -> int:
    """Choose the side under test: the only one that is computed, JAX's beside PyTorch's, or else by names."""
    ranks = [bool(x) + bool(x and not any(op.origin for op in x.block.ops)) for x in case.programs]
    return int(has_expected_first(case.comparison.line)) if ranks[0] == ranks[1] else ranks.index(max(ranks))


def _hides_in_half_precision(case: Case) -> bool:
    """Return whether two programs differ when held in float32, though their own noise covers that."""
    replay, comparison = case.measurement.replay, case.comparison
    ops = (op for program in case.programs if program for op in program.block.walk())
    if not (all(case.programs) and any(var.dtype in HALF for op in ops for var in op.outputs)):
        return False
    if any(replay.inputs[i].dtype in HALF for side in (0, 1) for i in replay.own_inputs(side)):
        return False
    clean = [case.measurement.clean(comparison, side) for side in (0, 1)]
    return bool(case.elements.error.any()) and rms_distance(*clean) > _SAME_FORMULA * rms(clean[1])


def _largest_nearby(elements: Elements, approximation: str) -> np.ndarray | float:
    """Give an error that is as large as the observed one, wherever on another machine it may fall."""
    return elements.error if approximation == TYPED else float(np.nan_to_num(elements.error, posinf=0).max())


def _looseness(elements: Elements) -> float:
    """Find how many times what rounding needs is allowed at a typical element, leaving out exact zeros."""
    at = (
        np.isfinite(elements.expected)
        & (elements.needed > 0)
        & (elements.is_noisy | (elements.expected != 0))
    )
    at &= elements.needed > np.finfo(np.float32).tiny * 1e3 if not elements.expected[at].any() else True
    return float(np.median(elements.allowed[at] / elements.needed[at])) if at.any() else 0.0


def _need(comparison: Comparison, elements: Elements) -> Need | None:
    at = np.isfinite(elements.expected)
    sizes, needed = np.abs(elements.expected[at]), (elements.needed + elements.error)[at]
    if not at.any() or not np.isfinite(needed).all():
        return None
    atols = []
    for rtol in RTOLS:
        # An element that one rtol covers is covered by all larger ones.
        is_short = needed > rtol * sizes
        sizes, needed = sizes[is_short], needed[is_short]
        atols.append(
            float(
                (needed if comparison.tolerance.style == "larger" else needed - rtol * sizes).max(initial=0)
            )
        )
    real = np.abs(elements.expected[at & (np.abs(elements.expected) > elements.needed)])
    return Need(tuple(atols), tuple(np.quantile(real, [0.1, 0.5, 0.9]).tolist()) if real.size else ())


def _relative_error(comparison: Comparison) -> float:
    actual, expected = comparison.side(0), comparison.side(1)
    error = distance(actual, expected)
    return math.inf if np.isinf(error).any() else rms(error) / (max(rms(actual), rms(expected)) or 1.0)


def _ratio(amounts: np.ndarray, limits: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.fmax.reduce(np.where(amounts > 0, amounts / limits, 0), initial=0))


def _share(elements: Elements) -> str:
    if np.isinf(elements.error).any():
        return "a NaN or an infinity"
    size = rms(elements.expected)
    return f"{_percent(rms(elements.error) / size)} of the values" if size else f"{elements.error.max():.2g}"


def _percent(share: float) -> str:
    return f"{_rounded(100 * share)}%" if share >= 1e-4 or not share else f"{share:.1e}"


def _rounded(number: float) -> str:
    """Write a number to two digits, without an exponent if it is of an ordinary size."""
    return f"{float(f'{number:.2g}'):,g}"
