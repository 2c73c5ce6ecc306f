"""The two halves of a check between functions: establish a baseline, and judge a candidate by it."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves
from ..diagnosis.locate import unknown
from ..noise.baseline import Baseline, verdict
from ..programs.calls import argument_leaves, output_leaves
from ..programs.trace import Untraceable
from ..reports.divergence import Divergence
from ..reports.report import Report
from .explanation import Failure, explained, located
from .measure import borrowed_noise, reference_noise, require_repeatable
from .sides import Side, kept


def establish(reference: Side, options: Options, expected: Any = None) -> Baseline:
    """Run and measure a reference. With `expected`, those are the outputs, and it only lends its noise."""
    __tracebackhide__ = True
    if expected is None:
        leaves = kept(reference.run())
    elif options.grad:
        raise ValueError("grad=True cannot go with expected=: put the gradients among the expected outputs.")
    else:
        leaves = kept(output_leaves(expected))
    if options.is_fixed:
        return Baseline(leaves, None)
    try:
        if expected is None:
            return Baseline(leaves, reference_noise(reference, leaves))
        leaves = _canonical(leaves, like=None)
        noise = borrowed_noise(reference, leaves)
    except Untraceable as error:
        if expected is None:
            require_repeatable(reference, leaves)
        return Baseline(leaves, None, (f"the reference cannot be traced ({error})",))
    return Baseline(
        leaves, noise, ("the outputs were made elsewhere; the noise was measured on the JAX side",)
    )


def agrees(candidate: Side, baseline: Baseline, options: Options) -> Report:
    """Run a candidate and judge it, with no diagnosis."""
    __tracebackhide__ = True
    return _judged(candidate, baseline, options)[0]


def judge(
    candidate: Side,
    baseline: Baseline,
    options: Options,
    reference: Side | None = None,
    *,
    pinned: bool = False,
) -> Report:
    """As `agrees`. Only after a failure is `reference` used, to explain it and to find the line.

    A `pinned` baseline was made earlier, so the reference may have changed since.
    """
    __tracebackhide__ = True
    report, actual, baseline = _judged(candidate, baseline, options)
    for caution in report.warnings:
        warnings.warn(caution, stacklevel=3)
    if report.verdict != "fail" or reference is None:
        return report
    if pinned and not _still_holds(reference, baseline, options):
        return report.with_notes(
            "the reference has changed too: it does not give these outputs, so no old program is left to "
            "compare with, and the line cannot be found. Look for a change in code that both sides share"
        )
    return explained(Failure(report, candidate, reference, actual, baseline))


def divergence(candidate: Side, reference: Side, options: Options) -> Divergence | None:
    """None if the two agree, and else where they part."""
    __tracebackhide__ = True
    report, actual, baseline = _judged(candidate, establish(reference, options), options)
    if report.ok:
        return None
    if report.used <= 1:
        return unknown(f"rounding noise swamps {report.bad_leaves[0].name}, so they may not part at all")
    return located(Failure(report, candidate, reference, actual, baseline))


def _still_holds(reference: Side, baseline: Baseline, options: Options) -> bool:
    try:
        report = _judged(reference, baseline, dataclasses.replace(options, allow_nan=True))[0]
    except (
        Exception
    ):  # The reference is the user's code. If it no longer runs, that must not hide the mismatch.
        return False
    return report.verdict != "fail" or not report.bad_leaves


def _judged(candidate: Side, baseline: Baseline, options: Options) -> tuple[Report, Leaves, Baseline]:
    __tracebackhide__ = True
    actual, expected = candidate.run(), baseline.expected
    if not options.grad:
        expected = {path: leaf for path, leaf in expected.items() if path[0] != "grad"}
    if mutated := {path for path in actual.keys() ^ expected.keys() if path[0] == "args"}:
        # What one side mutated and the other left alone is compared with its first value.
        unchanged = {
            path: leaf for path, leaf in argument_leaves(candidate.call.args).items() if path in mutated
        }
        actual, expected = unchanged | actual, unchanged | expected
    narrowed = _canonical(expected, like=actual)
    actual = _canonical(actual, like=expected)
    notes, noise = baseline.notes, baseline.noise
    if any(narrowed[path] is not leaf for path, leaf in expected.items()):
        notes, noise = (*notes, "the reference's 64-bit outputs were narrowed, as JAX has x64 off"), None
    cautions: tuple[str, ...] = ()
    if options.is_fixed:
        notes, noise = (), None
    elif noise is None:
        try:
            noise = borrowed_noise(candidate, narrowed)
            notes = (
                *notes,
                "the noise was measured on the JAX side, the candidate, at the reference's precision",
            )
        except Untraceable as error:
            cautions = (
                f"no noise could be measured on either side ({error}), so the fixed tolerances were used; "
                "give rtol and atol to choose them yourself",
            )
    baseline = Baseline(narrowed, noise, notes)
    report = verdict(actual, baseline, options)
    return dataclasses.replace(report, warnings=(*cautions, *report.warnings)), actual, baseline


def _canonical(leaves: Leaves, like: Leaves | None) -> Leaves:
    """NumPy's 64-bit leaves in the dtypes that JAX has for them, where the other side has those."""
    result = dict(leaves)
    for path, (name, value) in leaves.items():
        if (
            not isinstance(value, np.ndarray | np.generic)
            or value.dtype.kind not in "iufc"
            or value.itemsize < 8
        ):
            continue
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        other = dtype if like is None else getattr(like[path].value, "dtype", None) if path in like else None
        if other is not None and dtype != value.dtype and dtype == other:
            with np.errstate(over="ignore"):
                narrow = value.astype(dtype)
            if dtype.kind in "fc" or np.array_equal(narrow, value):
                result[path] = Leaf(name, narrow)
    return result
