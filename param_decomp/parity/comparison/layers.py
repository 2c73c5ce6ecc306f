"""`stack` and `unstack`: between a list of layers and one tree with a layer axis."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .pairs import are_same
from .trees import Leaves, Path, flatten, is_array, rebuild, signature, static_data

Tree = TypeVar("Tree")


def stack(layers: Iterable[Tree], axis: int = 0) -> Tree:
    """Stack the arrays of several layers into one tree, along a new `axis`. NumPy arrays stay NumPy arrays.

    Leaves that are not arrays pass through, and must be equal in all layers, as must static fields.
    """
    __tracebackhide__ = True
    _require_axis(axis)
    if isinstance(layers, Mapping) or not isinstance(layers, Iterable):
        raise TypeError(f"stack takes a list of layers, not a {type(layers).__name__}.")
    trees = list(layers)
    if not trees:
        raise ValueError("stack needs at least one layer.")
    containers: list[Leaves] = [{} for _ in trees]
    leaves = [flatten(tree, containers=found) for tree, found in zip(trees, containers, strict=True)]
    for index in range(1, len(trees)):
        mismatch = _leaf_mismatch(leaves[0], leaves[index], index)
        if mismatch := mismatch or _container_mismatch(containers[0], containers[index], index):
            raise ValueError(f"Cannot stack: {mismatch}. Stack only layers that are built alike.")

    def stack_leaf(path: Path, first: Any) -> Any:
        __tracebackhide__ = True
        if not is_array(first):
            return first
        if not -first.ndim - 1 <= axis <= first.ndim:
            name = _display_name(leaves[0][path].name)
            raise ValueError(
                f"Cannot stack on axis {axis}: {name} is only {_describe_leaf(first)} in each layer."
            )
        arrays = [layer[path].value for layer in leaves]
        return (jnp if any(isinstance(x, jax.Array) for x in arrays) else np).stack(arrays, axis)

    return rebuild(trees[0], stack_leaf)  # type: ignore[no-any-return]


def unstack(tree: Tree, axis: int = 0) -> list[Tree]:
    """Split a tree into one tree for each index along `axis` of its arrays.

    Leaves that are not arrays go to all of them.
    """
    __tracebackhide__ = True
    _require_axis(axis)
    arrays = {path: leaf for path, leaf in flatten(tree).items() if is_array(leaf.value)}
    if not arrays:
        raise ValueError("Cannot unstack a tree that holds no array: the number of layers is unknown.")
    for name, value in arrays.values():
        if not -value.ndim <= axis < value.ndim:
            raise ValueError(
                f"Cannot unstack: {_display_name(name)} is {_describe_leaf(value)}, and has no axis {axis}. "
                "Unstack only the part of the tree that has a layer axis."
            )
    count = collections.Counter(leaf.value.shape[axis] for leaf in arrays.values()).most_common(1)[0][0]
    if odd := [leaf for leaf in arrays.values() if leaf.value.shape[axis] != count]:
        usual = next(leaf.name for leaf in arrays.values() if leaf.value.shape[axis] == count)
        raise ValueError(
            f"Cannot unstack: along axis {axis}, {usual} has {count} layers, but "
            f"{', '.join(f'{name} has {value.shape[axis]}' for name, value in odd)}. "
            "Check the axis, and unstack only the part of the tree that has it."
        )
    slices = {path: _slices(leaf.value, axis) for path, leaf in arrays.items()}

    def layer(index: int) -> Any:
        return rebuild(tree, lambda path, leaf: slices[path][index] if path in slices else leaf)

    return [layer(index) for index in range(count)]


def _require_axis(axis: object) -> None:
    __tracebackhide__ = True
    if not isinstance(axis, int | np.integer):
        raise TypeError(
            f"The second argument is the axis, an integer, and not {type(axis).__name__}. "
            "Write stack([first, second], axis=0) or unstack(tree, axis=0)."
        )


def _slices(array: Any, axis: int) -> list[Any]:
    if isinstance(array, jax.Array):
        return list(jnp.unstack(array, axis=axis))
    return [np.array(layer, array.dtype) for layer in np.moveaxis(array, axis, 0)]


def _leaf_mismatch(first: Leaves, other: Leaves, index: int) -> str | None:
    """Describe how the leaves of layer `index` differ from those of layer 0, or return None if they can be
    stacked.
    """
    for path, (name, _) in (first | other).items():
        if path not in first or path not in other:
            has, lacks = (0, index) if path in first else (index, 0)
            return f"{_display_name(name)} is in layer {has}, but not in layer {lacks}"
        a, b = first[path].value, other[path].value
        if is_array(a) or is_array(b):
            fits = is_array(a) and is_array(b) and (a.shape, a.dtype) == (b.shape, b.dtype)
        else:
            fits = type(a) is type(b) and are_same(a, b)
        if not fits:
            here, there = _describe_leaf(b), _describe_leaf(a)
            return f"{_display_name(name)} is {here} in layer {index}, but {there} in layer 0"
    return None


def _container_mismatch(first: Leaves, other: Leaves, index: int) -> str | None:
    """Describe how the containers of layer `index` differ from those of layer 0, or return None.

    The result takes its containers from layer 0, so a difference would otherwise be lost without a word.
    """
    for path, (name, a) in first.items():
        b = other[path].value if path in other else None
        if type(a) is not type(b):
            kind, usual = type(b).__name__, type(a).__name__
            return f"{_display_name(name)} is a {kind} in layer {index}, but a {usual} in layer 0"
        if not are_same(_static(a), _static(b)):
            here, there = getattr(b, "__dict__", {}), getattr(a, "__dict__", {})
            fields = [
                f"{name}.{key} is {here.get(key)!r} in layer {index}, but {value!r} in layer 0"
                for key, value in there.items()
                if (*path, key) not in first and not is_array(value) and not are_same(here.get(key), value)
                if not key.startswith("_")
            ]
            unnamed = f"{_display_name(name)} has other static fields in layer {index} than in layer 0"
            return fields[0] if fields else unnamed
    return None


def _static(node: Any) -> Any:
    """Return a dict's keys, which JAX may be unable to sort, or else what JAX holds static."""
    return set(node) if isinstance(node, dict) else static_data(node)


def _display_name(name: str) -> str:
    return name or "the tree"


def _describe_leaf(value: Any) -> str:
    return signature(value) if is_array(value) else repr(value)
