"""One array in NumPy's `.npy` format.

`np.load` will not do as the reader: it allocates whatever a header claims, and fails on float8_e5m2.
"""

import ast
import io
import math
import re
import struct
import sys
import warnings
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from .limits import NPY_HEADER_BYTES, Damaged

MAGIC = b"\x93NUMPY"
# Each major version's length field and text encoding.
_VERSIONS = {1: ("<H", "latin1"), 2: ("<I", "latin1"), 3: ("<I", "utf-8")}
# A zip member is read through a temporary of the size asked for, so ask for little at a time.
_PIECE = 1 << 24


def encode_npy(array: np.ndarray) -> bytes:
    """The array in C order, so that equal values give equal bytes."""
    stream = io.BytesIO()
    npy_format.write_array(stream, np.asarray(array, order="C"), allow_pickle=False)
    return stream.getvalue()


def read_npy(stream: IO[bytes], size: int) -> np.ndarray:
    """The array in a stream of `size` bytes, with the dtype, byte order and layout that it was saved in."""
    dtype, shape, is_fortran = _read_header(stream)
    claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if claimed != held:
        cause = "it was cut short" if claimed > held else "more was appended, or the header is wrong"
        raise Damaged(
            f"the header claims {dtype}{list(shape)}, or {claimed:,} bytes, but {held:,} follow: {cause}"
        )
    raw = np.empty(claimed, np.uint8)
    for start in range(0, claimed, _PIECE):
        piece = _exactly(stream, min(_PIECE, claimed - start))
        raw[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
    try:
        array = np.ndarray(shape, dtype, raw, order="F" if is_fortran else "C")
    except (ValueError, TypeError, OverflowError):
        raise Damaged(f"the header gives the impossible shape {list(shape)}") from None
    if not _is_unicode(array):
        raise Damaged("its strings are not valid Unicode")
    return array


def _is_unicode(array: np.ndarray) -> bool:
    """Python fails with a SystemError on reading a string that is not."""
    if array.dtype.names:
        return all(_is_unicode(array[name]) for name in array.dtype.names)
    if array.dtype.kind != "U" or not array.nbytes:
        return True
    characters = np.ascontiguousarray(array).view(np.dtype("u4").newbyteorder(array.dtype.byteorder))
    return bool(characters.max() <= sys.maxunicode)


def _read_header(stream: IO[bytes]) -> tuple[np.dtype, tuple[int, ...], bool]:
    start = _exactly(stream, len(MAGIC) + 2)
    if not start.startswith(MAGIC) or start[-2] not in _VERSIONS:
        raise Damaged("it does not start as a .npy file of version 1, 2 or 3 does")
    field, encoding = _VERSIONS[start[-2]]
    (length,) = struct.unpack(field, _exactly(stream, struct.calcsize(field)))
    if length > NPY_HEADER_BYTES:
        raise Damaged(
            f"the header claims to be {length:,} bytes long, past the limit of {NPY_HEADER_BYTES:,}"
        )
    text = _exactly(stream, length)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Python 2 wrote a shape as (3L, 4L).
            header = ast.literal_eval(re.sub(r"([( ]\d+)L(?=[,)])", r"\1", text.decode(encoding)))
            dtype, shape, is_fortran = _dtype(header["descr"]), header["shape"], header["fortran_order"]
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, OverflowError):
        raise Damaged("the header is not one that NumPy writes") from None
    is_shape = isinstance(shape, tuple) and all(type(side) is int and side >= 0 for side in shape)
    if not is_shape or not isinstance(is_fortran, bool) or dtype.subdtype is not None:
        raise Damaged("the header is not one that NumPy writes")
    if dtype.hasobject:
        raise Damaged(
            "it holds pickled Python objects, which are never loaded because they can run code",
            "Where you trust the file, load it with NumPy and save each array under a key of its own.",
        )
    return dtype, shape, is_fortran


def _dtype(description: Any) -> np.dtype:
    is_e5m2 = description in ("<f1", "|f1")  # How np.save writes float8_e5m2, and no other dtype.
    dtype: np.dtype = np.dtype(ml_dtypes.float8_e5m2) if is_e5m2 else npy_format.descr_to_dtype(description)
    return dtype


def _exactly(stream: IO[bytes], count: int) -> bytes:
    content = stream.read(count)
    if len(content) < count:
        raise Damaged("it was cut short")
    return content
