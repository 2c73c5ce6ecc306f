"""Opening a pin whose generator has moved to another tree, given the conversion from the old one.

The old classes may be gone. So the conversion takes the stored inputs as nested dicts and lists, and what
it returns as such is put into the generator's own containers.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.host import to_host
from ..comparison.likeness import plain_path
from ..comparison.trees import Leaves, Path, flatten, is_array, rebuild
from ..files.drift import input_drift
from ..files.entries import PinEntry, input_entries, numeric_dtype
from ..files.pin_format import PinRecord
from ..programs.calls import Function
from ..programs.conversion import call_convert
from ..programs.copies import fresh
from ..programs.rearrangement import Convert, find_rearrangement
from ..reports.report import LeafReport, Report
from .arguments import arguments_from_file, structure_changes

_PLAIN = (dict, collections.OrderedDict, list, tuple, type(None))


@dataclasses.dataclass(frozen=True)
class OldInputs:
    """A pin's inputs, and how `convert(*args)` differs from what the generator gives now.

    `drift` is that of inputs which were not stored, and were taken back out of the generator's.
    """

    args: tuple[Any, ...]
    convert: Convert
    drift: Report | None
    misfits: list[LeafReport]
    other_values: list[LeafReport]


def old_inputs(record: PinRecord, present: tuple[Any, ...], convert: Function) -> OldInputs | None:
    """Returns None if the inputs are not stored, and the `present` ones are not those converted."""
    __tracebackhide__ = True
    into_present, now = _into_containers_of(present, convert), input_entries(present)
    entries = record.inputs if record.has_inputs else _taken_back(record.inputs, now, into_present)
    drift = input_drift(entries, record.inputs) if entries and not record.has_inputs else None
    if entries is None or (drift is not None and drift.bad_leaves):
        return None
    args = arguments_from_file(entries)
    converted = into_present(*fresh(args))
    changed = input_drift(now, made := input_entries(converted))
    misfits = structure_changes(present, made)
    return OldInputs(args, into_present, drift, misfits, [] if changed is None else changed.bad_leaves)


def placed_like(like: Any, value: Any) -> Any:
    """Make an array a JAX array, on the same devices, where the generator's is one."""
    if not isinstance(like, jax.Array):
        return value
    if like.committed:
        return jax.device_put(value, like.sharding)
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _into_containers_of(present: tuple[Any, ...], convert: Function) -> Convert:
    def into_present(*args: Any) -> tuple[Any, ...]:
        __tracebackhide__ = True
        try:
            converted = call_convert(convert, *args)
        except Exception as error:  # It is the user's code, and may have been written for the old classes.
            error.add_note(
                "The generator has moved on, so convert takes the pin's stored inputs, with dicts and lists "
                "in place of their classes. `parity show` lists them. It may return dicts and lists too."
            )
            raise
        return tuple(map(_pour, converted, present)) if len(converted) == len(present) else converted

    return into_present


def _pour(converted: Any, present: Any) -> Any:
    """Give plain containers the generator's classes and settings, if they hold the arrays that those do."""
    containers: Leaves = {}
    ours, theirs = _arrays(flatten(converted, containers=containers)), _arrays(flatten(present))
    is_plain = all(type(node) in _PLAIN for _, node in containers.values())
    if not is_plain or {p: x.shape for p, x in ours.items()} != {p: x.shape for p, x in theirs.items()}:
        return converted
    return rebuild(present, lambda path, x: placed_like(x, ours[plain_path(path)]) if is_array(x) else x)


def _arrays(leaves: Leaves) -> dict[Path, Any]:
    return {plain_path(path): value for path, (_, value) in leaves.items() if is_array(value)}


def _taken_back(
    stored: tuple[PinEntry, ...], now: tuple[PinEntry, ...], convert: Convert
) -> tuple[PinEntry, ...] | None:
    """Undo a conversion on the generator's arrays, for a pin that has only summaries of the old ones."""
    present = {entry.path: entry for entry in now if entry.is_array}
    values: dict[Path, Any] = {}
    for entry in (entry for entry in stored if entry.is_array):
        if entry.path in present and present[entry.path].signature == entry.signature:
            values[entry.path] = present[entry.path].value
        elif (dtype := numeric_dtype(entry.dtype)) is not None:
            values[entry.path] = np.zeros(entry.shape, dtype)
        else:
            return None

    def entries() -> tuple[PinEntry, ...]:
        return tuple(dataclasses.replace(x, value=values[x.path]) if x.is_array else x for x in stored)

    for bundle in dict.fromkeys(find_rearrangement(convert, arguments_from_file(entries())).bundles.values()):
        fits = all(p in present and present[p].shape == shape for p, shape in bundle.converted.items())
        if fits and bundle.is_complete:
            undone = bundle.undo([present[path].value for path in bundle.converted]) or {}
            values |= {path: to_host(value) for path, value in undone.items()}
    return entries()
