"""`fresh`: a copy of a tree on new buffers."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.trees import Leaves, Path, flatten, is_array, rebuild
from ..errors import DonationError

Tree = TypeVar("Tree")


def fresh(tree: Tree) -> Tree:
    """A copy on new buffers, safe to donate or mutate, with each array's kind, sharding and weak type.

    Leaves that shared a buffer share one in the copy, so that a step which cannot take them still fails.
    Tied Flax NNX weights stay tied. Leaves that are not arrays pass through.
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
    return rebuild(tree, lambda path, leaf: copies[buffers[path]] if path in buffers else leaf)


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
