"""Which device memory the arrays of a tree live in, and which of them share it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from ..comparison.trees import Path, flatten, is_array, rebuild
from ..programs.copies import pointers


class ArraySlot(NamedTuple):
    """A place in a tree that holds an array."""

    path: Path
    name: str
    array: Any


def slots(tree: Any, name: str) -> list[ArraySlot]:
    """List the arrays of `tree` with their places.

    A tied Flax NNX variable is one slot, as it is to `nnx.jit`.
    """
    paths: list[Path] = []

    def visit(path: Path, leaf: Any) -> Any:
        if is_array(leaf):
            paths.append(path)
        return leaf

    rebuild(tree, visit)
    leaves = flatten(tree, name=name)
    return [ArraySlot(path, *leaves[path]) for path in paths]


def is_on_device(value: object) -> bool:
    """Return whether this is a concrete JAX array, deleted or not."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_deleted(value: Any) -> bool:
    return is_on_device(value) and value.is_deleted()


def wait_for(tree: Any) -> None:
    """Wait until every live array of `tree` is ready."""
    for _, value in flatten(tree).values():
        if is_on_device(value) and not value.is_deleted():
            value.block_until_ready()


def addresses(*values: Any) -> set[int]:
    """Return the addresses of the shards of some arrays. A value that has no live device memory adds nothing.

    On a device that does not say, each array gets a negative number of its own.
    """
    live = [value for value in values if is_on_device(value) and not value.is_deleted() and value.size]
    return {address for array in live for address in pointers(array) or (-id(array),)}


def shared_buffer_groups(candidates: Iterable[ArraySlot]) -> list[list[ArraySlot]]:
    """Return the groups of slots that lie in one buffer."""
    groups: dict[int, list[ArraySlot]] = {}
    for slot in candidates:
        for address in addresses(slot.array):
            groups.setdefault(address, []).append(slot)
    return list({tuple(s.name for s in group): group for group in groups.values() if len(group) > 1}.values())
