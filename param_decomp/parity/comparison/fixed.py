"""Judging paired leaves under fixed tolerances."""

import collections
from collections.abc import Iterable

import numpy as np

from ..reports.report import LeafReport
from .blocks import BLOCK, blocks, widened
from .elements import shares, tally
from .findings import how_many, worst_element
from .maps import MOST_ELEMENTS, map_blocks, map_elements
from .pairs import Pair, dtype_name
from .tolerances import Tolerance, is_inexact, tolerance_for

# Below this a leaf's cost is NumPy's overhead per call, so such leaves are compared together.
_SMALL = 2048


def judge_fixed(
    found: Iterable[Pair | LeafReport], rtol: float | None, atol: float | None, allow_nan: bool
) -> tuple[list[LeafReport], list[str]]:
    """Each leaf's verdict, and the names of the leaves that lie wholly under `atol`."""
    reports: list[LeafReport] = []
    faint: list[str] = []
    batches: dict[np.dtype, list[Pair]] = collections.defaultdict(list)
    sizes: collections.Counter[np.dtype] = collections.Counter()

    def flush(dtype: np.dtype) -> None:
        sizes[dtype] = 0
        batch, tolerance = batches.pop(dtype), tolerance_for(dtype, rtol, atol)
        starts = np.cumsum([0, *(pair.expected.size for pair in batch[:-1])])
        actual = np.concatenate([pair.actual for pair in batch], axis=None)
        expected = np.concatenate([pair.expected for pair in batch], axis=None)
        used = np.maximum.reduceat(shares(actual, expected, tolerance, allow_nan), starts).tolist()
        peaks = np.fmax.reduceat(np.fmax(np.abs(widened(actual)), np.abs(widened(expected))), starts).tolist()
        name = dtype_name(dtype)
        for pair, share, peak in zip(batch, used, peaks, strict=True):
            if not share <= 1:
                reports.append(judge_pair(pair, tolerance, allow_nan))
                continue
            reports.append(LeafReport(pair.name, "pass", share, pair.expected.size, name))
            if 0 < peak <= tolerance.atol:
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
            tolerance = tolerance_for(pair.expected.dtype, rtol, atol)
            reports.append(judge_pair(pair, tolerance, allow_nan))
            if reports[-1].verdict == "pass" and _is_faint(pair, tolerance.atol):
                faint.append(pair.name)
    for dtype in list(batches):
        flush(dtype)
    return reports, faint


def judge_pair(pair: Pair, tolerance: Tolerance, allow_nan: bool) -> LeafReport:
    """One leaf's verdict, with its findings if it fails."""
    _, name, actual, expected = pair
    tallies = tally(actual, expected, tolerance, allow_nan)
    worst = max(tallies, key=lambda block: block.used)
    bad = sum(block.bad for block in tallies)
    report = LeafReport(name, "pass", worst.used, expected.size, dtype_name(expected.dtype))
    if not bad:
        return report
    limit = "0"
    if is_inexact(expected.dtype):
        value = widened(np.asarray(expected[np.unravel_index(worst.at, expected.shape)]))[0]
        rtol, atol = tolerance
        limit = f"{atol + rtol * float(abs(value)):.3g} (rtol {rtol:g}, atol {atol:g})"
    if expected.size <= MOST_ELEMENTS:
        picture = map_elements(shares(actual, expected, tolerance, allow_nan).reshape(expected.shape))
    else:
        picture = map_blocks([block.used for block in tallies], expected.shape)
    findings = how_many(pair, bad), worst_element(pair, worst.at, limit)
    return report._replace(verdict="fail", findings=findings, error_map=picture)


def _is_faint(pair: Pair, atol: float) -> bool:
    if not atol:
        return False
    peak = 0.0
    for _, index in blocks(pair.expected.shape):
        for side in (pair.actual, pair.expected):
            peak = max(peak, float(np.fmax.reduce(np.abs(widened(side[index])), initial=0.0)))
            if peak > atol:
                return False
    return peak > 0
