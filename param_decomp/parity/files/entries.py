"""The nodes of a pin's inputs and outputs, as host values that a file can hold."""

import dataclasses
import enum
import functools
import os
from typing import Any, Literal

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from ..comparison.host import Keys, Unreadable, to_host
from ..comparison.pairs import dtype_name
from ..comparison.trees import SEQUENCES, Leaf, Leaves, Path, is_array, open_node
from ..errors import PinError
from .summaries import summarise

EntryKind = Literal["jax", "numpy", "numpy scalar", "python", "dtype", "named", "opaque", "list", "dict"]
ARRAY_KINDS = ("jax", "numpy", "numpy scalar")
# The most keys on a leaf's path. An optimiser's state around a deep model needs about 12.
NESTING = 100
_JNP_TYPE = type(jnp.float32)
_PLAIN: tuple[type, ...] = (bool, int, float, complex, bytes)
_IMMUTABLE = (jax.sharding.Mesh, jax.sharding.Sharding, jax.sharding.PartitionSpec, os.PathLike, range, slice)


@dataclasses.dataclass(frozen=True)
class PinEntry:
    """One node. By `kind`, `value` is:

    - an array: its host array, `Keys` or `InputSummary`; `same_as` is an earlier path to the same object
    - "python" or "dtype": the value itself
    - "named" (a function, class or enum member) or "opaque" (any other object): what to call it
    - "list" or "dict": None, and the children follow
    """

    path: Path
    name: str
    kind: EntryKind
    value: Any = None
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False
    same_as: Path | None = None

    @property
    def is_array(self) -> bool:
        """Return whether this is an array of any kind."""
        return self.kind in ARRAY_KINDS

    @property
    def signature(self) -> str:
        """Return an array's dtype and shape, which with its path are its identity."""
        return f"{self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True, eq=False)
class Named:
    """Stands for a function, class or enum member among the outputs, and equals any of that name."""

    name: str

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, Named) else name_of(other))

    def __repr__(self) -> str:
        return self.name


def input_entries(args: tuple[Any, ...], *, store: bool = True) -> tuple[PinEntry, ...]:
    """Return an entry for every container and leaf of the arguments, parents first.

    Unless `store`, arrays are summarised.
    """
    __tracebackhide__ = True
    entries: list[PinEntry] = []
    seen: dict[int, tuple[Any, PinEntry]] = {}

    def visit(node: Any, path: Path, name: str) -> None:
        __tracebackhide__ = True
        _require_shallow(path, name)
        if node is not None and (opened := open_node(node)) is not None:
            keys = [key for key, _, _ in opened.children]
            is_list = keys == list(range(len(keys))) and not hasattr(node, "keys")
            is_list &= bool(keys) or isinstance(node, SEQUENCES)
            entries.append(PinEntry(path, name, "list" if is_list else "dict"))
            for key, spelling, child in opened.children:
                visit(child, (*path, key), name + spelling)
        elif not is_array(node):
            entry = _plain_entry(path, name, node)
            # A pin is committed and shared, so it holds no path of the machine that wrote it.
            is_private = isinstance(entry.value, str) and len(entry.value) > 1 and os.path.isabs(entry.value)
            entries.append(PinEntry(path, name, "opaque", "absolute path") if is_private else entry)
        elif id(node) in seen:
            first = seen[id(node)][1]
            entries.append(dataclasses.replace(first, path=path, name=name, same_as=first.path))
        else:
            entry = _array_entry(path, name, node)
            entries.append(
                entry if store else dataclasses.replace(entry, value=summarise(raw_array(entry.value)))
            )
            if not isinstance(node, np.generic):
                seen[id(node)] = node, entries[-1]  # Holding the node keeps its id from being reused.

    visit(args, ("args",), "args")
    return tuple(entries)


def output_entries(leaves: Leaves) -> tuple[PinEntry, ...]:
    """Return an entry for each leaf that a reference returned, mutated or differentiated to."""
    __tracebackhide__ = True
    entries = []
    for path, (name, value) in leaves.items():
        _require_shallow(path, name)
        host = _on_host(name, value)
        if isinstance(host, np.ndarray | Keys):
            entries.append(dataclasses.replace(_array_entry(path, name, host), kind="numpy"))
        elif (entry := _plain_entry(path, name, value)).kind != "opaque":
            entries.append(entry)
        else:
            raise PinError(
                f"{name} is of type {entry.value}, which a pin cannot store. "
                "Return its arrays, or register it as a pytree."
            )
    return tuple(entries)


def as_leaves(entries: tuple[PinEntry, ...]) -> Leaves:
    """Return the entries that are not containers, as the comparison takes them."""
    leaves: Leaves = {}
    for entry in entries:
        if entry.kind not in ("list", "dict"):
            value = Named(entry.value) if entry.kind in ("named", "opaque") else entry.value
            leaves[entry.path] = Leaf(entry.name, value)
    return leaves


def dtype_and_shape(array: Any) -> tuple[str, tuple[int, ...]]:
    """Return the dtype's name and the shape, read without touching the values."""
    if isinstance(array, Keys):
        return f"key<{array.impl}>", array.data.shape[:-1]
    if not isinstance(array.dtype, np.dtype):
        return f"key<{jax.random.key_impl(array)}>", array.shape
    return dtype_name(array.dtype), array.shape


def raw_array(value: np.ndarray | Keys) -> np.ndarray:
    """Return a host array as it is, and typed keys as their raw integers."""
    return value.data if isinstance(value, Keys) else value


def name_of(value: object) -> str | None:
    """Return the name of a function, class or enum member, without its module; None for anything else."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else None


def is_stateless(value: object) -> bool:
    """Return whether a leaf is an array, which gets copied, or a value that no call can change."""
    return is_array(value) or _plain_entry((), "", value).kind != "opaque" or isinstance(value, _IMMUTABLE)


def extended_dtype(name: str) -> np.dtype | None:
    """Return the dtype of this name among those of ml_dtypes, which `.npy` cannot name."""
    kind = getattr(ml_dtypes, name, None)
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def numeric_dtype(name: str) -> np.dtype | None:
    """Return the boolean, integer, float or complex dtype of this name."""
    dtype = extended_dtype(name)
    return as_dtype(np.sctypeDict.get(name)) if dtype is None else dtype


def as_dtype(value: object) -> np.dtype | None:
    """Return the numeric dtype that `np.float32`, `jnp.bfloat16` or a dtype itself means; else None."""
    if isinstance(value, type) and (issubclass(value, np.generic) or type(value) is _JNP_TYPE):
        try:
            value = np.dtype(value)
        except TypeError:  # An abstract type, such as np.floating.
            return None
    if isinstance(value, np.dtype) and (value.kind in "biufc" or extended_dtype(value.name) is not None):
        return value
    return None


def _is_storable(dtype: np.dtype) -> bool:
    """Return whether an array of this dtype comes back from a pin as it went in."""
    if dtype.hasobject or extended_dtype(dtype.name) is not None:
        return not dtype.hasobject
    try:
        return bool(npy_format.descr_to_dtype(npy_format.dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False


def _array_entry(path: Path, name: str, array: Any) -> PinEntry:
    __tracebackhide__ = True
    host = _on_host(name, array)
    dtype = raw_array(host).dtype
    if not _is_storable(dtype):
        raise PinError(f"{name} has the dtype {dtype}, which a pin cannot store. Use arrays of plain dtypes.")
    is_jax = isinstance(array, jax.Array)
    kind: EntryKind = "jax" if is_jax else "numpy scalar" if isinstance(array, np.generic) else "numpy"
    return PinEntry(
        path, name, kind, host, *dtype_and_shape(host), weak=is_jax and jax.typeof(array).weak_type
    )


def _plain_entry(path: Path, name: str, value: Any) -> PinEntry:
    if value is None:
        return PinEntry(path, name, "python")
    if isinstance(value, str):
        return PinEntry(path, name, "python", str.__str__(value))
    for plain in _PLAIN:
        if isinstance(value, plain):
            return PinEntry(path, name, "python", plain(value))
    if (dtype := as_dtype(value)) is not None:
        return PinEntry(path, name, "dtype", dtype)
    if (called := name_of(value)) is not None:
        return PinEntry(path, name, "named", called)
    return PinEntry(path, name, "opaque", type(value).__name__)


def _on_host(name: str, value: Any) -> Any:
    __tracebackhide__ = True
    try:
        return to_host(value)
    except Unreadable as error:
        raise PinError(f"{name} cannot be pinned: it {error}.") from None


def _require_shallow(path: Path, name: str) -> None:
    __tracebackhide__ = True
    if len(path) > NESTING:
        raise PinError(f"{name[:60]}... contains itself, or is nested past the limit of {NESTING} levels.")
