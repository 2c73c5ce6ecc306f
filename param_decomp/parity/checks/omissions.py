"""What a check between functions passed without really looking at, named in its report."""

import types
from collections.abc import Sequence
from typing import Any

from ..comparison.close import with_blanks_named
from ..comparison.trees import Leaves
from ..files.entries import is_stateless
from ..programs.calls import argument_leaves
from ..programs.copies import is_copied
from ..reports.report import Report, abridged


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
