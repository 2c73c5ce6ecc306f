"""What a check between functions passed without really looking at, named in its report."""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any, TypeVar

from ..comparison.close import with_blanks_named
from ..comparison.trees import Leaves
from ..files.entries import is_stateless
from ..noise.baseline import Baseline
from ..programs.calls import argument_leaves
from ..programs.copies import is_copied
from ..reports.report import Report, abridged
from .sides import Side

_Noted = TypeVar("_Noted", Report, Baseline)


def with_notices(noted: _Noted, side: Side) -> _Noted:
    """A report or a baseline, with what a side's PyTorch calls had to say."""
    notes, weakened = (*noted.notes, *side.notices.notes), (*noted.weakened, *side.notices.weakened)
    return dataclasses.replace(
        noted, notes=tuple(dict.fromkeys(notes)), weakened=tuple(dict.fromkeys(weakened))
    )


def with_omissions(report: Report, expected: Leaves, args: Sequence[Any]) -> Report:
    """A passing report that names its blank leaves, and the arguments in which it cannot see a change."""
    report = with_blanks_named(report, expected)
    objects = [
        name
        for name, value in argument_leaves(args).values()
        if not (is_copied(value) or is_stateless(value) or isinstance(value, frozenset | types.ModuleType))
    ]
    if not (objects and report.ok):
        return report
    names = ", ".join(abridged(objects))
    return report.with_notes(f"neither copied nor compared after the call, being no pytree or array: {names}")
