"""What a check between functions passed without really looking at, named in its report."""

import types
from collections.abc import Sequence
from typing import Any

from ..files.entries import is_stateless
from ..programs.calls import argument_leaves
from ..programs.copies import is_copied
from ..reports.findings import Finding, Kind
from ..reports.report import Report


def with_omissions(report: Report, args: Sequence[Any]) -> Report:
    """Name in a passing report the arguments in which it cannot see a change."""
    objects = [
        name
        for name, value in argument_leaves(args).values()
        if not (is_copied(value) or is_stateless(value) or isinstance(value, frozenset | types.ModuleType))
    ]
    return (
        report.with_caveats(Finding(Kind.UNCOPIED_ARGUMENTS, names=objects))
        if objects and report.ok
        else report
    )
