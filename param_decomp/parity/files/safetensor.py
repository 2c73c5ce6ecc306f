"""Reading `.safetensors`. The library checks the file, but its NumPy loader lacks float8."""

import struct
from typing import IO

import ml_dtypes
import numpy as np
import safetensors

from .limits import MANIFEST_BYTES, Damaged

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * width}": np.dtype(f"<{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)},
    **{f"F{8 * width}": np.dtype(f"<f{width}") for width in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def read_safetensors(stream: IO[bytes], size: int) -> dict[str, np.ndarray]:
    """The arrays in a stream of `size` bytes, sorted by key."""
    (length,) = struct.unpack("<Q", stream.read(8))
    if length > size - 8:
        raise Damaged(
            f"its header claims {length:,} bytes, more than the file holds; it may have been cut short"
        )
    if length > MANIFEST_BYTES:
        raise Damaged(f"its header takes {length:,} bytes, past the limit of {MANIFEST_BYTES >> 20} MiB")
    stream.seek(0)
    try:
        tensors = safetensors.deserialize(stream.read())
    except safetensors.SafetensorError as error:
        raise Damaged(f"its header is broken, or claims other data than the file holds ({error})") from None
    arrays = {}
    for key, tensor in sorted(tensors, key=lambda item: item[0]):
        if tensor["dtype"] not in _DTYPES:
            raise Damaged(
                f"{key!r} has the packed dtype {tensor['dtype']}, which NumPy lacks", "Save it wider."
            )
        try:
            arrays[key] = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        except (ValueError, OverflowError):
            raise Damaged(f"its header gives {key!r} the impossible shape {tensor['shape']}") from None
    return arrays
