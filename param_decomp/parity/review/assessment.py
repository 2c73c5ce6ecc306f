"""The finding on each call of an assertion: do its sides differ, and if not, is its tolerance right?"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..comparison.host import rms, rms_distance
from ..engine.rules.widths import HALF
from ..programs.trace import Untraceable, first_line
from ..progress import advance
from ..reports.review import Assessment
from ..reports.text import percent, two_digits
from .approximations import TYPED, approximation_in
from .comparisons import Comparison
from .diagnosis import Check
from .grading import LOOSE, find_empty, grade, largest_ratio, looseness_of, need_of
from .measurement import Case, Elements, Measurement, Unmeasurable
from .origins import Origins

# Two sides are the same values, and not two zeros, if they agree to this share.
_ALIKE = 0.25
# Held in float32, two half-precision programs of one formula agree to this share.
_SAME_FORMULA = 1e-4
# A few values that were made unseen may be approximate in a way that we cannot see. To accuse them takes the
# first number of elements, or the second and a confirmed fix, or an error of this share.
_MANY_ELEMENTS, _SEVERAL_ELEMENTS, _GROSS = 32, 4, 0.02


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
        if measurement:
            for comparison in sorted(usable, key=Comparison.relative_error, reverse=True):
                advance()
                try:
                    found[comparison] = self._assess(measurement.case(comparison))
                except Exception as error:
                    problems[comparison] = _reason(error)
        return [found.get(x) or _by_values_alone(x, problems[x]) for x in comparisons]

    def _assess(self, case: Case) -> Assessment:
        comparison, elements = case.comparison, case.elements
        is_cut_short = any(case.measurement.is_cut_short(comparison, side) for side in (0, 1))
        may_differ = elements.is_beyond_rounding or _hides_in_half_precision(case)
        may_accuse = may_differ or is_cut_short or looseness_of(elements) > LOOSE
        approximation = approximation_in(case) if may_accuse else ""
        if is_cut_short and not approximation:
            raise Unmeasurable("more calls lie behind it than a review replays")
        if may_differ and not approximation and (finding := self._difference(case)):
            return finding
        if not comparison.has_passed:
            return _failure(case, approximation)
        if approximation or elements.is_beyond_rounding:
            # On another machine an error of this size may fall on any element, unless it was typed.
            error = (
                elements.error if approximation == TYPED else np.nan_to_num(elements.error, posinf=0).max()
            )
            elements = elements._replace(needed=elements.needed + 2 * error)
        finding = grade(case, elements, approximation)
        return dataclasses.replace(finding, approximation=approximation, need=need_of(comparison, elements))

    def _difference(self, case: Case) -> Assessment | None:
        """Find out whether an error beyond the noise comes from another formula, and at which line."""
        comparison, elements, share = case.comparison, case.elements, case.comparison.relative_error()
        if not any(case.programs):
            raise Unmeasurable(f"its sides differ by {_size_of_error(elements)}, and neither is computed")
        check = Check(comparison, self.origins, case.tested_side, has_reference=all(case.programs))
        if not (check.has_another_formula or math.isinf(share)):
            return None
        count, divergence = elements.error.size, None
        is_plain = (
            all(case.programs) or not comparison.has_passed or count >= _MANY_ELEMENTS or share > _GROSS
        )
        if not self.is_diagnosed if is_plain else count >= _SEVERAL_ELEMENTS:
            divergence = check.divergence()
        if not (is_plain or (divergence and divergence.confirmed)):
            error = _size_of_error(elements)
            raise Unmeasurable(f"it is off by {error} from a few unrecorded values, which may be approximate")
        self.is_diagnosed = True
        outcome = "passes, but" if comparison.has_passed else "fails, and not by rounding:"
        reason = f"It {outcome} the two sides differ by {_size_of_error(elements)}"
        if 2 < (times := largest_ratio(elements.error, elements.needed)) < math.inf:
            reason += f", {two_digits(times)} times what rounding explains"
        return Assessment("differs", f"{reason}.", min(share, 0.5) + bool(divergence), divergence=divergence)


def _failure(case: Case, approximation: str) -> Assessment:
    """Explain a failure whose two sides were not shown to have different formulas."""
    elements = case.elements
    if approximation and elements.is_beyond_rounding:
        reason = f"It fails by {_size_of_error(elements)}, beyond rounding. It rests on {approximation}."
        return Assessment("differs", reason, approximation=approximation)
    reason = f"It failed only by rounding, with an error of {_size_of_error(elements)}."
    return Assessment("flaky", reason, math.inf, need=need_of(case.comparison, elements))


def _by_values_alone(comparison: Comparison, problem: str) -> Assessment:
    """Without a measurement, only values that agree show that zeros would pass in their place."""
    is_readable = comparison.leaves and comparison.has_passed and _has_one_shape(comparison)
    are_alike = is_readable and comparison.side(1).any() and comparison.relative_error() < _ALIKE
    if are_alike and (finding := find_empty(comparison, trusted=1)):
        return finding
    return Assessment("unmeasured", f"{problem[0].upper()}{problem[1:]}.")


def _problem_with(comparison: Comparison) -> str:
    if comparison.problem or not comparison.leaves:
        return comparison.problem or "it compares no floats"
    if not _has_one_shape(comparison):
        return "its sides have different shapes"
    if not any(side.origin for leaf in comparison.leaves for side in leaf.sides):
        return "neither side is a result of JAX or PyTorch that was recorded"
    return ""


def _has_one_shape(comparison: Comparison) -> bool:
    try:
        return all(leaf.shape is not None for leaf in comparison.leaves)
    except ValueError:
        return False


def _reason(error: Exception) -> str:
    if isinstance(error, Unmeasurable):
        return str(error)
    cause = error if isinstance(error, Untraceable) else first_line(error)
    return f"its calls could not be replayed ({cause})"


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


def _size_of_error(elements: Elements) -> str:
    if np.isinf(elements.error).any():
        return "a NaN or an infinity"
    size = rms(elements.expected)
    return f"{percent(rms(elements.error) / size)} of the values" if size else f"{elements.error.max():.2g}"
