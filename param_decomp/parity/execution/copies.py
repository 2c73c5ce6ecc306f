"""`fresh`: a copy of a tree on new buffers."""

from collections.abc import Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.trees import Path, flatten, rebuild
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
    copies: dict[Hashable, Any] = {}
    deleted: list[Path] = []

    def copy(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array) or isinstance(leaf, jax.core.Tracer):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            deleted.append(path)
            return leaf
        buffer = _buffer(leaf)
        if buffer not in copies:
            copies[buffer] = _copied(leaf)
        return copies[buffer]

    copied = rebuild(tree, copy)
    if deleted:
        leaves = flatten(tree, name=name)
        raise DonationError(
            f"Already deleted: {', '.join(leaves[path].name or 'the array' for path in deleted)}. "
            "An earlier step donated the buffer. Build the state anew for each test, "
            "or give the step parity.fresh(state)."
        )
    return copied


def _buffer(array: np.ndarray | jax.Array) -> Hashable:
    """Equal for arrays that are one and the same view of one buffer."""
    if not array.size:
        return id(array)
    if isinstance(array, np.ndarray):
        return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype, type(array)
    # Asking a pending array for its pointer waits with the GIL held, which a host callback may need.
    array.block_until_ready()
    if isinstance(array.sharding, jax.sharding.SingleDeviceSharding):
        pointers: Hashable = array.unsafe_buffer_pointer()
    else:
        pointers = tuple(shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards)
    return pointers, jax.typeof(array), array.sharding


def _copied(array: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    if isinstance(array.sharding, jax.sharding.SingleDeviceSharding) and isinstance(array.dtype, np.dtype):
        # Unlike jnp.copy, this compiles nothing.
        return cast(jax.Array, jax.device_put(array, may_alias=False))
    return jnp.copy(array)
