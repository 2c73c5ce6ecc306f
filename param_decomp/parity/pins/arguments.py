"""Stored inputs as arguments again: in the generator's own containers, or from the file alone."""

import collections
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.host import Keys
from ..comparison.trees import Leaves, Path, is_array, rebuild
from ..errors import PinError
from ..files.entries import PinEntry, dtype_and_shape
from ..files.summaries import InputSummary
from ..programs.calls import argument_leaves
from ..programs.pytorch.tied import TiedWeights
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport

# Flax NNX gives each of its objects a child that holds no array and only tracks the current trace. The
# second name is that of earlier releases of Flax.
_FLAX_TRACE_KEYS = ("_pytree__state", "_object__state")


def structure_changes(args: tuple[Any, ...], stored: tuple[PinEntry, ...]) -> list[LeafReport]:
    """List each array that the generator has added, dropped, reshaped or retyped."""
    arrays = {path: leaf for path, leaf in argument_leaves(args).items() if is_array(leaf.value)}
    changes = []
    for entry in stored:
        if entry.is_array and entry.path not in arrays:
            changes.append(
                LeafReport.broken(entry.path, entry.name, Finding(Kind.INPUT_GONE, stored=entry.signature))
            )
        elif entry.is_array and (now := _signature(arrays.pop(entry.path).value)) != entry.signature:
            finding = Finding(Kind.INPUT_RETYPED, now=now, stored=entry.signature)
            changes.append(LeafReport.broken(entry.path, entry.name, finding))
    closed = _closed_paths(stored)
    arrays = {path: leaf for path, leaf in arrays.items() if not _is_inside(path, closed)}
    return changes + [
        LeafReport.broken(path, name, Finding(Kind.INPUT_NEW, now=_signature(value)))
        for path, (name, value) in arrays.items()
    ]


def value_changes(entries: tuple[PinEntry, ...], stored: tuple[PinEntry, ...]) -> list[str]:
    """List each leaf that is no array, and that the generator has added, dropped or changed."""
    closed = _closed_paths(stored)

    def values(side: tuple[PinEntry, ...]) -> dict[Path, str]:
        leaves = (x for x in side if not (x.is_array or x.kind in ("list", "dict")))
        # As text, NaN equals itself and 1 differs from 1.0.
        return {
            x.path: repr(x.value) if x.kind in ("python", "dtype") else f"<{x.value}>"
            for x in leaves
            if not _is_inside(x.path, closed)
        }

    then, now, names = values(stored), values(entries), {x.path: x.name for x in (*stored, *entries)}
    return [
        f"{names[path]}: {then.get(path, 'absent')} -> {now.get(path, 'absent')}"
        for path in then | now
        if then.get(path) != now.get(path)
    ]


def restore_arguments(args: tuple[Any, ...], stored: tuple[PinEntry, ...]) -> tuple[Any, ...]:
    """Return `args` with the stored values in its arrays.

    Each array keeps its kind, sharding and weak type.
    """
    entries = {entry.path: entry for entry in stored if entry.is_array}
    made: dict[tuple[int, Path], tuple[Any, Any]] = {}

    def replace(path: Path, like: Any) -> Any:
        entry = entries.get(("args", *path))
        if entry is None or not is_array(like):
            return like
        tie = id(like), entry.same_as or entry.path
        if tie not in made:
            made[tie] = (
                like,
                _convert_like(like, entry.value),
            )  # Holding `like` keeps its id from being reused.
        return made[tie][1]

    return tuple(rebuild(args, replace))


def arguments_from_file(stored: tuple[PinEntry, ...]) -> tuple[Any, ...]:
    """Build the arguments from a pin alone, as nested dicts and lists.

    An `Unstored` stands wherever the file has no value.
    """
    __tracebackhide__ = True
    parents = {entry.path[:-1] for entry in stored}
    entries = [
        entry
        for entry in stored
        if entry.path[-1] not in _FLAX_TRACE_KEYS or entry.kind != "dict" or entry.path in parents
    ]
    numbered = {entry.path[:-1] for entry in entries if isinstance(entry.path[-1], int)}
    named = {entry.path[:-1] for entry in entries if isinstance(entry.path[-1], str)}
    nodes: dict[Path, Any] = {}
    for entry in entries:
        node = nodes[entry.same_as] if entry.same_as else _from_file(entry)
        if entry.kind == "dict" and entry.path in numbered and entry.path in named:
            node = collections.OrderedDict()  # JAX sorts a plain dict's keys, and these have no order.
        nodes[entry.path] = node
        parent = nodes.get(entry.path[:-1])
        if isinstance(parent, list):
            parent.append(node)
        elif parent is not None:
            parent[entry.path[-1]] = node
    return tuple(nodes["args",])


def are_plain(args: tuple[Any, ...], stored: tuple[PinEntry, ...]) -> bool:
    """Return whether `arguments_from_file` gives these arguments back, so that no generator is needed."""
    containers: Leaves = {}
    argument_leaves(args, containers)
    are_simple = all(
        type(x) in (dict, TiedWeights, list, type(None)) for p, (_, x) in containers.items() if p != ("args",)
    )
    return are_simple and not any(
        entry.kind in ("named", "opaque") or isinstance(entry.value, InputSummary) for entry in stored
    )


class Unstored:
    """Stands for an argument that a file cannot hold. It can be ignored or replaced, but not used."""

    def __init__(self, entry: PinEntry) -> None:
        self._entry = entry

    def __repr__(self) -> str:
        return f"<{self._entry.value}, not stored>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        __tracebackhide__ = True
        raise PinError(
            f"The candidate used {self._entry.name} ({self._entry.value}), which a pin cannot store: "
            "it holds arrays, numbers, strings and dtypes. Have the candidate bring its own in place of this."
        )

    def __getattr__(self, name: str) -> NoReturn:
        __tracebackhide__ = True
        # Libraries probe for these to tell arrays and containers from other objects.
        if name.startswith("_") or name in ("shape", "dtype", "aval"):
            raise AttributeError(name)
        self._refuse()

    def __eq__(self, other: object) -> bool:
        __tracebackhide__ = True
        # Quietly answering False would send the candidate down another branch than the reference took.
        return other is self or self._refuse()

    __hash__ = object.__hash__
    __call__ = __bool__ = __getitem__ = __iter__ = __fspath__ = __float__ = __index__ = _refuse


def _closed_paths(stored: tuple[PinEntry, ...]) -> set[Path]:
    """Release 0.1.0 did not look inside a deque, so its pins leave what is there to the generator."""
    return {entry.path for entry in stored if entry.kind == "opaque" and entry.value in ("deque", "UserList")}


def _is_inside(path: Path, roots: set[Path]) -> bool:
    return not roots.isdisjoint(path[:n] for n in range(len(path) + 1))


def _signature(array: Any) -> str:
    dtype, shape = dtype_and_shape(array)
    return f"{dtype}{list(shape)}"


def _convert_like(like: Any, value: np.ndarray | Keys) -> Any:
    if isinstance(like, jax.Array):
        array = _to_jax(value, jax.typeof(like).weak_type)
        return jax.device_put(array, like.sharding) if like.committed else array
    assert isinstance(value, np.ndarray)
    if isinstance(like, np.generic):
        return value[()]
    # A string's width is no part of its identity, and the stored one may be the wider.
    copy = np.empty_like(like, dtype=value.dtype if value.dtype.kind in "US" else like.dtype)
    copy[...] = value
    return copy


def _from_file(entry: PinEntry) -> Any:
    __tracebackhide__ = True
    if entry.kind in ("list", "dict"):
        return [] if entry.kind == "list" else {}
    if entry.kind in ("named", "opaque"):
        return Unstored(entry)
    if entry.kind == "jax" or isinstance(entry.value, Keys):
        try:
            return _to_jax(entry.value, entry.weak)
        except (TypeError, ValueError) as error:
            raise PinError(
                f"This version of JAX cannot make {entry.name}, {entry.signature}: {error}"
            ) from None
    if entry.is_array:
        return entry.value[()] if entry.kind == "numpy scalar" else entry.value.copy()
    return entry.value


def _to_jax(value: np.ndarray | Keys, weak: bool) -> Any:
    if isinstance(value, Keys):
        return jax.random.wrap_key_data(_to_jax(value.data, weak=False), impl=value.impl)
    if weak:
        # No public function sets the weak type, but an update keeps that of the array it updates.
        zero = jnp.asarray(np.zeros((), value.dtype).item())
        if zero.dtype == value.dtype:
            return jnp.broadcast_to(zero, value.shape).at[...].set(value)
    return jax.device_put(value.copy())  # JAX may share a NumPy array's memory.
