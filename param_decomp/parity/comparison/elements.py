"""Comparing two arrays of one shape and dtype, element by element, under a fixed tolerance."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .blocks import BLOCK, blocks, widened
from .tolerances import Tolerance, is_inexact

# Memory bandwidth runs out at about this many threads.
_THREADS = 4
# The screen works in the arrays' own precision. A share this close to 1 is recomputed in float64.
_DOUBT = 1e-5


class Tally(NamedTuple):
    """One block's result: the largest share of the tolerance, its flat index, and how many exceed 1."""

    used: float
    at: int
    bad: int


def tally(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, allow_nan: bool) -> list[Tally]:
    """A `Tally` for each block, in C order."""
    if actual.flags.c_contiguous and expected.flags.c_contiguous:
        actual, expected = actual.reshape(-1), expected.reshape(-1)
    pieces = list(blocks(expected.shape))

    def run(part: list[tuple[int, tuple[Any, ...]]]) -> list[Tally]:
        scratch = np.empty((2, min(BLOCK, expected.size)), _screening_dtype(expected.dtype))
        tallies = []
        with np.errstate(all="ignore"):
            for offset, index in part:
                a, e = actual[index], expected[index]
                found = _screen(a, e, tolerance, scratch) or _count(shares(a, e, tolerance, allow_nan))
                tallies.append(Tally(found.used, offset + found.at, found.bad))
        return tallies

    threads = min(_THREADS, os.cpu_count() or 1, len(pieces) // 16)
    if threads < 2:
        return run(pieces)
    step = math.ceil(len(pieces) / threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(run, [pieces[start : start + step] for start in range(0, len(pieces), step)])
        return [found for part in parts for found in part]


def shares(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, allow_nan: bool) -> np.ndarray:
    """Each element's share of its limit, flat: 0 where equal, infinite where no tolerance could do."""
    if not is_inexact(expected.dtype):
        return np.where(np.reshape(actual != expected, -1), np.inf, 0.0)
    a, e = widened(actual), widened(expected)
    with np.errstate(all="ignore"):
        return shares_of(a, e, tolerance.atol + tolerance.rtol * np.abs(e), allow_nan)


def shares_of(actual: np.ndarray, expected: np.ndarray, limit: np.ndarray, allow_nan: bool) -> np.ndarray:
    """|actual - expected| / limit for widened blocks. Infinities and NaN must match in place."""
    with np.errstate(all="ignore"):
        share: np.ndarray = np.abs(actual - expected) / limit
        if not np.isfinite(share).all() or not np.isfinite(limit).all():
            share[~(np.isfinite(actual) & np.isfinite(expected)) | np.isnan(share)] = np.inf
            share[actual == expected] = 0.0
            if allow_nan:
                share[np.isnan(actual) & np.isnan(expected)] = 0.0
        return share.astype(np.float64, copy=False)


def _count(share: np.ndarray) -> Tally:
    index = int(share.argmax())
    return Tally(float(share[index]), index, int(np.count_nonzero(share > 1)))


def _screening_dtype(dtype: np.dtype) -> type[np.floating]:
    return np.float32 if dtype.itemsize <= 4 else np.float64


def _screen(a: np.ndarray, e: np.ndarray, tolerance: Tolerance, scratch: np.ndarray) -> Tally | None:
    """A block's tally in few passes and no allocation; None where only `shares` can be trusted."""
    rtol, atol = tolerance
    if rtol == atol == 0:
        return Tally(0.0, 0, 0) if (a == e).all() else None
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
        return Tally(used, index, 0)
    bad = int(np.count_nonzero(ratio > rtol * (1 + _DOUBT)))
    if not math.isfinite(used) or np.count_nonzero(ratio > rtol * (1 - _DOUBT)) != bad or not bad:
        return None
    return Tally(used, index, bad)
