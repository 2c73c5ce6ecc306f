"""An `Entry` as a JSON object of the manifest, and back. docs/pins.md specifies the fields."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import numpy as np

from ..comparison.host import Keys
from ..comparison.trees import Path
from .dtypes import numeric_dtype
from .entries import ARRAY_KINDS, Entry, Kind, identity_of, words
from .limits import NESTING, Damaged
from .summaries import PROJECTIONS, Summary

T = TypeVar("T")
_MOST_AXES = 64  # NumPy's own limit.
_SPELLED: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "bytes": bytes.fromhex}


def entry_to_json(entry: Entry, store: Callable[[np.ndarray], str]) -> dict[str, Any]:
    """`store` takes an array and returns the name of the member that holds it."""
    fields: dict[str, Any] = {"path": entry.path, "name": entry.name, "kind": entry.kind}
    if not entry.is_array:
        return fields if entry.kind in ("list", "dict") else fields | {"value": _spelled(entry.value)}
    fields |= {"dtype": entry.dtype, "shape": entry.shape}
    if entry.weak:
        fields["weak"] = True
    if entry.same_as is not None:
        fields["same_as"] = entry.same_as
    if isinstance(entry.value, Summary):
        return fields | {"summary": dataclasses.asdict(entry.value)}
    return fields | {"member": store(words(entry.value))}


def entry_from_json(fields: Any, fetch: Callable[[str, str], np.ndarray]) -> Entry:
    """`fetch` takes a member's name and the name of its dtype, and returns the array."""
    path, name, kind = _path(field(fields, "path", list)), field(fields, "name", str), fields.get("kind")
    if kind not in get_args(Kind):
        raise Damaged(f"its manifest gives {name} an unknown kind")
    if kind in ("list", "dict"):
        return Entry(path, name, kind)
    if kind not in ARRAY_KINDS:
        return Entry(path, name, kind, _plain(kind, fields))
    dtype, shape = field(fields, "dtype", str), tuple(field(fields, "shape", list))
    if any(type(side) is not int or side < 0 for side in shape) or len(shape) > _MOST_AXES:
        raise Damaged(f"its manifest gives {name} an invalid shape")
    same_as = _path(field(fields, "same_as", list)) if "same_as" in fields else None
    entry = Entry(path, name, kind, None, dtype, shape, fields.get("weak") is True, same_as)
    if "summary" in fields:
        return dataclasses.replace(entry, value=_summary(field(fields, "summary", dict)))
    array = fetch(field(fields, "member", str), dtype)
    is_keys = dtype.startswith("key<") and array.dtype == np.uint32 and array.ndim > 0
    value = Keys(array, dtype[4:-1]) if is_keys else array
    if identity_of(value) != (dtype, shape):
        raise Damaged(f"{name} is not the {entry.signature} that its manifest promises")
    return dataclasses.replace(entry, value=value)


def field(fields: Any, key: str, kind: type[T]) -> T:
    """A field that must be there, and of this type."""
    value = fields.get(key) if isinstance(fields, dict) else None
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise Damaged(f"its manifest lacks a valid {key!r}")
    return value


def _path(keys: list[Any]) -> Path:
    if len(keys) > NESTING:
        raise Damaged(f"a leaf is nested past the limit of {NESTING} levels")
    if not keys or any(type(key) not in (str, int) for key in keys):
        raise Damaged("its manifest holds an invalid path")
    return tuple(keys)


def _spelled(value: Any) -> Any:
    """JSON has no complex number, bytes, NaN or infinity, so those are spelled out under their type."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {type(value).__name__: repr(value)}
    return value


def _plain(kind: str, fields: dict[str, Any]) -> Any:
    if kind in ("named", "opaque"):
        return field(fields, "value", str)
    try:
        value = fields["value"]
        if kind == "dtype":
            if (dtype := numeric_dtype(value)) is not None:
                return dtype
        elif isinstance(value, dict):
            ((spelling, text),) = value.items()
            return _SPELLED[spelling](text)
        elif not isinstance(value, list):
            return value
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise Damaged("its manifest lacks a valid 'value'")


def _summary(fields: dict[str, Any]) -> Summary:
    peak, norm = field(fields, "peak", float), field(fields, "norm", float)
    projections = field(fields, "projections", list)
    are_finite = all(type(number) is float and math.isfinite(number) for number in (peak, norm, *projections))
    if not are_finite or len(projections) not in (0, PROJECTIONS):
        raise Damaged("its manifest holds an invalid summary")
    return Summary(
        field(fields, "digest", str), field(fields, "special", str), peak, norm, tuple(projections)
    )
