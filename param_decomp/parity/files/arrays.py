"""`load`: `.npy`, `.npz` and `.safetensors` files and pins, told apart by their content."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import PinError
from . import npy, safetensor
from .archive import MAGICS, member_array, unpacking
from .disk import reading, shown
from .dtypes import as_dtype, numeric_dtype
from .entries import Entry, words
from .limits import Damaged
from .pin_format import MANIFEST, Record, decode
from .summaries import Summary

# The key that np.savez gives to an array without a name, so that a.npy can be compared with b.npy.
_ONLY_KEY = "arr_0"
_LIKELY_VOIDS = {1: "float8_e4m3fn", 2: "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Contents:
    """A file's arrays by key. A pin also has its record, and its entries by key, summarised ones too."""

    arrays: dict[str, np.ndarray]
    record: Record | None = None
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)


def load(path: str | os.PathLike[str], *, void_dtype: Any = None) -> dict[str, np.ndarray]:
    """A `.npy`, `.npz` or `.safetensors` file, or a pin, as a dict of NumPy arrays in their saved dtypes.

    NumPy saves bfloat16, float8 and int4 as raw bytes, and forgets which they were. `void_dtype` says:
    one dtype, or a list with one for each width. A `.npy` file's key is "arr_0". Pickles are never loaded.
    """
    __tracebackhide__ = True
    contents = read_arrays(Path(path))
    given = void_dtype if isinstance(void_dtype, list | tuple) else [] if void_dtype is None else [void_dtype]
    arrays = with_dtypes(contents.arrays, given, Path(path), "void_dtype={!r}")
    # A pin's leaves may share one read-only array.
    return arrays if contents.record is None else {key: array.copy() for key, array in arrays.items()}


def read_arrays(file: Path) -> Contents:
    """The arrays as they were saved, void ones included."""
    __tracebackhide__ = True
    with reading(file, "Restore it from version control, or save it again.") as (stream, size):
        start = stream.read(9)
        stream.seek(0)
        if start.startswith(npy.MAGIC):
            return Contents({_ONLY_KEY: npy.read_npy(stream, size)})
        if start.startswith(MAGICS):
            return _read_zip(stream, size)
        if start[8:] == b"{":
            return Contents(safetensor.read_safetensors(stream, size))
        if start[0] == 0x80 and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
            raise _pickled("it is a pickle")
        raise Damaged("it is not a .npy, .npz or .safetensors file, or a pin", "Check the path.")


def with_dtypes(
    arrays: Mapping[str, np.ndarray], void_dtypes: Iterable[Any], file: Path, option: str
) -> dict[str, np.ndarray]:
    """Void arrays viewed as the dtype of their width. `option` spells how the user gives one."""
    __tracebackhide__ = True
    dtypes = [_named_dtype(given) for given in void_dtypes]
    by_width = {dtype.itemsize: dtype for dtype in dtypes}
    if len(by_width) < len(set(dtypes)):
        raise PinError("Two of the void dtypes have one width, so an array could be either.")
    typed = dict(arrays)
    for key, array in arrays.items():
        if array.dtype.type is np.void and array.dtype.names is None:
            if array.itemsize not in by_width:
                raise PinError(
                    f"{key!r} in {shown(file)} was saved as raw bytes (void, {array.itemsize} wide). "
                    "NumPy does that to bfloat16, float8 and int4, and does not record which it was. "
                    f"Give the dtype, as in {option.format(_LIKELY_VOIDS.get(array.itemsize, 'NAME'))}."
                )
            typed[key] = array.view(by_width[array.itemsize])
    return typed


def _keyed(record: Record) -> dict[str, Entry]:
    """A pin's entries that hold numbers, by the keys that `load` gives them."""
    entries = {entry.name: entry for entry in record.inputs if entry.is_array or _is_number(entry.value)}
    for entry in record.outputs:
        if entry.is_array or _is_number(entry.value):
            entries[f"{entry.name} after the call" if entry.path[0] == "args" else entry.name] = entry
    return entries


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex) and not np.asarray(value).dtype.hasobject


def _read_zip(stream: IO[bytes], size: int) -> Contents:
    with unpacking(stream, size) as archive:
        # macOS adds its own folder when it zips, and any zip tool may list folders.
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if any(name.endswith(".pkl") for name in names):
            raise _pickled("it is a PyTorch checkpoint, which is a pickle")
        if MANIFEST not in names and not archive.comment.startswith(b"sha256:"):
            arrays = {name.removesuffix(".npy"): member_array(archive, name) for name in names}
            if len(arrays) < len(names):
                raise Damaged("two of its members have one name")
            return Contents(arrays)
    stream.seek(0)
    record = decode(stream.read())
    entries = _keyed(record)
    stored = {key: entry.value for key, entry in entries.items() if not isinstance(entry.value, Summary)}
    return Contents({key: np.asarray(words(value)) for key, value in stored.items()}, record, entries)


def _pickled(cause: str) -> Damaged:
    return Damaged(
        f"{cause}, and pickles are never loaded because they can run code",
        "Where you trust the file, load it yourself and save its arrays as .npz or .safetensors.",
    )


def _named_dtype(given: Any) -> np.dtype:
    __tracebackhide__ = True
    dtype = numeric_dtype(given) if isinstance(given, str) else as_dtype(given)
    if dtype is None:
        raise PinError(f"{given!r} is not a dtype. Give a name such as bfloat16, float8_e4m3fn or int4.")
    return dtype
