"""The exact methods of operations that move elements, by known indices or unknown ones.

An unknown index is a sum over the places that it could name, each with an unknown that is 1 if it does.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from . import field
from .algebra import is_finite
from .terms import Terms, join, where, whole
from .values import Exact, ExactStep, constant, is_real, merge

# If the places that an index could name, times the elements moved, are more, it is an unknown function.
MOST_WORK = 2**20


def move(step: ExactStep) -> list[Exact]:
    """Follow an operation that takes each element from a fixed place in one of its operands."""
    if step.op.name in ("split", "unstack"):
        piece = lambda number, x: step.numpy(x)[number]
        return [step.operands[0].map(functools.partial(piece, i)) for i in range(len(step.op.outputs))]
    return [merge(step.numpy, step.operands)]


def tile(step: ExactStep) -> list[Exact]:
    return [step.operands[0].map(lambda x: np.tile(x, (1, *step.op.params["reps"])))]


def move_window(step: ExactStep) -> list[Exact]:
    """Follow a dynamic slice, or its update."""
    count = 1 if step.op.name == "dynamic_slice" else 2
    starts = [x.known[None] for x in step.operands[count:] if x.known is not None]
    if count + len(starts) < len(step.operands):
        return step.unknown_arrays()
    return [merge(lambda *arrays: step.numpy(*arrays, *starts), step.operands[:count])]


class _Windows(NamedTuple):
    """Where the windows of a gather or a scatter lie in the flattened operand."""

    offsets: np.ndarray  # Of each element that is moved, if its window starts at zero.
    starts: Exact  # The index of its window, with the components on a last axis, to be broadcast.
    strides: list[int]  # Of each component.
    lasts: list[int]  # The largest value that each may have.
    drops: bool  # Whether a window that starts out of range is left out, and not clamped.


def _windows(
    step: ExactStep, numbers: lax.GatherDimensionNumbers, sizes: Sequence[int], moved: tuple[int, ...]
) -> _Windows:
    shape, indices = step.op.inputs[0].shape, step.operands[1]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    batch_axes = [axis for axis in range(len(moved)) if axis not in numbers.offset_dims]
    absent = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    followed = [
        *zip(numbers.offset_dims, (axis for axis in range(len(shape)) if axis not in absent), strict=True),
        *zip(
            (batch_axes[axis] for axis in numbers.start_indices_batching_dims),
            numbers.operand_batching_dims,
            strict=True,
        ),
    ]
    grid, offsets = np.indices(moved, sparse=True), np.zeros(moved, np.int64)
    for axis, operand_axis in followed:
        offsets += grid[axis] * strides[operand_axis]
    return _Windows(
        offsets,
        indices.map(lambda x: np.expand_dims(x, tuple(axis + 1 for axis in numbers.offset_dims))),
        [strides[axis] for axis in numbers.start_index_map],
        [shape[axis] - sizes[axis] for axis in numbers.start_index_map],
        step.op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP,
    )


def _known_places(windows: _Windows, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the place of each element that is moved, and whether its window starts in range."""
    clamped = np.clip(starts.astype(np.int64), 0, windows.lasts)
    places = windows.offsets + (clamped * np.array(windows.strides, np.int64)).sum(-1)
    return places, np.broadcast_to((clamped == starts).all(-1), places.shape)


def _possible_places(step: ExactStep, windows: _Windows) -> Iterator[tuple[np.ndarray, Terms]]:
    """Yield the places for each start that a window could have, with terms that are 1 if it has it."""
    dtype, oracle, choices = step.op.inputs[1].dtype, step.oracle, []
    for component, last in enumerate(windows.lasts):
        index = windows.starts.terms.map(functools.partial(np.take, indices=component, axis=-1))
        values = whole(np.arange(last + 1).reshape(-1, *[1] * len(index.shape)))
        index = index.map(lambda x: x[:, None])
        hits = oracle.elementwise(("names", dtype, windows.drops, last), index, values).as_choice()
        # Some components are known, as the rows are in x[arange(n), labels].
        is_named = oracle.equal(index, values) & (values.residues[0] <= np.iinfo(dtype).max)
        hits = where(is_named.any(0), whole(is_named), hits)
        rows = [hits.map(functools.partial(np.take, indices=i, axis=1)) for i in range(last + 1)]
        if not windows.drops:
            rows[-1] = rows[-1] + (1 - hits.sum([0]))
        choices.append(list(enumerate(rows)))
    for choice in itertools.product(*choices):
        start = sum(value * stride for (value, _), stride in zip(choice, windows.strides, strict=True))
        yield windows.offsets + start, functools.reduce(Terms.__mul__, [hit for _, hit in choice])


def _can_follow(step: ExactStep, windows: _Windows, size: int) -> bool:
    is_small = math.prod(last + 1 for last in windows.lasts) * max(size, 256) <= MOST_WORK
    return is_small and bool(windows.lasts) and all(map(is_finite, step.operands))


def _take(places: np.ndarray, x: np.ndarray) -> Any:
    return x.reshape(len(x), -1)[:, places]


def gather(step: ExactStep) -> list[Exact]:
    params, source, dtype = step.op.params, step.operands[0], step.op.outputs[0].dtype
    windows = _windows(step, params["dimension_numbers"], params["slice_sizes"], step.shape)
    if not step.op.inputs[0].size or (windows.drops and not isinstance(dtype, np.dtype)):
        return step.unknown_arrays()
    fill = None
    if windows.drops:
        fill = constant(np.full((1,) * len(step.shape), params["fill_value"], dtype), step.oracle)
    if windows.starts.known is not None:
        places, is_inside = _known_places(windows, windows.starts.known)
        taken = source.map(functools.partial(_take, places))
        if fill is None or is_inside.all():
            return [taken]
        return [merge(functools.partial(np.where, is_inside), [taken, fill])]
    if not _can_follow(step, windows, windows.offsets.size) or (fill and fill.masked):
        return step.unknown_arrays()
    total = rest = fill.terms if fill else whole(np.zeros(step.shape, int))
    for places, hit in _possible_places(step, windows):
        total = total + hit * (source.terms.map(functools.partial(_take, places)) - rest)
    return [Exact(total)]


def _scatter_windows(step: ExactStep) -> _Windows:
    """Return the windows of the gather that would read what a scatter writes."""
    own, moved = step.op.params["dimension_numbers"], step.op.inputs[2].shape
    absent = (*own.inserted_window_dims, *own.operand_batching_dims)
    widths = iter(moved[axis] for axis in own.update_window_dims)
    numbers = lax.GatherDimensionNumbers(
        own.update_window_dims,
        own.inserted_window_dims,
        own.scatter_dims_to_operand_dims,
        own.operand_batching_dims,
        own.scatter_indices_batching_dims,
    )
    sizes = [1 if axis in absent else next(widths) for axis in range(len(step.shape))]
    return _windows(step, numbers, sizes, moved)


def _written_places(step: ExactStep, windows: _Windows) -> np.ndarray | None:
    """Return where a scatter with known indices writes, with one past the end for what it drops."""
    if windows.starts.known is None:
        return None
    places, is_inside = _known_places(windows, windows.starts.known)
    if step.op.params["mode"] == lax.GatherScatterMode.CLIP:
        return places
    return np.where(is_inside, places, step.op.outputs[0].size)


def scatter(step: ExactStep) -> list[Exact]:
    """Follow a scatter that overwrites. Which of two writes to one place wins is left open by XLA."""
    places, size = _written_places(step, _scatter_windows(step)), step.op.outputs[0].size
    if places is None or np.bincount(places.ravel(), minlength=1)[:size].max(initial=0) > 1:
        return step.unknown_arrays()
    sources = np.arange(size + 1)
    sources[places.ravel()] = size + np.arange(places.size)

    def write(*arrays: np.ndarray) -> Any:
        lanes = max(map(len, arrays))
        flat = [np.broadcast_to(x.reshape(len(x), -1), (lanes, x[0].size)) for x in arrays]
        return np.concatenate(flat, 1)[:, sources[:size].reshape(step.shape)]

    return [merge(write, step.operands[::2])]


def scatter_add(step: ExactStep) -> list[Exact]:
    windows, (target, _, updates), dtype = _scatter_windows(step), step.operands, step.op.outputs[0].dtype
    size, places = step.op.outputs[0].size, _written_places(step, windows)
    is_plain = is_finite(target) and is_finite(updates) and (is_real(dtype) or dtype.kind in "iu")
    if not is_plain or (places is None and not _can_follow(step, windows, windows.offsets.size)):
        return step.unknown_arrays()
    terms = updates.terms
    if places is None:
        # A gather clamps an index that was promised to be in range, and a scatter drops it.
        windows = windows._replace(drops=step.op.params["mode"] != lax.GatherScatterMode.CLIP)
        options = list(_possible_places(step, windows))
        places = np.stack([option for option, _ in options])
        stack = lambda *arrays: np.stack(np.broadcast_arrays(*arrays), 1)
        terms = join(stack, [hit * terms for _, hit in options])

    def accumulate(x: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(x), size + 1), np.int64)
        for total, lane in zip(totals, x, strict=True):
            np.add.at(total, places.ravel(), lane.ravel())
        return totals[:, :size].reshape(len(x), *step.shape)

    added = terms.sums(places.size, field.linear(accumulate, terms.residues))
    return [Exact(target.terms + added if step.op.name == "scatter-add" else target.terms - added)]
