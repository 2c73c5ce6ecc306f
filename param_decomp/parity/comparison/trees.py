"""Taking trees apart and putting them together: pytrees, and the plain containers that JAX sees as leaves."""

import array
import collections
import copy
import dataclasses
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

Path = tuple[str | int, ...]
"""A leaf's identity. Dict keys and attribute names are alike, so a dict can be compared with a class."""


class Leaf(NamedTuple):
    """A value, and its path as people write it."""

    name: str
    value: Any


Leaves = dict[Path, Leaf]
Masks = Mapping[Path, np.ndarray]
"""The masks of `where=`. Each holds for the leaves at or under its path."""


class OpenNode(NamedTuple):
    """One level of a container: (key, its spelling, child) for each child, and how to rebuild it."""

    children: list[tuple[str | int, str, Any]]
    close: Callable[[list[Any]], Any]


# Each level costs `rebuild` two of Python's 1,000 frames, and the test runner and JAX's tracing need the
# rest. An optimiser's state around a deep model has about 12 levels.
MAX_DEPTH = 256
_TOO_DEEP = (
    f"The tree contains itself, or is nested too deeply to walk (the limit is {MAX_DEPTH} levels). "
    "Hold a long chain of values in a list."
)

_ATOMS = (np.ndarray, np.generic, jax.Array, float, int, complex, str, bytes)
SEQUENCES = (list, tuple, collections.deque, collections.UserList)
MUTABLE_LEAVES = (set, bytearray, array.array)
"""Containers that count as one leaf, which is copied whole and compared with `==`."""
# A shallow copy of one of these can be given other children without touching the original.
_REFILLABLE = (
    dict,
    list,
    collections.deque,
    collections.UserList,
    collections.UserDict,
    collections.ChainMap,
)


def is_array(value: object) -> bool:
    """Return whether this is a NumPy or JAX array, a tracer, or typed keys. Python scalars are not."""
    return isinstance(value, np.ndarray | np.generic | jax.Array)


def is_tensor(value: object) -> bool:
    """Return whether this is a PyTorch tensor. There can be none unless the user has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def signature(value: Any) -> str:
    """Format an array's dtype and shape for a message, such as "float32[2, 3]"."""
    return f"{value.dtype}{list(value.shape)}"


def flatten(tree: Any, path: Path = (), name: str = "", containers: Leaves | None = None) -> Leaves:
    """Return every leaf under `tree`, whose own path is `path`. Containers go into `containers`, if given."""
    __tracebackhide__ = True
    leaves: Leaves = {}
    try:
        _gather(tree, path, name, leaves, containers)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return leaves


# Not nested in `flatten`: a recursive closure is a reference cycle, and would keep every array alive until
# the garbage collector next runs.
def _gather(node: Any, path: Path, name: str, leaves: Leaves, containers: Leaves | None) -> None:
    opened = open_node(node)
    if opened is None:
        leaves[path] = Leaf(name, node)
        return
    if len(path) > MAX_DEPTH:
        raise RecursionError
    if containers is not None:
        containers[path] = Leaf(name, node)
    for key, spelling, child in opened.children:
        _gather(child, (*path, key), name + spelling, leaves, containers)


def rebuild(tree: Any, replace: Callable[[Path, Any], Any]) -> Any:
    """Copy the containers of a tree, with `replace(path, leaf)` in place of each leaf.

    A Flax NNX variable or module that stands at several paths is rebuilt once, at the first, and so stays
    tied. Other containers have value semantics, as in JAX.
    """
    __tracebackhide__ = True
    try:
        return _rebuild_node(tree, (), replace, {})
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _rebuild_node(node: Any, path: Path, replace: Callable[[Path, Any], Any], tied: dict[int, Any]) -> Any:
    if id(node) in tied:
        return tied[id(node)][1]
    opened = open_node(node)
    if opened is None:
        return replace(path, node)
    if len(path) > MAX_DEPTH:
        raise RecursionError
    built = opened.close(
        [_rebuild_node(child, (*path, key), replace, tied) for key, _, child in opened.children]
    )
    if _is_nnx(node) or isinstance(node, jax.Ref):
        tied[id(node)] = node, built  # Holding the node keeps its id from being reused.
    return built


def open_node(node: Any) -> OpenNode | None:
    """Return the children of a container; None for a leaf."""
    kind = type(node)
    if kind is dict:
        return OpenNode(_entries(node), lambda new: dict(zip(node, new, strict=True)))
    if kind is list or kind is tuple:
        return OpenNode(_items(enumerate(node)), kind)
    if kind is collections.defaultdict:  # JAX would sort its keys, which need not have an order.
        return _open_unregistered(node)
    if isinstance(node, jax.Ref):
        return OpenNode([("value", "[...]", node[...])], lambda new: jax.new_ref(*new))
    if isinstance(node, _ATOMS):
        return None
    treedef: Any
    keyed, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if treedef.node_data() is not None:
        children = [(*_jax_key(key), child) for (key,), child in keyed]
        if len({key for key, _, _ in children}) < len(children):  # Children with one path would be one leaf.
            children = _items(enumerate(child for _, child in keyed))
        return OpenNode(children, treedef.unflatten)
    return _open_unregistered(node)


def static_data(node: Any) -> tuple[type, Any] | None:
    """Return the type and auxiliary data of a container that JAX knows; None for anything else."""
    treedef: Any = jax.tree.structure(node, is_leaf=lambda other: other is not node)
    return treedef.node_data()  # type: ignore[no-any-return]


def _open_unregistered(node: Any) -> OpenNode | None:
    if _is_nnx(node):
        nnx = sys.modules["flax.nnx"]
        graph, state = nnx.split(node)
        return OpenNode([("state", "", state)], lambda new: nnx.merge(graph, *new))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return _attributes(node, [f.name for f in dataclasses.fields(node) if hasattr(node, f.name)])
    if isinstance(node, types.SimpleNamespace):
        return _attributes(node, list(vars(node)))
    if isinstance(node, Mapping):
        return OpenNode(_entries(node), lambda new: _refill(node, list(node), new))
    if isinstance(node, SEQUENCES):
        return OpenNode(_items(enumerate(node)), lambda new: _refill(node, range(len(node)), new))
    return None


def _attributes(node: Any, names: list[str]) -> OpenNode:
    def close(new: list[Any]) -> Any:
        frozen = getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
        if frozen and all(value is getattr(node, name) for name, value in zip(names, new, strict=True)):
            return node  # A config keeps its identity, which jit may have cached on.
        built = copy.copy(node)
        for name, value in zip(names, new, strict=True):
            object.__setattr__(built, name, value)
        return built

    return OpenNode([(name, f".{name}", getattr(node, name)) for name in names], close)


def _refill(node: Any, keys: Iterable[Any], new: list[Any]) -> Any:
    pairs = dict(zip(keys, new, strict=True))
    if not isinstance(node, _REFILLABLE):
        if all(node[key] is value for key, value in pairs.items()):
            return node
        return type(node)(new if isinstance(node, tuple) else pairs)
    built = copy.copy(node)
    for key, value in pairs.items():
        built[key] = value
    return built


def _items(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[str | int, str, Any]]:
    return [(_plain_key(key), f"[{key!r}]", child) for key, child in pairs]


def _entries(mapping: Mapping[Any, Any]) -> list[tuple[str | int, str, Any]]:
    """Return a mapping's children.

    Keys that have the same `repr` are numbered, or their values would share one path.
    """
    children = _items(mapping.items())
    taken = {key for key, _, _ in children}
    if len(taken) == len(children):
        return children
    # Two sides may insert their keys in different orders, so what the keys hold decides first.
    traits = [(type(key).__qualname__, repr(object.__getstate__(key))) for key in mapping]
    counts: collections.Counter[str | int] = collections.Counter()
    for index in sorted(range(len(children)), key=traits.__getitem__):
        key, spelling, child = children[index]
        counts[key] += 1
        if counts[key] > 1:
            while f"{key} #{counts[key]}" in taken:
                counts[key] += 1
            children[index] = f"{key} #{counts[key]}", f"{spelling[:-1]} #{counts[key]}]", child
    return children


def _plain_key(key: object) -> str | int:
    if type(key) is str or type(key) is int:
        return key
    if isinstance(key, str):
        return str.__str__(key)
    return int(key) if isinstance(key, int | np.integer) else f"<{key!r}>"


def _jax_key(key: Any) -> tuple[str | int, str]:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return key.name, f".{key.name}"
    raw = key.idx if isinstance(key, jax.tree_util.SequenceKey) else getattr(key, "key", key)
    return _plain_key(raw), f"[{raw!r}]"


def _is_nnx(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Variable, nnx.Module, nnx.Object))
