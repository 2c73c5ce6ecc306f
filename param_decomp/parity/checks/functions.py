"""`assert_parity`, `assert_equivalent` and `locate`: two functions under a measured tolerance."""

import functools
from collections.abc import Collection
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
from .passes import follow_pass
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
    make_sides = functools.partial(_sides, candidate, reference, options=options, convert=convert)
    with one_check():
        sides = make_sides(args)
        report = _with_revisions(check(*sides), candidate, reference, sides[1])
        return conclude(follow_pass(report, sides, make_sides))


def assert_equivalent(
    candidate: Function,
    reference: Function,
    *args: Any,
    shapes: Any = None,
    keep: str | int | Collection[str | int] = (),
    convert: Function | None = None,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    where: Any = None,
    allow_less_precise: bool | float = False,
) -> Report:
    """Check `args` as `assert_parity` does, then try a proof for all inputs, and search for a counterexample.

    `Report.proved` says whether the proof succeeded, and failing to prove is no failure. A counterexample
    raises `Mismatch`, whose `report.counterexample` holds its arguments.

    `shapes` lets sizes vary. It has an entry for each argument: None, or its axes in the notation of
    `jax.export`, such as "b, 8*t, _". `keep` names arguments, or their leaves, for the search to leave alone.
    """
    __tracebackhide__ = True
    options = Options(grad, rtol, atol, allow_nan, masks_of(where, ("output",)), allow_less_precise)
    from .equivalence import explore, scope_of  # Only a search pays for importing Hypothesis.

    make_sides = functools.partial(_sides, candidate, reference, options=options, convert=convert)
    scope = scope_of(args, (reference,) if convert else (reference, candidate), shapes, keep)
    with one_check():
        sides = make_sides(args)
        report = _with_revisions(check(*sides), candidate, reference, sides[1])
        return conclude(explore(report, sides, make_sides, scope) if report.ok else report)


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


def _with_revisions(report: Report, candidate: Function, reference: Function, theirs: Side) -> Report:
    """Add what weakens a check against another revision."""
    # Explicit tolerances drop a standard's caveats, and this one holds under any tolerance.
    caveats = [x for x in theirs.notices.caveats if x.kind is Kind.CONSTRUCTOR_NOT_COMPARED]
    if report.ok and isinstance(reference, At) and reference.is_unchanged_in(candidate):
        caveats.append(Finding(Kind.REVISION_UNCHANGED, revision=reference.namespace.label))
    return report.with_caveats(*(x for x in caveats if x not in report.caveats))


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
