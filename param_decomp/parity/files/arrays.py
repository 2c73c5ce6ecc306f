"""`load`: `.npy`, `.npz` and `.safetensors` files and pins, told apart by their content."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from ..errors import Damaged, PinError
from ..reports.paths import display_path
from .disk import open_file
from .entries import PinEntry, as_dtype, numeric_dtype, raw_array
from .npz import NPY_MAGIC, ZIP_MAGICS, member_array_or_bytes, open_archive, read_npy
from .pin_format import MANIFEST, MANIFEST_BYTES, PinRecord, decode
from .summaries import InputSummary

# The key that np.savez gives to an array without a name, so that a.npy can be compared with b.npy.
_ONLY_KEY = "arr_0"
_LIKELY_VOIDS = {1: "float8_e4m3fn", 2: "bfloat16"}
# Eight bytes give the length of a JSON header, which may start with white space. A text file may have
# white space there too, but not the zeros that end a plausible length.
_SAFETENSORS_START = re.compile(rb"(?s).{8}\{|.{4}\x00{4}\s")
# The safetensors library checks a file, but its NumPy loader lacks float8, so we name the dtypes.
_SAFETENSORS_DTYPES = {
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


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """A file's arrays by key. A pin also has its record, and its entries by key, summarised ones too."""

    arrays: dict[str, np.ndarray]
    record: PinRecord | None = None
    entries: dict[str, PinEntry] = dataclasses.field(default_factory=dict)


def load(path: str | os.PathLike[str], *, void_dtype: Any = None) -> dict[str, np.ndarray]:
    """Read a `.npy`, `.npz` or `.safetensors` file, or a pin, as a dict of NumPy arrays in their saved
    dtypes.

    NumPy saves bfloat16, float8 and int4 as raw bytes, and forgets which they were. `void_dtype` says:
    one dtype, or a list with one for each width. A `.npy` file's key is "arr_0". Pickles are never loaded.
    """
    __tracebackhide__ = True
    contents = read_arrays(Path(path))
    given = void_dtype if isinstance(void_dtype, list | tuple) else [] if void_dtype is None else [void_dtype]
    arrays = with_dtypes(contents.arrays, given, Path(path), "void_dtype={!r}")
    # A pin's leaves may share one read-only array.
    return arrays if contents.record is None else {key: array.copy() for key, array in arrays.items()}


def read_arrays(file: Path) -> ArrayFile:
    """Read a file's arrays as they were saved, void ones included."""
    __tracebackhide__ = True
    with open_file(file, "Restore it from version control, or save it again.") as (stream, size):
        start = stream.read(9)
        stream.seek(0)
        if start.startswith(NPY_MAGIC):
            return ArrayFile({_ONLY_KEY: read_npy(stream, size)})
        if start.startswith(ZIP_MAGICS):
            return _read_zip(stream, size)
        if _SAFETENSORS_START.match(start):
            return ArrayFile(_read_safetensors(stream, size))
        if start[0] == 0x80 and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
            raise _pickle_error("it is a pickle")
        raise Damaged("it is not a .npy, .npz or .safetensors file, or a pin", "Check the path.")


def with_dtypes(
    arrays: Mapping[str, np.ndarray], void_dtypes: Iterable[Any], file: Path, option: str
) -> dict[str, np.ndarray]:
    """View each void array as the given dtype of its width.

    `option` shows in an error how the user gives a dtype.
    """
    __tracebackhide__ = True
    dtypes = [_parse_dtype(given) for given in void_dtypes]
    by_width = {dtype.itemsize: dtype for dtype in dtypes}
    if len(by_width) < len(set(dtypes)):
        raise PinError("Two of the void dtypes have one width, so an array could be either.")
    typed = dict(arrays)
    for key, array in arrays.items():
        if array.dtype.type is np.void and array.dtype.names is None:
            if array.itemsize not in by_width:
                raise PinError(
                    f"{key!r} in {display_path(file)} was saved as raw bytes (void, {array.itemsize} wide). "
                    "NumPy does that to bfloat16, float8 and int4, and does not record which it was. "
                    f"Give the dtype, as in {option.format(_LIKELY_VOIDS.get(array.itemsize, 'NAME'))}."
                )
            typed[key] = array.view(by_width[array.itemsize])
    return typed


def _entries_by_key(record: PinRecord) -> dict[str, PinEntry]:
    """Return a pin's entries that hold numbers, by the keys that `load` gives them."""
    entries = {entry.name: entry for entry in record.inputs if entry.is_array or _is_number(entry.value)}
    for entry in record.outputs:
        if entry.is_array or _is_number(entry.value):
            entries[f"{entry.name} after the call" if entry.path[0] == "args" else entry.name] = entry
    return entries


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not np.asarray(value).dtype.hasobject


def _read_zip(stream: IO[bytes], size: int) -> ArrayFile:
    with open_archive(stream, size) as archive:
        # macOS adds its own folder when it zips, and any zip tool may list folders.
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if any(name.rpartition("/")[2] == "data.pkl" for name in names):
            raise _pickle_error("it is a PyTorch checkpoint, which is a pickle")
        if MANIFEST not in names and not archive.comment.startswith(b"sha256:"):
            arrays = {name.removesuffix(".npy"): member_array_or_bytes(archive, name) for name in names}
            if len(arrays) < len(names):
                raise Damaged("two of its members have one name")
            return ArrayFile(arrays)
    stream.seek(0)
    record = decode(stream.read())
    entries = _entries_by_key(record)
    stored = {key: entry.value for key, entry in entries.items() if not isinstance(entry.value, InputSummary)}
    return ArrayFile({key: np.asarray(raw_array(value)) for key, value in stored.items()}, record, entries)


def _read_safetensors(stream: IO[bytes], size: int) -> dict[str, np.ndarray]:
    """Read the arrays in a stream of `size` bytes, sorted by key."""
    length = int.from_bytes(stream.read(8), "little")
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
        dtype, shape = tensor["dtype"], tensor["shape"]
        if dtype not in _SAFETENSORS_DTYPES:
            raise Damaged(f"{key!r} has the packed dtype {dtype}, which NumPy lacks", "Save it wider.")
        try:
            arrays[key] = np.frombuffer(tensor["data"], _SAFETENSORS_DTYPES[dtype]).reshape(shape)
        except (ValueError, OverflowError):
            raise Damaged(f"its header gives {key!r} the impossible shape {shape}") from None
    return arrays


def _pickle_error(cause: str) -> Damaged:
    return Damaged(
        f"{cause}, and pickles are never loaded because they can run code",
        "Where you trust the file, load it yourself and save its arrays as .npz or .safetensors.",
    )


def _parse_dtype(given: Any) -> np.dtype:
    __tracebackhide__ = True
    dtype = numeric_dtype(given) if isinstance(given, str) else as_dtype(given)
    if dtype is None:
        raise PinError(f"{given!r} is not a dtype. Give a name such as bfloat16, float8_e4m3fn or int4.")
    return dtype
