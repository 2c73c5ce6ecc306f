"""`assert_close` and `compare`: two trees of values under fixed tolerances."""

import contextlib
import dataclasses
import warnings
from typing import Any

import numpy as np

from ..reports.ledger import conclude, record
from ..reports.report import Report
from .fixed import judge_fixed
from .host import Unreadable, to_host
from .pairs import pairs
from .structure import container_faults
from .tolerances import is_inexact, validated
from .trees import Leaves, flatten, is_array


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
) -> Report:
    """Raise `Mismatch` unless two trees agree in structure, shape, dtype and value.

    An element agrees when |actual - expected| <= atol + rtol * |expected|. The defaults depend on the
    dtype (float32: rtol 1e-4, atol 1e-5); integers, booleans and keys are always exact.
    """
    __tracebackhide__ = True
    return conclude(_compare_trees(actual, expected, rtol, atol, allow_nan))


def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
) -> Report:
    """The `Report` that `assert_close` would judge by."""
    return record(_compare_trees(actual, expected, rtol, atol, allow_nan))


def compare_leaves(
    actual: Leaves,
    expected: Leaves,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
) -> Report:
    """`compare` for trees that are already flat, and so are matched by path alone. Records nothing."""
    rtol, atol = validated("rtol", rtol), validated("atol", atol)
    reports, faint = judge_fixed(pairs(actual, expected), rtol, atol, allow_nan)
    notes = all_nan_notes(expected) if allow_nan else ()
    if not faint:
        return Report(tuple(reports), notes)
    names = ", ".join(name or "value" for name in faint)
    caution = f"{names} lies wholly under atol, so even a wrong sign would pass; give a smaller atol"
    # Leaves that are equal did not need the tolerance, so they get a note and no warning.
    if not {leaf.name for leaf in reports if leaf.used > 0}.isdisjoint(faint):
        return Report(tuple(reports), notes, (caution,))
    return Report(tuple(reports), (*notes, caution))


def all_nan_notes(expected: Leaves) -> tuple[str, ...]:
    """A note for each leaf that is all NaN, since `allow_nan` lets it pass with nothing checked."""
    notes = []
    for name, value in expected.values():
        with contextlib.suppress(Unreadable):
            host = to_host(value) if is_array(value) and is_inexact(value.dtype) and value.size else None
            if host is not None and np.isnan(host.flat[0]) and np.isnan(host).all():
                notes.append(
                    f"{name or 'value'} is expected to be all NaN, so none of its numbers is checked"
                )
    return tuple(notes)


def _compare_trees(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, allow_nan: bool
) -> Report:
    found: Leaves = {}
    wanted: Leaves = {}
    leaves = [flatten(actual, containers=found), flatten(expected, containers=wanted)]
    faults = container_faults(found, wanted, *leaves)
    # A list of numbers against an array is one fault, and not one more for each number.
    if clashes := (found.keys() & leaves[1].keys()) | (wanted.keys() & leaves[0].keys()):
        leaves = [
            {p: leaf for p, leaf in side.items() if clashes.isdisjoint(p[:n] for n in range(len(p)))}
            for side in leaves
        ]
    report = compare_leaves(*leaves, rtol=rtol, atol=atol, allow_nan=allow_nan)
    if faults:
        faulty = {fault.path for fault in faults}
        others = (leaf for leaf in report.leaves if leaf.path not in faulty)
        report = dataclasses.replace(report, leaves=(*faults, *others))
    for caution in report.warnings:
        warnings.warn(caution, stacklevel=3)
    return report
