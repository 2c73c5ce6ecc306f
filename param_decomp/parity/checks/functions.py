"""`assert_parity` and `locate`: two functions on the same arguments, under a measured tolerance."""

from typing import Any

from ..comparison.tolerances import Options
from ..comparison.where import masks_of
from ..programs.calls import Function
from ..reports.divergence import Divergence
from ..reports.ledger import conclude
from ..reports.report import Report
from .accelerated import present_device
from .judge import divergence, judge_live
from .sides import Side


def assert_parity(
    candidate: Function,
    reference: Function,
    *args: Any,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    where: Any = None,
) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the two functions differ by rounding at most.

    Each is called as given, on its own copy of `args`, and what it mutates there is compared too.
    `grad=True` also compares the gradients for every floating-point array in `args`. An explicit `rtol`
    or `atol` replaces the measured tolerance. `where` is a boolean mask, or a tree of them, that picks the
    output elements to compare along their leading axes.
    """
    __tracebackhide__ = True
    _require_functions(candidate, reference)
    options = Options(grad, rtol, atol, allow_nan, masks_of(where, ("output",)))
    ours, theirs = Side(candidate, args, options), Side(reference, args, options)
    return conclude(judge_live(ours, theirs, options, present_device()))


def locate(
    candidate: Function, reference: Function, *args: Any, grad: bool = False, where: Any = None
) -> Divergence | None:
    """None if the two functions differ by rounding at most, and else the line where they part."""
    __tracebackhide__ = True
    _require_functions(candidate, reference)
    options = Options(grad, allow_nan=True, where=masks_of(where, ("output",)))
    return divergence(
        Side(candidate, args, options), Side(reference, args, options), options, present_device()
    )


def _require_functions(candidate: object, reference: object) -> None:
    __tracebackhide__ = True
    for role, fn in (("candidate", candidate), ("reference", reference)):
        if not callable(fn):
            raise TypeError(
                f"The {role} must be a function, not {type(fn).__name__}. "
                "To compare values, use assert_close(actual, expected)."
            )
