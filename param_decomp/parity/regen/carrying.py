"""Trying a generator's new code on its pin's old inputs, once those have been rearranged for it."""

import dataclasses
import textwrap
from typing import Any

from ..checks.check import check, judge_candidate
from ..checks.sides import Side
from ..comparison.trees import is_array, rebuild
from ..engine.host import real_device
from ..files.pin_format import PinRecord
from ..pins.case import Case, x64_as
from ..pins.changes import Changes, standard_for
from ..pins.converted import old_inputs
from ..programs.calls import Function, argument_leaves
from ..reports.report import Report
from ..reports.text import first_few
from .layouts import guess_conversion

_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Trial:
    """`result` is the report, or why there is none. With `can_carry` the pin may follow its generator."""

    result: Report | str
    can_carry: bool = False
    notes: tuple[str, ...] = ()


def try_rearranged(case: Case, record: PinRecord, found: Changes, convert: Function | None) -> Trial | None:
    """Hold the reference to the pin through `convert`, or else through a conversion that is worked out.

    Returns None if nothing has been rearranged, or if it cannot be told how.
    """
    if not (found.structure or found.moved_arrays):
        return None
    guess = None if convert else guess_conversion(record.inputs, found.inputs, case.args)
    if (convert := guess.convert if guess else convert) is None:
        return None
    try:
        with x64_as(record.x64):
            if (old := old_inputs(record, case.args, convert)) is None:
                return None
            if old.misfits:
                return Trial(f"--convert does not give the generator's tree. {old.misfits[0].summary}")
            is_sure = not (guess and (old.other_values or guess.is_any_new))
            standard = standard_for(record, old.drift)
            side = Side(case.reference, old.args, record.options, real_device())
            side = side.converted(_arrays_alone(old.convert, case.args), lambda: standard.expected)
            report = check(side, None, standard) if is_sure else judge_candidate(side, None, standard).report
    except Exception as error:  # The reference and the conversion are the user's code.
        lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
        return Trial(textwrap.indent("\n".join(lines), "  ").lstrip())
    if not is_sure:
        # Under a guess that the values do not bear out, a failure says nothing of the code.
        return Trial(report, notes=("the old inputs were rearranged by their names",)) if report.ok else None
    if guess and guess.by_name and not report.ok:
        names = ", ".join(first_few(guess.by_name, _MOST_NAMED))
        note = f"only names and neighbours placed {names}. If that went wrong, give --convert"
        return Trial(report, notes=(note,))
    return Trial(report, can_carry=report.ok)


def _arrays_alone(convert: Function, present: tuple[Any, ...]) -> Function:
    """The next pin is made with the generator's settings, so those are the ones to try, and not convert's."""

    def into_present(*args: Any) -> tuple[Any, ...]:
        leaves = argument_leaves(convert(*args))
        return tuple(rebuild(present, lambda path, x: leaves["args", *path].value if is_array(x) else x))

    return into_present
