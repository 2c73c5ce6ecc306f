"""`fresh`: a copy of a tree on new buffers."""

import collections
import contextlib
import copy
import itertools
import sys
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.trees import Leaves, Path, flatten, is_array, is_tensor, rebuild
from ..errors import DonationError

Tree = TypeVar("Tree")

# A tensor keeps its strides by taking its whole storage along. Past this many unused bytes, which take
# about 10 ms to copy, it is a batch cut from a data set, and only its own elements are copied.
_MOST_UNUSED = 1 << 24


def fresh(tree: Tree) -> Tree:
    """A copy on new buffers, safe to donate or mutate, with each array's kind, sharding and weak type.

    Leaves that shared a buffer share one in the copy, so that a step which cannot take them still fails.
    Tied Flax NNX weights stay tied. A PyTorch tensor keeps its strides, `requires_grad` and `.grad`.
    Other leaves pass through.
    """
    __tracebackhide__ = True
    return cast(Tree, fresh_named(tree, ""))


def fresh_named(tree: Any, name: str) -> Any:
    """`fresh`, for a tree that an error should call `name`."""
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
    copies = dict(zip(originals, _copied(list(originals.values())), strict=True))
    tensors = _copied_tensors({id(leaf): leaf for _, leaf in leaves.values() if is_tensor(leaf)})
    return rebuild(
        tree, lambda path, leaf: copies[buffers[path]] if path in buffers else tensors.get(id(leaf), leaf)
    )


@contextlib.contextmanager
def guarding_uncopied(leaves: Leaves) -> Iterator[None]:
    """A context that fails if an array is replaced inside an object that `fresh` had to pass through."""
    __tracebackhide__ = True
    hidden = [
        (f"{name}.{attribute}", owner, attribute, value)
        for name, owner in leaves.values()
        if not is_array(owner)
        for attribute, value in getattr(owner, "__dict__", {}).items()
    ]
    yield
    for name, owner, attribute, value in hidden:
        if vars(owner).get(attribute) is not value and any(
            is_array(leaf.value) for leaf in flatten(value).values()
        ):
            raise TypeError(
                f"The function changed {name}, inside a {type(owner).__name__} that can be neither copied "
                "nor compared. Make it a dataclass or register it as a pytree, or return the new value."
            )


def _buffer(array: np.ndarray | jax.Array) -> Hashable:
    """Equal for arrays that are one and the same view of one buffer."""
    if not array.size:
        return id(array)
    if isinstance(array, np.ndarray):
        layout: tuple[Any, ...] = array.shape, array.strides, array.dtype, type(array)
        return array.__array_interface__["data"][0], layout
    # Asking a pending array for its pointer waits with the GIL held, which a host callback may need.
    array.block_until_ready()
    if len(array.sharding.device_set) == 1:
        pointers: Hashable = array.unsafe_buffer_pointer()
    else:
        pointers = tuple(shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards)
    return pointers, jax.typeof(array), array.sharding


def _copied(arrays: list[Any]) -> list[Any]:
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


def _copied_tensors(tensors: dict[int, Any]) -> dict[int, Any]:
    """Copies outside the caller's autograd graph, by the same keys. Views of one storage still share one."""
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
