"""The JSON form of the types in this package. msgspec derives it from their fields, and validates by them.

JSON differs from the types in two ways. It has no infinity, so null stands for an unbounded share. And each
point of a `Divergence`'s growth, a pair in Python, is an object with a label and a ratio.
"""

import math
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def to_json_value(value: object) -> Any:
    """Convert a value to the dicts, lists, strings and numbers that `json.dumps` takes."""
    # The hook sees only what msgspec does not know, which here is NumPy's scalars.
    return _write(msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item()))


def from_json_value(kind: type[T], value: Any) -> T:
    """Undo `to_json_value`. Unknown keys are ignored, and a misfit raises `msgspec.ValidationError`."""
    return msgspec.convert(_read(value), kind)


def _write(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _write(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if key == "growth":
            return [{"label": label, "ratio": _write(ratio)} for label, ratio in value]
        return [_write(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _read(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _read(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_entry(item, key) for item in value]
    return math.inf if value is None and key in ("used", "ratio") else value


def _read_entry(item: Any, key: str) -> Any:
    """Read one item of the list that stands under `key`."""
    entry = _read(item)
    if key == "growth" and isinstance(entry, dict):
        return entry.get("label"), entry.get("ratio")
    if key == "leaves" and isinstance(entry, dict):
        return {"path": (), **entry}  # Release 0.1.0 wrote no paths.
    return entry
