"""The default `atol` of a leaf: the table's, which is for values of unit size, scaled to smaller ones."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from .host import blocks, flat_float64

# A leaf whose root mean square is this much or more counts as of unit size.
_UNIT = 0.25
# A value of this size says nothing of the small ones beside it. The least of masks' usual fills is -1e4.
_HUGE = 8192.0
# Each round drops the outliers of one order of size. More would eat into a smooth tail, such as a softmax's.
_ROUNDS = 3
# Outliers are left out only if they raise the root mean square this many times.
_DOMINANT = 8.0
# A sample of this many values gives their root mean square to about a tenth.
_ENOUGH = 64
# A sample has this many times √n of a leaf's n values, and so meets a diagonal about as often.
QUICK, THOROUGH = 8, 96


def scaled_atol(atol: float, dtype: np.dtype, expected: np.ndarray, density: int) -> float:
    """Scale the table's `atol` for `dtype` to one large leaf, of which a sample is mostly enough."""
    flat = expected.reshape(-1) if expected.flags.c_contiguous else expected.flat
    sizes = np.abs(flat_float64(flat[_sample_indices(expected.size, density)]))
    stands_for = expected.size / sizes.size
    sizes = sizes[_tells_scale(sizes)]
    if sizes.size < _ENOUGH:
        pieces = (piece for _, index in blocks(expected.shape) if (piece := expected[index]).any())
        found = (np.abs(flat_float64(piece[piece != 0])) for piece in pieces)
        sizes, stands_for = np.concatenate([[0.0], *(x[_tells_scale(x)] for x in found)]), 1.0
    else:
        squares = np.square(sizes)
        mean = squares.sum() / squares.size
        if squares.max() <= _outlier_limit(squares.size * stands_for) * mean:  # The usual case, and cheap.
            return float(_for_size(atol, dtype, math.sqrt(mean)))
    return float(scaled_atols(atol, dtype, sizes, np.array([sizes.size]), stands_for)[0])


def scaled_atols(
    atol: float, dtype: np.dtype, sizes: np.ndarray, lengths: np.ndarray, stands_for: float = 1.0
) -> np.ndarray:
    """Scale the table's `atol` to each of several leaves, whose magnitudes lie end to end in `sizes`.

    Each magnitude `stands_for` so many of its leaf's. A leaf with nothing to tell its scale keeps `atol`.
    """
    starts, kept = np.cumsum(lengths) - lengths, _tells_scale(sizes)
    with np.errstate(all="ignore"):
        squares = np.square(np.where(kept, sizes, 0.0))
        counts = np.add.reduceat(kept, starts, dtype=np.intp)
        whole = trimmed = np.add.reduceat(squares, starts) / counts
        limits = _outlier_limit(counts * stands_for)
        for _ in range(_ROUNDS):
            if not (np.maximum.reduceat(squares, starts) > limits * trimmed).any():
                break
            squares[squares > np.repeat(limits * trimmed, lengths)] = 0
            trimmed = np.add.reduceat(squares, starts) / counts
        typical = np.sqrt(np.where(trimmed * _DOMINANT**2 < whole, trimmed, whole))
    return _for_size(atol, dtype, typical)


def _for_size(atol: float, dtype: np.dtype, typical: np.ndarray | float) -> np.ndarray:
    """Scale `atol` to a root mean square. That is NaN for a leaf with nothing to tell its scale."""
    # Among subnormal numbers one rounding is a whole step, whatever `rtol` is.
    floor = np.minimum(_smallest_step(dtype), typical / 2)
    return np.asarray(np.fmin(atol, np.maximum(atol / _UNIT * typical, floor)), np.float64)


def _outlier_limit(count: np.ndarray | float) -> np.ndarray:
    """Return how many times the mean square of `count` values an outlier's square exceeds.

    Fewer than √count / 2 can do so. So the diagonal of a matrix is no outlier, and sets the scale for the
    rounding errors around it.
    """
    return np.asarray(2 * np.sqrt(count))


def _tells_scale(sizes: np.ndarray) -> np.ndarray:
    """Leave out NaN, infinities and fills, and zeros, which is what `where=` leaves of masked elements."""
    return (sizes > 0) & (sizes < _HUGE)


@functools.cache
def _smallest_step(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).smallest_subnormal)


@functools.lru_cache(maxsize=8)
def _sample_indices(size: int, density: int) -> np.ndarray:
    """Pick one place in each of many equal runs. Squares times the golden ratio fall in step with no axis."""
    runs = np.arange(min(size, density * math.isqrt(size)))
    starts, ends = (edges * size // runs.size for edges in (runs, runs + 1))
    return starts + (np.square(runs) * ((math.sqrt(5) - 1) / 2) % 1 * (ends - starts)).astype(np.intp)
