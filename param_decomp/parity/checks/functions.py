"""`assert_parity`: two functions on the same arguments, under a measured tolerance."""

from typing import Any

from ..comparison.concluding import conclude
from ..comparison.report import Report
from ..execution.calling import Function
from .judging import Options, establish, judge


def assert_parity(
    candidate: Function,
    reference: Function,
    *args: Any,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the two functions differ by rounding at most.

    Each is called as given, on its own copy of `args`, and what it mutates there is compared too.
    `grad=True` also compares the gradients for every floating-point array in `args`. An explicit `rtol`
    or `atol` replaces the measured tolerance.
    """
    __tracebackhide__ = True
    for role, fn in (("candidate", candidate), ("reference", reference)):
        if not callable(fn):
            raise TypeError(
                f"The {role} must be a function, not {type(fn).__name__}. "
                "To compare values, use assert_close(actual, expected)."
            )
    options = Options(grad, rtol, atol, allow_nan)
    return conclude(judge(candidate, args, establish(reference, args, options), options, reference))
