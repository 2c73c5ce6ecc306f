"""`assert_parity` and `locate`: two functions on the same arguments, under a measured tolerance."""

from typing import Any

from ..comparison.tolerances import Options
from ..comparison.where import masks_of
from ..devices.simulation import present_device
from ..diagnosis.locate import unknown
from ..programs.calls import Function
from ..reports.divergence import Divergence
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import Report
from ..revisions.at import At
from .check import check, judge_candidate, one_check
from .explanation import locate_failure
from .sides import Side


def assert_parity(
    candidate: Function,
    reference: Function,
    *args: Any,
    convert: Function | None = None,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    where: Any = None,
    allow_less_precise: bool | float = False,
) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the two functions differ by rounding at most.

    Each is called as given, on its own copy of `args`, and what it mutates there is compared too.
    `grad=True` also compares the gradients for every floating-point array in `args`. An explicit `rtol`
    or `atol` replaces the measured tolerance. `where` is a boolean mask, or a tree of them, that picks the
    output elements to compare along their leading axes. `allow_less_precise` accepts the same formula
    at any lower precision or, as a number, at up to so many times the usual limit.

    `convert(*args)` gives the candidate's arguments, as a tuple, where they are not the reference's. Its
    gradients, and the weights and states that it returns or mutates, are compared in the reference's layout.
    """
    __tracebackhide__ = True
    options = Options(grad, rtol, atol, allow_nan, masks_of(where, ("output",)), allow_less_precise)
    with one_check():
        ours, theirs = _sides(candidate, reference, args, options, convert)
        report = check(ours, theirs)
        # Explicit tolerances drop a standard's caveats, and this one holds under any tolerance.
        caveats = [x for x in theirs.notices.caveats if x.kind is Kind.CONSTRUCTOR_NOT_COMPARED]
        if report.ok and isinstance(reference, At) and reference.is_unchanged_in(candidate):
            caveats.append(Finding(Kind.REVISION_UNCHANGED, revision=reference.namespace.label))
        return conclude(report.with_caveats(*(x for x in caveats if x not in report.caveats)))


def locate(
    candidate: Function,
    reference: Function,
    *args: Any,
    convert: Function | None = None,
    grad: bool = False,
    where: Any = None,
    allow_less_precise: bool | float = False,
) -> Divergence | None:
    """Find the line where two functions part. Returns None if they differ by rounding at most."""
    __tracebackhide__ = True
    masks = masks_of(where, ("output",))
    options = Options(grad, allow_nan=True, where=masks, allow_less_precise=allow_less_precise)
    sides = _sides(candidate, reference, args, options, convert)
    with one_check():
        judgement = judge_candidate(*sides)
        if (report := judgement.report).ok:
            return None
        if report.used <= 1:
            return unknown(f"rounding noise swamps {report.bad_leaves[0].name}, so they may not part at all")
        return locate_failure(judgement, *sides)


def _sides(
    candidate: Function,
    reference: Function,
    args: tuple[Any, ...],
    options: Options,
    convert: Function | None,
) -> tuple[Side, Side]:
    __tracebackhide__ = True
    for role, fn in (("candidate", candidate), ("reference", reference)):
        if not callable(fn):
            raise TypeError(
                f"The {role} must be a function, not {type(fn).__name__}. "
                "To compare values, use assert_close(actual, expected)."
            )
    device = present_device()
    theirs = Side(reference, args, options, device)
    if isinstance(candidate, At):  # Then the reference is the side that stands for today's code.
        theirs = theirs.converted(None, theirs.expected)
    return Side(candidate, args, options, device).converted(convert, theirs.expected), theirs
