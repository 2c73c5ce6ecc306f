"""`shapes=`: which sizes may vary, in the notation of `jax.export`, and arrays of other sizes."""

import ast
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..comparison.trees import Leaves, Path, flatten, is_array, is_tensor
from .arguments import Argument, Role

_OPERATORS: dict[object, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
# A size such as "t - 3" is solved by trying each value up to the axis's length and this much more.
_MOST_SUBTRACTED = 1024


@dataclasses.dataclass(frozen=True)
class Shapes:
    """An expression for each axis of some leaves, and the value that each symbol has in the given arrays."""

    axes: Mapping[Path, Sequence[ast.expr]]
    given: Mapping[str, int]

    def at(self, sizes: Mapping[str, int]) -> dict[Path, tuple[int, ...]]:
        """Return each leaf's shape when some symbols have other values."""
        known = {**self.given, **sizes}
        return {path: tuple(_evaluate(x, known) for x in axes) for path, axes in self.axes.items()}

    def varies(self, path: Path, axis: int) -> bool:
        return path in self.axes and bool(_symbols(self.axes[path][axis]))


def parse_shapes(shapes: Any, leaves: Leaves, count: int) -> Shapes:
    """Read `shapes=` for `count` arguments. An entry for a tree holds for every array in it, or is a tree."""
    __tracebackhide__ = True
    if shapes is None:
        return Shapes({}, {})
    entries = [shapes] if isinstance(shapes, str) else shapes
    if not isinstance(entries, list | tuple) or len(entries) != count:
        raise ValueError(
            f'shapes needs one entry for each of the {count} arguments, such as "b, t, _" or None, '
            f"and it is {shapes!r}."
        )
    axes, equations = {}, []
    for start, (place, text) in flatten(tuple(entries), name="shapes").items():
        if not isinstance(text, str):
            raise TypeError(f'{place} must be a string such as "b, t, _", or None, not {text!r}.')
        under = {p: x for p, x in leaves.items() if p[: len(start)] == start}
        arrays = {p: x for p, x in under.items() if is_array(x.value) or is_tensor(x.value)}
        if not arrays:
            raise ValueError(f"{place} is {text!r}, but the arguments have no array there.")
        for path, (name, value) in arrays.items():
            where = f"{place} is {text!r}, and {name} has the shape {tuple(value.shape)}"
            axes[path] = _parse_axes(text, tuple(value.shape), where)
            equations += [(x, size, where) for x, size in zip(axes[path], value.shape, strict=True)]
    return Shapes({p: x for p, x in axes.items() if any(map(_symbols, x))}, _solve(equations))


def resize(argument: Argument, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Cut an array down, or extend it with values like its own. The result is in float64."""
    values = argument.values.astype(np.float64)[tuple(map(slice, shape))]
    for axis, size in enumerate(shape):
        if (length := values.shape[axis]) == size:
            continue
        steps = np.diff(values, axis=axis)
        extra = (*values.shape[:axis], size - length, *values.shape[axis + 1 :])
        last = values.take([-1], axis)
        if argument.role is Role.MASK or argument.is_constant:
            more = np.broadcast_to(last, extra)
        elif steps.size and np.allclose(steps, steps.flat[0]):  # Positions go on counting.
            more = last + np.cumsum(np.full(extra, steps.flat[0]), axis)
        elif axis == values.ndim - 1 and "distinct" in argument.structure.names:
            more = np.apply_along_axis(_unused, axis, values, size - length, argument.values, rng)
        else:
            more = rng.choice(argument.values.ravel(), extra).astype(np.float64)
            if argument.role is Role.FLOATS:  # Copies of the given values would be ties.
                more *= rng.uniform(0.8, 1.0, extra)
        values = np.concatenate([values, more], axis)
    return values


def _unused(row: np.ndarray, count: int, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Extend a row of distinct integers. A permutation stays one, and others repeat only once they must."""
    low, high = int(given.min()), int(given.max())
    if high - low < given.shape[-1]:
        return np.arange(high + 1, high + 1 + count)
    drawn = low + rng.choice(high - low + 1, min(high - low + 1, count + len(row)), replace=False)
    return np.resize(np.concatenate([drawn[~np.isin(drawn, row)], row]), count)


def _parse_axes(text: str, shape: tuple[int, ...], where: str) -> list[ast.expr]:
    __tracebackhide__ = True
    try:
        tree = ast.parse(text.strip() or "()", mode="eval").body
        axes = list(tree.elts) if isinstance(tree, ast.Tuple) else [tree]
        if axes and isinstance(axes[-1], ast.Constant) and axes[-1].value is ...:
            axes[-1:] = [ast.Name("_")] * (len(shape) - len(axes) + 1)
        for axis in axes:
            _evaluate(axis, dict.fromkeys(_symbols(axis), 1009))
    except (SyntaxError, KeyError, ZeroDivisionError):
        raise ValueError(f'{where}. Write sizes as in "b, 8*t, _" or "b, ...".') from None
    if len(axes) != len(shape):
        raise ValueError(f'{where}. Give a size for each axis, or end with "...".')
    return [ast.Constant(size) if ast.unparse(x) == "_" else x for x, size in zip(axes, shape, strict=True)]


def _solve(equations: list[tuple[ast.expr, int, str]]) -> dict[str, int]:
    """Find each symbol from an axis in which it is the only unknown, and check the other axes."""
    __tracebackhide__ = True
    known: dict[str, int] = {}
    while equations:
        equations.sort(key=lambda each: len(_symbols(each[0]) - known.keys()))
        axis, size, where = equations.pop(0)
        unknown = sorted(_symbols(axis) - known.keys())
        if len(unknown) > 1:
            raise ValueError(f"{where}. No axis tells {' from '.join(unknown)}: use one of them alone too.")
        values = range(1, size + _MOST_SUBTRACTED) if unknown else [0]
        tries = (known | dict.fromkeys(unknown, value) for value in values)
        if (solved := next((x for x in tries if _evaluate(axis, x) == size), None)) is None:
            others = "".join(f", with {x} = {known[x]}" for x in sorted(_symbols(axis) & known.keys()))
            raise ValueError(f"{where}. {ast.unparse(axis)} cannot be {size}{others}.")
        known = solved
    return known


def _symbols(node: ast.expr) -> set[str]:
    functions = {x.func for x in ast.walk(node) if isinstance(x, ast.Call)}
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and x not in functions}


def _evaluate(node: ast.expr, known: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name):
            return known[name]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluate(left, known), _evaluate(right, known))
        case ast.Call(ast.Name(name), [left, right]):
            return _OPERATORS[name](_evaluate(left, known), _evaluate(right, known))
    raise SyntaxError(ast.unparse(node))
