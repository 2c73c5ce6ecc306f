"""`fresh`: a copy of a tree on new buffers."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
import types
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.trees import MUTABLE_LEAVES, SEQUENCES, Leaves, Path, flatten, is_array, is_tensor, rebuild
from ..errors import DonationError

Tree = TypeVar("Tree")

# A tensor keeps its strides by taking its whole storage along. Past this many unused bytes, which take
# about 10 ms to copy, it is a batch cut from a data set, and only its own elements are copied.
_MOST_UNUSED = 1 << 24
# An object that cannot be copied may lead to all the rest of a program, so the search for its arrays ends
# at this depth and after this many objects. A PyTorch model of 100 layers needs about 12 and 20,000.
_DEEPEST, _MOST_SEARCHED = 24, 50_000
# A checksum reads about 1 GB a second. A larger array in such an object is watched for replacement alone.
_MOST_SUMMED = 1 << 26


def fresh(tree: Tree) -> Tree:
    """Copy a tree to new buffers, which are safe to donate or mutate.

    Each array keeps its kind, sharding and weak type.

    Leaves that shared a buffer share one in the copy, so that a step which cannot take them still fails.
    Tied Flax NNX weights stay tied. A PyTorch tensor keeps its strides, `requires_grad` and `.grad`.
    Sets, bytearrays and `array.array`s are copied too, and other leaves pass through.
    """
    __tracebackhide__ = True
    return cast(Tree, fresh_named(tree, ""))


def fresh_named(tree: Any, name: str) -> Any:
    """Copy a tree as `fresh` does, and call it `name` in any error."""
    __tracebackhide__ = True
    originals: dict[Hashable, Any] = {}
    buffers: dict[Path, Hashable] = {}
    deleted: list[Path] = []
    leaves = flatten(tree, name=name)
    for path, (_, leaf) in leaves.items():
        if not isinstance(leaf, np.ndarray | jax.Array) or isinstance(leaf, jax.core.Tracer):
            continue
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            deleted.append(path)
        else:
            buffers[path] = _buffer(leaf)
            originals[buffers[path]] = leaf
    if deleted:
        raise DonationError(
            f"Already deleted: {', '.join(leaves[path].name or 'the array' for path in deleted)}. "
            "An earlier step donated the buffer. Build the state anew for each test, "
            "or give the step parity.fresh(state)."
        )
    copies = dict(zip(originals, _copy_arrays(list(originals.values())), strict=True))
    others = _copy_tensors({id(leaf): leaf for _, leaf in leaves.values() if is_tensor(leaf)})
    others |= {id(leaf): copy.copy(leaf) for _, leaf in leaves.values() if isinstance(leaf, MUTABLE_LEAVES)}
    return rebuild(
        tree, lambda path, leaf: copies[buffers[path]] if path in buffers else others.get(id(leaf), leaf)
    )


def is_copied(leaf: object) -> bool:
    """Return whether `fresh` gives a new one of this leaf."""
    return is_array(leaf) or is_tensor(leaf) or isinstance(leaf, MUTABLE_LEAVES)


@contextlib.contextmanager
def guard_uncopied(leaves: Leaves, containers: Leaves) -> Iterator[None]:
    """Raise `TypeError` on leaving the context if an array has changed where no comparison would see it.

    That is inside an object that is not a container, or in an attribute of a dataclass that is not among its
    children. `leaves` and `containers` come from one call of `flatten`.
    """
    __tracebackhide__ = True
    nodes = containers | leaves
    hidden = [(name, owner, owner) for name, owner in leaves.values() if not is_copied(owner)]
    for path, (name, owner) in containers.items():
        if dataclasses.is_dataclass(owner):
            attributes = getattr(owner, "__dict__", {})
            extra = {k: v for k, v in attributes.items() if not _is_child(path, k, nodes)}
            if extra:
                hidden.append((name, owner, types.SimpleNamespace(**extra)))
    seen: dict[int, bool] = {}
    watched = [
        (owner, holder) for name, owner, node in hidden for holder in _find_array_holders(node, name, seen)
    ]
    yield
    nodes_after = functools.cache(lambda: _current_nodes(containers))
    for owner, holder in watched:
        now = _members(holder.node)
        for key, (value, stamp) in holder.members.items():
            if now.get(key) is value and _write_stamp(value) == stamp:
                continue
            # A pytree may give its children keys that are unlike the attributes that hold them. The change
            # is compared if the new value stands at a path where the old one stood.
            paths = [path for path, node in nodes.items() if node.value is value]
            if not any(nodes_after().get(path) is now.get(key) for path in paths):
                raise TypeError(
                    f"The function changed {holder.name}{_format_key(holder.node, key)}, inside a "
                    f"{type(owner).__name__} that can be neither copied nor compared. Make it a field of a "
                    "dataclass or register it as a pytree, or return the new value."
                )


def _is_child(path: Path, attribute: str, nodes: Leaves) -> bool:
    """Return whether the container at `path` has a child of this name.

    `nnx.List` keeps its child 0 as "0".
    """
    return (*path, attribute) in nodes or (attribute.isdecimal() and (*path, int(attribute)) in nodes)


def _current_nodes(containers: Leaves) -> dict[Path, Any]:
    """Flatten the outermost of `containers` again, and return every container and leaf by its path."""
    nodes: Leaves = {}
    if containers:
        root = min(containers, key=len)
        nodes |= flatten(containers[root].value, root, containers=nodes)
    return {path: node.value for path, node in nodes.items()}


class _ArrayHolder(NamedTuple):
    """An object, and those of its members that are or lead to arrays, each with its `_write_stamp`."""

    name: str
    node: Any
    members: dict[Any, tuple[Any, int | None]]


def _find_array_holders(node: Any, name: str, seen: dict[int, bool], depth: int = 0) -> list[_ArrayHolder]:
    """Find the objects under `node` that hold an array, directly or not.

    `seen` tells by id whether an object that was already searched does.
    """
    if id(node) in seen or depth > _DEEPEST or len(seen) > _MOST_SEARCHED:
        return []
    seen[id(node)] = False
    below, held = [], {}
    for key, value in _members(node).items():
        if value is None or isinstance(value, str | int | float):
            continue
        if not (is_array(value) or is_tensor(value)):
            below += _find_array_holders(value, name + _format_key(node, key), seen, depth + 1)
            if not seen.get(id(value)):
                continue
        held[key] = value, _write_stamp(value)
    seen[id(node)] = bool(held)
    return [_ArrayHolder(name, node, held), *below] if held else []


def _members(node: Any) -> dict[Any, Any]:
    """Return a container's items, or an object's attributes, those in slots too."""
    if isinstance(node, dict):
        return node
    if isinstance(node, SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, type | types.ModuleType):
        return {}
    state: Any = object.__getstate__(node)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def _format_key(node: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(node, (dict, *SEQUENCES)) else f".{key}"


def _write_stamp(value: Any) -> int | None:
    """Return a number that changes when an array is written to."""
    if is_tensor(value):
        return None if value.is_inference() else int(value._version)
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _MOST_SUMMED:
        return zlib.crc32(np.asarray(value).tobytes())
    return None


def _buffer(array: np.ndarray | jax.Array) -> Hashable:
    """Return a key that is equal for arrays that are the same view of the same buffer."""
    if not array.size:
        return id(array)
    if isinstance(array, np.ndarray):
        layout: tuple[Any, ...] = array.shape, array.strides, array.dtype, type(array)
        return array.__array_interface__["data"][0], layout
    return pointers(array) or id(array), jax.typeof(array), array.sharding


def pointers(array: jax.Array) -> tuple[int, ...]:
    """Return the address of each of an array's shards, or nothing if its device does not say."""
    # Asking a pending array for its pointer waits with the GIL held, which a host callback may need.
    array.block_until_ready()
    is_whole = len(array.sharding.device_set) == 1
    shards = [array] if is_whole else [shard.data for shard in array.addressable_shards]
    try:
        return tuple(shard.unsafe_buffer_pointer() for shard in shards)
    except (jax.errors.JaxRuntimeError, NotImplementedError):
        return ()


def _copy_arrays(arrays: list[Any]) -> list[Any]:
    simple = [
        isinstance(x, jax.Array) and len(x.sharding.device_set) == 1 and isinstance(x.dtype, np.dtype)
        for x in arrays
    ]
    # Unlike jnp.copy this compiles nothing, and one call for all is three times faster than one for each.
    together = iter(jax.device_put(list(itertools.compress(arrays, simple)), may_alias=False))
    return [
        next(together) if is_simple else x.copy(order="K") if isinstance(x, np.ndarray) else jnp.copy(x)
        for x, is_simple in zip(arrays, simple, strict=True)
    ]


def _copy_tensors(tensors: dict[int, Any]) -> dict[int, Any]:
    """Copy tensors out of the caller's autograd graph, under the same keys.

    Views of one storage still share one.
    """
    if not tensors:
        return {}
    torch = sys.modules["torch"]
    storages = {
        key: tensor.untyped_storage()
        for key, tensor in tensors.items()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    }
    views = collections.Counter(storage.data_ptr() for storage in storages.values())
    memo: dict[int, Any] = {}  # Through this, deepcopy copies each storage once.
    copies = {}
    for key, tensor in tensors.items():
        storage = storages.get(key)
        keeps_storage = storage is not None and (
            views[storage.data_ptr()] > 1 or storage.nbytes() - tensor.nbytes <= _MOST_UNUSED
        )
        new = copy.deepcopy(tensor.detach(), memo) if keeps_storage else tensor.detach().clone()
        new.requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, tensor.requires_grad)
        if not tensor.is_leaf:  # PyTorch lets a function change such a tensor in place, but not a leaf.
            with torch.enable_grad():
                new = new.clone()
        elif tensor.grad is not None:
            new.grad = tensor.grad.detach().clone()
        vars(new).update(vars(tensor) | vars(new))  # A subclass's clone has its own inner tensors.
        copies[key] = new
    return copies


def like(leaf: Any, values: np.ndarray) -> Any:
    """Make an array of some values that is of the same kind as `leaf`: JAX, NumPy or PyTorch."""
    if is_tensor(leaf):
        from .pytorch.tensors import to_tensor

        return to_tensor(values).requires_grad_(leaf.requires_grad)
    if isinstance(leaf, jax.Array):
        return jax.device_put(values, leaf.sharding if leaf.committed else None)
    return values[()] if isinstance(leaf, np.generic) else values
