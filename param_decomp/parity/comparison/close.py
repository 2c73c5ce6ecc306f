"""`assert_close` and `compare`: verdicts under fixed tolerances on trees, on leaves and on elements."""

import collections
import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude, record
from ..reports.report import LeafReport, Report
from .any_dtype import in_one_dtype, lists_as_arrays, with_any_dtype_advice, without_subtrees
from .findings import MOST_ELEMENTS, how_many, map_blocks, map_elements, worst_element
from .host import BLOCK, Unreadable, blocks, flat_float64, to_host
from .pairs import Pair, container_faults, dtype_name, ignored_attributes, pairs
from .renamed import match_by_value
from .scales import QUICK, THOROUGH, scaled_atol, scaled_atols
from .tolerances import Tolerance, is_inexact, require_tolerance, tolerance_for
from .trees import Leaf, Leaves, Masks, flatten, is_array, is_tensor
from .where import apply_masks, empty_masks, masks_of, require_fit

# Below this many elements a leaf's cost is NumPy's overhead per call, so such leaves are compared together.
_SMALL = 2048
# Memory bandwidth runs out at about this many threads.
_THREADS = 4
# `_screen` works in float32, whose few roundings move a share by under 1e-6. A share within this distance
# of 1 could lie on either side of it, and is computed again in float64.
_DOUBT = 1e-5


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    where: Any = None,
    any_dtype: bool = False,
) -> Report:
    """Raise `Mismatch` unless two trees agree in structure, shape, dtype and value.

    An element agrees when |actual - expected| <= atol + rtol * |expected|. The defaults depend on the
    dtype (float32: rtol 1e-4, atol 1e-5), and the default `atol` shrinks with an expected leaf that is under
    unit size. Integers, booleans and keys are always exact. `where` is a boolean mask, or a tree of them,
    that picks the elements to compare along their leading axes. With `any_dtype`, numbers of different
    dtypes are compared under the coarser one's tolerance, and a list of numbers may stand for an array.
    """
    __tracebackhide__ = True
    return conclude(_compare_trees(actual, expected, rtol, atol, allow_nan, masks_of(where), any_dtype))


def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    where: Any = None,
    any_dtype: bool = False,
) -> Report:
    """Return the `Report` that `assert_close` would judge by."""
    return record(_compare_trees(actual, expected, rtol, atol, allow_nan, masks_of(where), any_dtype))


def compare_leaves(
    actual: Leaves,
    expected: Leaves,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    any_dtype: bool = False,
) -> Report:
    """Compare trees that are already flat, and so are matched by path alone. Records nothing."""
    rtol, atol = require_tolerance("rtol", rtol), require_tolerance("atol", atol)
    if any_dtype:
        reports, faint = _judge_across_dtypes(actual, expected, rtol, atol, allow_nan)
    else:
        reports, faint = judge_fixed(pairs(actual, expected), rtol, atol, allow_nan)
    notes = all_nan_notes(expected) if allow_nan else ()
    if not faint:
        return Report(tuple(reports), notes)
    # Leaves that are equal did not need the tolerance, so they get a note and no warning.
    are_equal = {leaf.name for leaf in reports if leaf.used > 0}.isdisjoint(faint)
    caveat = Finding(Kind.EQUAL_UNDER_ATOL if are_equal else Kind.UNDER_ATOL, names=faint)
    return Report(tuple(reports), (*notes, caveat))


def _judge_across_dtypes(
    actual: Leaves, expected: Leaves, rtol: float | None, atol: float | None, allow_nan: bool
) -> tuple[list[LeafReport], list[str]]:
    """Do as `judge_fixed` does, but widen the leaves whose dtypes differ, one at a time to save memory."""
    reports, faint, actual, expected = [], [], dict(actual), dict(expected)
    for path, (name, wanted) in list(expected.items()):
        if path in actual and (widened := in_one_dtype(actual[path].value, wanted)):
            del actual[path], expected[path]
            found = pairs({path: Leaf(name, widened[0])}, {path: Leaf(name, widened[1])})
            verdicts, names = judge_fixed(found, rtol, atol, allow_nan, as_dtype=widened[2])
            reports += verdicts
            faint += names
    verdicts, names = judge_fixed(pairs(actual, expected), rtol, atol, allow_nan)
    return reports + verdicts, faint + names


def all_nan_notes(expected: Leaves) -> tuple[Finding, ...]:
    """Make a note for each leaf that is all NaN, since `allow_nan` lets it pass with nothing checked."""
    notes = []
    for name, value in expected.values():
        with contextlib.suppress(Unreadable):
            host = to_host(value) if is_array(value) or is_tensor(value) else None
            if not (isinstance(host, np.ndarray) and is_inexact(host.dtype) and host.size):
                continue
            if np.isnan(host.flat[0]) and np.isnan(host).all():
                notes.append(Finding(Kind.ALL_NAN, name=name))
    return tuple(notes)


def note_blank_leaves(report: Report, expected: Leaves) -> Report:
    """Name in a passing report the leaves of only zeros and infinities, where any programs may agree."""
    compared = [leaf for leaf in report.leaves if leaf.size] if report.ok else []
    noted = {caveat.details["name"] for caveat in report.caveats if caveat.kind is Kind.ALL_NAN}
    equal = (leaf for leaf in compared if not leaf.used and leaf.name not in noted)
    blank = [leaf.name or "the value" for leaf in equal if is_blank(expected[leaf.path].value)]
    return report.with_caveats(Finding(Kind.BLANK_LEAVES, names=blank)) if blank else report


def is_blank(value: Any) -> bool:
    """Whether a leaf holds nothing but zeros, infinities and NaN."""
    # To read an array that spans processes is a collective, which the other ranks may not join.
    if not getattr(value, "is_fully_addressable", True):
        return False
    host = to_host(value)
    host = np.asarray(host) if isinstance(host, float | complex) else host
    if not isinstance(host, np.ndarray):
        return False
    if not is_inexact(host.dtype):  # A lone zero is a counter or a flag, and says as much as any other.
        return host.size > 1 and host.dtype.kind in "biu" and not host.any()
    if 0 < abs(complex(host.flat[0]).real) < math.inf:
        return False
    pieces = (flat_float64(host[index]) for _, index in blocks(host.shape))
    has_numbers = any((np.isfinite(piece) & (piece != 0)).any() for piece in pieces)
    return not has_numbers


def _compare_trees(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    allow_nan: bool,
    masks: Masks,
    any_dtype: bool,
) -> Report:
    found: Leaves = {}
    wanted: Leaves = {}
    leaves = [flatten(actual, containers=found), flatten(expected, containers=wanted)]
    lists = lists_as_arrays(found, leaves[1]), lists_as_arrays(wanted, leaves[0])
    if any_dtype and any(lists):
        found, wanted = without_subtrees(found, lists[0]), without_subtrees(wanted, lists[1])
        leaves = [without_subtrees(side, new) | new for side, new in zip(leaves, lists, strict=True)]
    require_fit(leaves[1], masks)
    if (matching := match_by_value(*leaves)) is not None:
        return matching
    faults = [*container_faults(found, wanted, *leaves), *empty_masks(masks)]
    ignored = ignored_attributes(found, wanted, leaves[1])
    # A list of numbers against an array is one fault, and not one more for each number.
    if clashes := (found.keys() & leaves[1].keys()) | (wanted.keys() & leaves[0].keys()):
        leaves = [
            {p: leaf for p, leaf in side.items() if clashes.isdisjoint(p[:n] for n in range(len(p)))}
            for side in leaves
        ]
    ours, theirs = (apply_masks(side, masks) for side in leaves)
    report = compare_leaves(ours, theirs, rtol=rtol, atol=atol, allow_nan=allow_nan, any_dtype=any_dtype)
    if faults:
        faulty = {fault.path for fault in faults}
        others = (leaf for leaf in report.leaves if leaf.path not in faulty)
        report = dataclasses.replace(report, leaves=(*faults, *others))
    if not any_dtype:
        report = with_any_dtype_advice(report, "any_dtype=True", has_lists=any(lists))
    # Zeros may be just what the caller wrote down as expected.
    report = note_blank_leaves(report, theirs)
    if report.ok and ignored:
        report = report.with_caveats(Finding(Kind.IGNORED_ATTRIBUTES, names=ignored))
    for caution in report.warnings:
        warnings.warn(caution, stacklevel=3)
    return report


def judge_fixed(
    found: Iterable[Pair | LeafReport],
    rtol: float | None,
    atol: float | None,
    allow_nan: bool,
    as_dtype: np.dtype | None = None,
) -> tuple[list[LeafReport], list[str]]:
    """Return each leaf's verdict, and the names of the leaves that lie wholly under `atol`.

    Leaves that were widened take the defaults of `as_dtype`.
    """
    reports: list[LeafReport] = []
    faint: list[str] = []
    batches: dict[np.dtype, list[Pair]] = collections.defaultdict(list)
    sizes: collections.Counter[np.dtype] = collections.Counter()

    def flush(dtype: np.dtype) -> None:
        """Judge the small leaves of one dtype as one array. Only a leaf that fails is looked at alone."""
        sizes[dtype] = 0
        batch, own_dtype = batches.pop(dtype), dtype if as_dtype is None else as_dtype
        tolerance = tolerance_for(own_dtype, rtol, atol)
        lengths = np.array([pair.expected.size for pair in batch])
        starts, atols = np.cumsum(lengths) - lengths, np.full(len(batch), tolerance.atol)
        actual = flat_float64(np.concatenate([pair.actual for pair in batch], axis=None))
        expected = flat_float64(np.concatenate([pair.expected for pair in batch], axis=None))
        with np.errstate(all="ignore"):
            magnitudes = np.abs(expected)
            if atol is None and tolerance.atol:
                atols = scaled_atols(tolerance.atol, own_dtype, magnitudes, lengths)
            limits = np.repeat(atols, lengths) + tolerance.rtol * magnitudes
            peaks = np.fmax.reduceat(np.fmax(np.abs(actual), magnitudes), starts).tolist()
        used = np.maximum.reduceat(shares_of(actual, expected, limits, allow_nan), starts).tolist()
        name = dtype_name(dtype)
        for pair, share, peak, own in zip(batch, used, peaks, atols.tolist(), strict=True):
            if not share <= 1:
                reports.append(judge_pair(pair, Tolerance(tolerance.rtol, own), allow_nan))
                continue
            reports.append(LeafReport(pair.path, pair.name, "pass", share, pair.expected.size, name))
            if 0 < peak <= own:
                faint.append(pair.name)

    for pair in found:
        if isinstance(pair, LeafReport):
            reports.append(pair)
        elif pair.expected.size <= _SMALL and is_inexact(dtype := pair.expected.dtype):
            batches[dtype].append(pair)
            sizes[dtype] += pair.expected.size
            if sizes[dtype] > BLOCK:
                flush(dtype)
        else:
            dtype = pair.expected.dtype if as_dtype is None else as_dtype
            tolerance = tolerance_for(dtype, rtol, atol)
            if atol is None and tolerance.atol:
                report, tolerance = _judge_scaled(pair, tolerance, dtype, allow_nan)
            else:
                report = judge_pair(pair, tolerance, allow_nan)
            reports.append(report)
            if report.verdict == "pass" and _is_faint(pair, tolerance.atol):
                faint.append(pair.name)
    for dtype in list(batches):
        flush(dtype)
    return reports, faint


def _judge_scaled(
    pair: Pair, table: Tolerance, dtype: np.dtype, allow_nan: bool
) -> tuple[LeafReport, Tolerance]:
    """Judge a large leaf under the default `atol` of `dtype`, and return the tolerance that it got."""
    tolerance = Tolerance(table.rtol, scaled_atol(table.atol, dtype, pair.expected, QUICK))
    report = judge_pair(pair, tolerance, allow_nan)
    # A quick sample may miss rare large values. That matters only if the table's own atol might pass.
    if report.verdict == "fail" and report.used * tolerance.atol <= table.atol:
        atol = scaled_atol(table.atol, dtype, pair.expected, THOROUGH)
        if atol > report.used * tolerance.atol or atol > 2 * tolerance.atol:
            tolerance = Tolerance(table.rtol, atol)
            report = judge_pair(pair, tolerance, allow_nan)
    return report, tolerance


def judge_pair(pair: Pair, tolerance: Tolerance, allow_nan: bool) -> LeafReport:
    """Return one leaf's verdict, with its findings if it fails."""
    path, name, actual, expected = pair
    tallies = tally(actual, expected, tolerance, allow_nan)
    worst = max(tallies, key=lambda block: block.used)
    bad = sum(block.bad for block in tallies)
    report = LeafReport(path, name, "pass", worst.used, expected.size, dtype_name(expected.dtype))
    if not bad:
        return report
    limit = "0"
    if is_inexact(expected.dtype):
        value = flat_float64(np.asarray(expected[np.unravel_index(worst.at, expected.shape)]))[0]
        rtol, atol = tolerance
        limit = f"{atol + rtol * float(abs(value)):.3g} (rtol {rtol:g}, atol {atol:g})"
    if expected.size <= MOST_ELEMENTS:
        picture = map_elements(shares(actual, expected, tolerance, allow_nan).reshape(expected.shape))
    else:
        picture = map_blocks([block.used for block in tallies], expected.shape)
    findings = how_many(pair, bad), worst_element(pair, worst.at, limit)
    return msgspec.structs.replace(report, verdict="fail", findings=findings, error_map=picture)


def _is_faint(pair: Pair, atol: float) -> bool:
    """Tell whether both sides lie wholly under `atol`, without being all zero."""
    if not atol or abs(complex(pair.expected.flat[0]).real) > atol:
        return False
    peak = 0.0
    for _, index in blocks(pair.expected.shape):
        for side in (pair.actual, pair.expected):
            peak = max(peak, float(np.fmax.reduce(np.abs(flat_float64(side[index])), initial=0.0)))
            if peak > atol:
                return False
    return peak > 0


class BlockTally(NamedTuple):
    """One block's result: the largest share of the tolerance, its flat index, and how many exceed 1."""

    used: float
    at: int
    bad: int


def tally(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, allow_nan: bool
) -> list[BlockTally]:
    """Return a `BlockTally` for each block, in C order."""
    if actual.flags.c_contiguous and expected.flags.c_contiguous:
        actual, expected = actual.reshape(-1), expected.reshape(-1)
    pieces = list(blocks(expected.shape))

    def run(part: list[tuple[int, tuple[Any, ...]]]) -> list[BlockTally]:
        scratch = np.empty((2, min(BLOCK, expected.size)), _screening_dtype(expected.dtype))
        tallies = []
        with np.errstate(all="ignore"):
            for offset, index in part:
                a, e = actual[index], expected[index]
                found = _screen(a, e, tolerance, scratch) or _count(shares(a, e, tolerance, allow_nan))
                tallies.append(BlockTally(found.used, offset + found.at, found.bad))
        return tallies

    # A thread is worth starting only for 16 blocks or more, which is a million elements.
    threads = min(_THREADS, os.cpu_count() or 1, len(pieces) // 16)
    if threads < 2:
        return run(pieces)
    step = math.ceil(len(pieces) / threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(run, [pieces[start : start + step] for start in range(0, len(pieces), step)])
        return [found for part in parts for found in part]


def shares(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, allow_nan: bool) -> np.ndarray:
    """Return each element's share of its limit, flat: 0 if equal, infinite if no tolerance could do."""
    if not is_inexact(expected.dtype):
        return np.where(np.reshape(actual != expected, -1), np.inf, 0.0)
    a, e = flat_float64(actual), flat_float64(expected)
    with np.errstate(all="ignore"):
        return shares_of(a, e, tolerance.atol + tolerance.rtol * np.abs(e), allow_nan)


def shares_of(actual: np.ndarray, expected: np.ndarray, limit: np.ndarray, allow_nan: bool) -> np.ndarray:
    """Compute |actual - expected| / limit for widened blocks. Infinities and NaN must match in place."""
    with np.errstate(all="ignore"):
        share: np.ndarray = np.abs(actual - expected) / limit
        if not np.isfinite(share).all() or not np.isfinite(limit).all():
            share[~(np.isfinite(actual) & np.isfinite(expected)) | np.isnan(share)] = np.inf
            share[actual == expected] = 0.0
            if allow_nan:
                share[np.isnan(actual) & np.isnan(expected)] = 0.0
        return share.astype(np.float64, copy=False)


def _count(share: np.ndarray) -> BlockTally:
    index = int(share.argmax())
    return BlockTally(float(share[index]), index, int(np.count_nonzero(share > 1)))


def _screening_dtype(dtype: np.dtype) -> type[np.floating]:
    return np.float32 if dtype.itemsize <= 4 else np.float64


def _screen(a: np.ndarray, e: np.ndarray, tolerance: Tolerance, scratch: np.ndarray) -> BlockTally | None:
    """Tally a block in few passes and without allocating. Returns None if only `shares` can be trusted."""
    rtol, atol = tolerance
    if rtol == atol == 0:
        return BlockTally(0.0, 0, 0) if (a == e).all() else None
    # The error is divided by |e| + atol / rtol, and both constants must fit float32 with room to spare.
    in_range = 1e-30 < rtol < 1e30 and (atol == 0 or 1e-30 < atol / rtol < 1e30)
    if not in_range or e.dtype.kind == "c" or e.dtype.itemsize > 8:
        return None
    a, e = (x.astype(scratch.dtype, copy=False).reshape(-1) for x in (a, e))
    ratio, scale = scratch[:, : e.size]
    np.subtract(a, e, out=ratio)
    np.abs(e, out=scale)
    np.add(scale, atol / rtol, out=scale)
    np.divide(ratio, scale, out=ratio)
    np.abs(ratio, out=ratio)
    index = int(ratio.argmax())
    used = float(ratio[index]) / rtol
    if used < 1 - _DOUBT:
        return BlockTally(used, index, 0)
    bad = int(np.count_nonzero(ratio > rtol * (1 + _DOUBT)))
    if not math.isfinite(used) or np.count_nonzero(ratio > rtol * (1 - _DOUBT)) != bad or not bad:
        return None
    return BlockTally(used, index, bad)
