"""Whether a generator's inputs differ from the stored ones by rounding at most."""

import dataclasses
import math

import jax.numpy as jnp
import msgspec
import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.host import blocks, flat_float64
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Path
from ..noise.levels import LeafNoise, Noise
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from ..verdict.standard import Standard
from .entries import PinEntry, numeric_dtype, raw_array
from .pin_format import PinRecord
from .summaries import PROJECTIONS, InputSummary, digest, summarise

# The limits on one element and on a leaf's norm, in unit roundoffs. Between jax 0.10 with FMA and 0.12
# without, normal draws moved by 81 and 4, and a 256 x 256 orthogonal initialiser by 428 and 22.
_WIDE_LIMITS = 2048, 128
# Narrower floats are computed in float32 and rounded once, so they move by one unit in the last place.
_NARROW_LIMITS = 4, 2
# A summary's projections are float64 sums, with rounding of their own.
_SUMMARY_FLOOR = 1e-12
# The median of this many elements is within a few percent of the whole leaf's.
_SAMPLE = 1 << 14


def input_drift(new: tuple[PinEntry, ...], stored: tuple[PinEntry, ...]) -> Report | None:
    """Report on the arrays in both whose bits differ. Returns None if there are none."""
    values = {entry.path: entry for entry in new if entry.is_array}
    leaves = []
    for entry in stored:
        now = values.get(entry.path)
        if now is None or now.signature != entry.signature:
            continue
        if _digest(now) == _digest(entry):
            continue
        if isinstance(entry.value, InputSummary) or isinstance(now.value, InputSummary):
            leaves.append(_against_summary(now, entry))
        else:
            leaves.append(_against_values(entry, raw_array(now.value), raw_array(entry.value)))
    return Report(tuple(leaves)) if leaves else None


def explain_changed_inputs(
    drift: Report, new: tuple[PinEntry, ...], stored: tuple[PinEntry, ...]
) -> list[LeafReport]:
    """List the inputs that have changed, each with where its values used to be, if that can be told."""
    values = {entry.path: entry for entry in new if entry.is_array}
    before = {entry.path: entry for entry in stored if isinstance(entry.value, InputSummary)}
    owners = {_digest(entry): entry.name for entry in before.values()}
    leaves = []
    for leaf in drift.bad_leaves:
        now, then = summarise(raw_array(values[leaf.path].value)), before[leaf.path].value
        findings = list(leaf.findings)
        if now.digest in owners:
            findings.append(Finding(Kind.HOLDS_OTHER_INPUT, name=owners[now.digest]))
        elif now.peak and now.peak == then.peak and math.isclose(now.norm, then.norm, rel_tol=_SUMMARY_FLOOR):
            findings.append(Finding(Kind.INPUT_REORDERED))
        leaves.append(msgspec.structs.replace(leaf, findings=tuple(findings)))
    return leaves


def drift_sizes(drift: Report, record: PinRecord) -> dict[Path, float]:
    """Return how far each input has drifted, as a share of its norm."""
    entries = {entry.path: entry for entry in record.inputs}
    return {leaf.path: leaf.used * _norm_limit(entries[leaf.path]) for leaf in drift.leaves if leaf.used}


def allow_for_drift(drift: Report, record: PinRecord) -> Standard:
    """Make the standard for outputs that are computed from the drifted inputs, and not the recorded ones.

    The drift is an error that no operation made, so it is added to each output's relative noise.
    """
    if record.noise is None:
        return record.standard
    size = max(drift_sizes(drift, record).values(), default=0.0)

    def with_drift(noise: Noise) -> dict[Path, LeafNoise]:
        return {
            path: leaf.with_sigma(leaf.sigma.flat() * (1 + size / leaf.relative))
            for path, leaf in noise.leaves.items()
            if leaf.sigma and leaf.relative > 0
        }

    return record.standard.widen(
        with_drift(record.noise), with_drift(record.wide.noise) if record.wide else None
    )


def least_visible_error(drift: Report, record: PinRecord) -> float:
    """Return the smallest relative error of a whole leaf that `allow_for_drift` lets show in every leaf."""
    size, standard = max(drift_sizes(drift, record).values(), default=0.0), record.standard
    noises = (leaf.truth_noise for leaf in map(standard.leaf, standard.expected) if leaf)
    errors = (x.rms_limit * (x.relative + size) for x in noises if x.sigma and x.standing == "healthy")
    return max(errors, default=size)


def _digest(entry: PinEntry) -> str:
    return entry.value.digest if isinstance(entry.value, InputSummary) else digest(raw_array(entry.value))


def _limits(dtype: np.dtype) -> tuple[float, float]:
    """Return the relative limits on one element and on the norm."""
    precision = jnp.finfo(dtype.newbyteorder("="))
    element, norm = _WIDE_LIMITS if precision.bits >= 32 else _NARROW_LIMITS
    return element * float(precision.eps) / 2, norm * float(precision.eps) / 2


def _norm_limit(stored: PinEntry) -> float:
    dtype = numeric_dtype(stored.dtype)
    assert dtype is not None  # Only floats drift.
    return max(_limits(dtype)[1], _SUMMARY_FLOOR if isinstance(stored.value, InputSummary) else 0.0)


def _against_values(entry: PinEntry, new: np.ndarray, stored: np.ndarray) -> LeafReport:
    rtol = atol = 0.0
    if is_inexact(stored.dtype):
        rtol, norm_limit = _limits(stored.dtype)
        atol = rtol * _typical_size(stored)
    (leaf,) = compare_leaves(
        {entry.path: Leaf(entry.name, new)},
        {entry.path: Leaf(entry.name, stored)},
        rtol=rtol,
        atol=atol,
        allow_nan=True,
    ).leaves
    if not rtol or leaf.verdict != "pass":
        return leaf
    whole = _judge_norm(entry, stored.size, _relative_distance(new, stored), norm_limit)
    return max(leaf, whole, key=lambda report: report.used)


def _against_summary(new: PinEntry, stored: PinEntry) -> LeafReport:
    now, then = (
        e.value if isinstance(e.value, InputSummary) else summarise(raw_array(e.value)) for e in (new, stored)
    )
    dtype = numeric_dtype(stored.dtype)
    if dtype is None or not (is_inexact(dtype) and now.projections and then.projections):
        return LeafReport.broken(stored.path, stored.name, Finding(Kind.EXACT_INPUT_DIFFERS))
    if now.special != then.special:
        return LeafReport.broken(stored.path, stored.name, Finding(Kind.NONFINITE_MOVED))
    relative = math.inf if now.peak else 0.0
    if then.peak and then.norm:
        rescaled = [projection * (now.peak / then.peak) for projection in now.projections]
        relative = math.dist(rescaled, then.projections) / math.sqrt(PROJECTIONS) / then.norm
    return _judge_norm(
        stored, math.prod(stored.shape), relative, _norm_limit(dataclasses.replace(stored, value=then))
    )


def _judge_norm(entry: PinEntry, size: int, relative: float, limit: float) -> LeafReport:
    if relative <= limit:
        return LeafReport(entry.path, entry.name, "pass", relative / limit, size)
    finding = Finding(Kind.NORM_MOVED, share=relative, limit=limit)
    return LeafReport(
        entry.path,
        entry.name,
        "fail",
        relative / limit if relative > 0 else math.inf,
        size,
        findings=(finding,),
    )


def _typical_size(array: np.ndarray) -> float:
    """Return the median of the nonzero magnitudes. A mean would let one huge entry excuse the rest."""
    sizes = np.abs(flat_float64(array.flat[:: max(1, array.size // _SAMPLE)]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def _relative_distance(new: np.ndarray, stored: np.ndarray) -> float:
    distance = norm = 0.0
    for _, index in blocks(stored.shape):
        a, b = flat_float64(new[index]), flat_float64(stored[index])
        finite = np.isfinite(b)
        # hypot neither overflows nor underflows where a sum of squares would.
        distance = math.hypot(distance, np.hypot.reduce(np.abs(a[finite] - b[finite]), initial=0))
        norm = math.hypot(norm, np.hypot.reduce(np.abs(b[finite]), initial=0))
    return distance / norm if norm else 0.0
