"""What follows a pass on the given inputs: a note on them or, when exploring, a proof and a search."""

from collections.abc import Callable
from typing import Any

from ..inputs.arguments import constant_arrays, named_leaves
from ..programs.calls import Function
from ..reports.findings import Finding, Kind
from ..reports.report import Report
from ..settings import is_exploring
from .sides import Side


def follow_pass(
    report: Report, sides: tuple[Side, Side], make_sides: Callable[[tuple[Any, ...]], tuple[Side, Side]]
) -> Report:
    """Explore or annotate a pass. `make_sides` gives the candidate and the reference on other arguments."""
    __tracebackhide__ = True
    args, reference = sides[1].call.args, sides[1].call.fn
    if not (report.ok and is_exploring()):
        return with_constant_arguments(report, args, reference)
    from .equivalence import explore, scope_of  # Only a search pays for importing Hypothesis.

    return explore(report, sides, make_sides, scope_of(args, (reference,)))


def with_constant_arguments(report: Report, args: tuple[Any, ...], *functions: Function) -> Report:
    """Have a pass name its arguments that are all zeros, ones or true, as the functions name them."""
    if report.ok and (names := constant_arrays(named_leaves(args, *functions))):
        return report.with_caveats(Finding(Kind.CONSTANT_ARGUMENTS, names_by_value=names))
    return report
