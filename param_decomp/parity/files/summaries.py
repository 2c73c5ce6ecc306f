"""What a pin keeps of an input under `store_inputs=False`: enough to tell rounding from a change."""

import hashlib
import sys
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from ..comparison.host import flat_float64
from ..comparison.tolerances import is_inexact

# The distance between two sets of this many random projections is within a factor of 0.3 to 1.9 of the
# distance between the arrays, but for once in a million (chi-squared).
PROJECTIONS = 16
# The weights depend on the length of a row, so it is a part of the pin format.
_ROW = 1024
_ROWS_AT_ONCE = 256  # 2 MiB of float64.

_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class InputSummary(msgspec.Struct, frozen=True):
    """A few numbers that stand for an input array.

    `digest` covers every bit, and `special` the places of NaN and infinities.

    The finite values, divided by `peak`, have the norm `norm` and the projections `projections`.
    An array of an exact dtype needs only its digest.
    """

    digest: str
    special: str
    peak: _Finite
    norm: _Finite
    projections: tuple[_Finite, ...]

    def __post_init__(self) -> None:
        if len(self.projections) not in (0, PROJECTIONS):
            raise ValueError(f"Expected {PROJECTIONS} projections, or none")


def digest(array: np.ndarray) -> str:
    """Return the SHA-256 of an array's bytes in C order."""
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def summarise(array: np.ndarray) -> InputSummary:
    """Summarise an array. It is read in pieces, so that a large one needs little memory."""
    if not is_inexact(array.dtype):
        return InputSummary(digest(array), "", 0.0, 0.0, ())
    peak = max((float(np.abs(p[np.isfinite(p)]).max(initial=0)) for p in _pieces(array)), default=0.0)
    special, squares, projections = hashlib.sha256(), 0.0, np.zeros(PROJECTIONS)
    columns, row = _weights(0, _ROW), 0
    for piece in _pieces(array):
        finite = np.isfinite(piece)
        if not finite.all():
            places = np.flatnonzero(~finite)
            kinds = np.nan_to_num(piece[places], nan=0, posinf=1, neginf=2)
            special.update(((places + row * _ROW) * 3 + kinds).astype("<i8").tobytes())
        with np.errstate(all="ignore"):
            scaled = np.pad(np.where(finite, piece, 0) / (peak or 1), (0, -piece.size % _ROW))
            rows = scaled.reshape(-1, _ROW)
            # A weight is a column's times a row's, which turns the sum into one matrix product.
            projections += (rows @ columns * _weights(_ROW + row, len(rows))).sum(axis=0)
            squares += float(scaled @ scaled)
        row += len(rows)
    return InputSummary(digest(array), special.hexdigest(), peak, squares**0.5, tuple(projections.tolist()))


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the values as real float64, in pieces that are whole rows but for the last."""
    flat, step = array.reshape(-1), _ROW * _ROWS_AT_ONCE
    for start in range(0, flat.size, step):
        piece = flat_float64(flat[start : start + step])
        with np.errstate(over="ignore"):
            yield piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64).view(np.float64)


def _weights(start: int, count: int) -> np.ndarray:
    """Return signs of shape (count, PROJECTIONS).

    Pins depend on them, so they come from SHA-256 and not from a library's generator.
    """
    words = b"".join(hashlib.sha256(b"%d" % index).digest()[:2] for index in range(start, start + count))
    return np.unpackbits(np.frombuffer(words, np.uint8)).reshape(count, PROJECTIONS) * 2.0 - 1.0
