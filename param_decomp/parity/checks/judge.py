"""The two halves of a check between functions: establish a baseline, and judge a candidate by it."""

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..accelerators import Accelerator
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves
from ..comparison.where import empty_masks, masked, require_fit
from ..diagnosis.locate import unknown
from ..noise.baseline import Baseline, only_coarsely, verdict, without_flips
from ..noise.samples import SAMPLES
from ..programs.calls import argument_leaves, output_leaves
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.divergence import Divergence
from ..reports.ledger import conclude
from ..reports.report import Report
from ..settings import settings
from .accelerated import device_at_fault, for_device, in_simulation, leaves_of
from .explanation import explained, located
from .lost_precision import with_lost_precision
from .measure import borrowed_noise, in_time, reference_noise, require_repeatable, with_wide_result
from .omissions import with_notices, with_omissions
from .questions import Judgement, with_exact_scalars, with_questions
from .rough import rough_baselines
from .sides import Side, kept

_BORROWED = (
    "the noise was measured on the JAX side, the candidate, so an unstable one widens its own tolerance"
)
_CHANGED = (
    "the reference has changed too: it does not give these outputs, so no old program is left to "
    "compare with{}. Look for a change in code that both sides share"
)


def establish(
    reference: Side, options: Options, expected: Any = None, device: Accelerator | None = None
) -> Baseline:
    """Run and measure a reference. With `expected`, those are the outputs, and it only lends its noise.

    A real `device` adds its noise. Under a simulated one the baseline is the CPU's.
    """
    __tracebackhide__ = True
    with in_time():
        return with_notices(_measured(reference, options, expected, device), reference)


def _measured(reference: Side, options: Options, expected: Any, device: Accelerator | None) -> Baseline:
    __tracebackhide__ = True
    real = _if_real(device)
    if empty := empty_masks(options.where):
        conclude(Report(empty))
    if expected is None:
        leaves = leaves_of(reference, device, is_reference=True)
    elif options.grad:
        raise ValueError("grad=True cannot go with expected=: put the gradients among the expected outputs.")
    else:
        require_fit(output_leaves(expected), options.where)
        leaves = kept(masked(output_leaves(expected), options.where))
    if options.is_fixed:
        return Baseline(leaves, None)
    try:
        if expected is None:
            noise = reference_noise(reference, leaves, real)
            return with_wide_result(Baseline(leaves, noise, device=real), reference)
        leaves = _canonical(leaves, like=None)
        noise = borrowed_noise(reference, leaves)
    except Untraceable as error:
        if expected is None:
            require_repeatable(reference, leaves, real)
        return Baseline(
            leaves, None, weakened=(f"the reference cannot be traced ({error}){_advice(reference)}",)
        )
    weakened = (only_coarsely("outputs made elsewhere cannot be run wider"),) if noise.is_coarse else ()
    note = "the outputs were made elsewhere; the noise was measured on the JAX side"
    return Baseline(leaves, noise, (note,), weakened)


def _advice(reference: Side) -> str:
    may_be_pytorch = "torch" in sys.modules and not reference.notices.is_pytorch
    return "; if it is PyTorch code, wrap it in parity.from_torch" * may_be_pytorch


def judge_live(
    candidate: Side,
    reference: Side,
    options: Options,
    device: Accelerator | None = None,
    diagnose: bool = True,
) -> Report:
    """Run both sides and judge the candidate, with only as much measuring as the verdict needs."""
    __tracebackhide__ = True
    with in_time():
        baseline, judgement = _judged_live(candidate, reference, options, device)
        return judge(
            candidate, baseline, options, reference, device=device, diagnose=diagnose, judgement=judgement
        )


def _judged_live(
    candidate: Side, reference: Side, options: Options, device: Accelerator | None
) -> tuple[Baseline, Judgement]:
    __tracebackhide__ = True
    if not (options.is_fixed or device or empty_masks(options.where)):
        for rough in rough_baselines(reference, reference.first(is_reference=True), candidate.first()):
            baseline = with_notices(rough.baseline, reference)
            # In float32 the questions come up only after a failure, which a few samples cannot show.
            asks = baseline.wide is not None or rough.samples == SAMPLES
            judgement = _judged(candidate, baseline, options, lambda: reference, None, asks)
            if rough.settles(judgement.report):
                return baseline, judgement
            if not rough.is_worth_more(judgement.report):
                break
    baseline = establish(reference, options, device=device)
    return baseline, _judged(candidate, baseline, options, lambda: reference, device)


@in_time()
def judge(
    candidate: Side,
    baseline: Baseline,
    options: Options,
    reference: Side | None = None,
    *,
    device: Accelerator | None = None,
    pinned: bool = False,
    diagnose: bool = True,
    judgement: Judgement | None = None,
) -> Report:
    """Run a candidate and judge it. On a CPU, `reference` is run only if the candidate does not plainly pass.

    A `pinned` baseline was made earlier, so the reference may have changed since. To `diagnose` is to give
    the report's warnings, and to look for the line of a failure. `judgement` is given if it is already made.
    """
    __tracebackhide__ = True
    recorded = baseline
    if device and not device.is_simulated and not options.is_fixed:
        baseline = for_device(baseline, candidate, reference, device)

    @functools.cache
    def rerun() -> Report | None:
        assert reference is not None
        try:
            lenient = dataclasses.replace(options, allow_nan=True)
            return _judged(reference, baseline, lenient, None, device).report
        except Exception:  # It is the user's code. If it no longer runs, that must not hide the mismatch.
            return None

    def trusted() -> Side | None:
        if not (reference and pinned):
            return reference
        # A reference that has been edited must not take the place of the pinned result.
        own = rerun()
        return (
            reference
            if own and len(own.weakened) <= len(baseline.weakened) + bool(reference.kernels)
            else None
        )

    judgement = judgement or _judged(candidate, baseline, options, trusted, device)
    is_right_here = judgement.report.ok
    if device and device.is_simulated:
        judgement = in_simulation(judgement, candidate, reference, options, device, pinned)
    report = with_omissions(judgement.report, judgement.baseline.expected, candidate.call.args)
    report = with_notices(report, candidate)
    report = dataclasses.replace(report, looser=judgement.baseline.looser)
    if reference and is_right_here:
        report = with_lost_precision(report, candidate, reference, recorded, options, device, pinned)
    for caution in report.warnings if diagnose else ():
        warnings.warn(caution, stacklevel=5)
    if report.verdict != "fail" or not diagnose or report.divergence:
        return report
    if device and (is_right_here or judgement.is_imprecise) and settings().locate_seconds:
        report = dataclasses.replace(report, divergence=device_at_fault(judgement, candidate, device))
    if is_right_here or report.divergence:  # Run again on the CPU, the two sides would only agree.
        return report
    if reference and pinned and ((own := rerun()) is None or (own.verdict == "fail" and own.bad_leaves)):
        note = _CHANGED.format(" but the pin's trail" if baseline.trail else ", and the line cannot be found")
        report, reference = report.with_notes(note), None
    return explained(dataclasses.replace(judgement, report=report), candidate, reference)


@in_time()
def divergence(
    candidate: Side, reference: Side, options: Options, device: Accelerator | None = None
) -> Divergence | None:
    """None if the two agree, and else where they part."""
    __tracebackhide__ = True
    judgement = _judged_live(candidate, reference, options, device)[1]
    report = judgement.report
    if report.ok:
        return None
    if report.used <= 1:
        return unknown(f"rounding noise swamps {report.bad_leaves[0].name}, so they may not part at all")
    return located(judgement, candidate, reference)


def _if_real(device: Accelerator | None) -> Accelerator | None:
    """The device on which the sides' own calls run; None for the CPU."""
    return None if device and device.is_simulated else device


def _judged(
    candidate: Side,
    baseline: Baseline,
    options: Options,
    trusted: Callable[[], Side | None] | None,
    device: Accelerator | None,
    asks: bool = True,
) -> Judgement:
    __tracebackhide__ = True
    actual, baseline = _aligned(candidate, baseline, device)
    cautions: tuple[str, ...] = ()
    is_borrowed = baseline.noise is None and not options.is_fixed
    if options.is_fixed:
        baseline = Baseline(baseline.expected, None)
    elif is_borrowed:
        try:
            noise = borrowed_noise(candidate, baseline.expected, _if_real(device))
            weakened = only_coarsely(_BORROWED) if noise.is_coarse else _BORROWED
        except Untraceable as error:
            noise = None
            weakened = (
                f"no noise could be measured on either side ({error}), so the fixed tolerances were used"
            )
            cautions = (f"{weakened}; give rtol and atol to choose them yourself",)
        baseline = dataclasses.replace(baseline, noise=noise, weakened=(*baseline.weakened, weakened))
    report = verdict(actual, baseline, options)
    plain = Judgement(dataclasses.replace(report, warnings=(*cautions, *report.warnings)), actual, baseline)
    plain = with_exact_scalars(plain, candidate, options.allow_nan)
    if not asks:
        return plain
    if is_borrowed:  # Its own noise cannot tell whether a candidate is as precise as the reference.
        return dataclasses.replace(plain, report=without_flips(plain.report, actual, baseline))

    def find_reference() -> Program | None:
        reference = trusted() if trusted else None
        return reference.program_or_none(baseline.expected) if reference else None

    return with_questions(plain, candidate, find_reference, options.allow_nan)


def _aligned(candidate: Side, baseline: Baseline, device: Accelerator | None) -> tuple[Leaves, Baseline]:
    """The candidate's leaves and the baseline, with the same mutated arguments and in the same widths."""
    __tracebackhide__ = True
    actual, expected = leaves_of(candidate, device), baseline.expected
    # Both sides have the same arguments, so a gradient that one lacks is that of a PyTorch buffer.
    lone = {path for path in actual.keys() ^ expected.keys() if path[0] == "grad"}
    if candidate.call.grad and (lacking := [expected[path].name for path in lone if path in expected]):
        reason = (
            f"the candidate has a buffer where the reference has a {min(lacking)}, which was not compared"
        )
        baseline = dataclasses.replace(baseline, weakened=(*baseline.weakened, reason))
    actual, expected = ({p: leaf for p, leaf in side.items() if p not in lone} for side in (actual, expected))
    if mutated := {path for path in actual.keys() ^ expected.keys() if path[0] == "args"}:
        # What one side mutated and the other left alone is compared with its first value.
        unchanged = {p: leaf for p, leaf in argument_leaves(candidate.call.args).items() if p in mutated}
        actual, expected = unchanged | actual, unchanged | expected
    narrowed = _canonical(expected, like=actual)
    if any(narrowed[path] is not leaf for path, leaf in expected.items()):
        note = "the reference's 64-bit outputs were narrowed, as JAX has x64 off"
        baseline = Baseline(narrowed, None, (*baseline.notes, note), baseline.weakened)
    return _canonical(actual, like=expected), dataclasses.replace(baseline, expected=narrowed)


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
