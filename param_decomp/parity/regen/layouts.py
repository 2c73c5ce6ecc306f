"""Guessing the conversion from a pin's inputs to its generator's new ones.

An array is found by its values where those tell. Zeros and ones follow the arrays around them, or their
names. A guess proves nothing: the new code must still give the old outputs under it.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..comparison.likeness import plain_path, shared_ending
from ..comparison.trees import Path, rebuild
from ..files.entries import PinEntry
from ..pins.converted import placed_like
from ..programs.calls import argument_leaves
from ..programs.rearrangement import Convert, join, take

# Fewer elements than this are found anywhere by chance.
_LEAST_SOUGHT = 4
# bfloat16 repeats each value a few hundred times in a small model, and each of those is a start to try.
_MOST_TRIES = 4000
# A run of two elements has rivals by chance.
_RIVALS = 4


@dataclasses.dataclass(frozen=True)
class Guess:
    """`by_name` are the new arrays whose values did not show where they came from."""

    convert: Convert
    by_name: list[str]
    is_any_new: bool


def guess_conversion(
    stored: Sequence[PinEntry], now: Sequence[PinEntry], present: tuple[Any, ...]
) -> Guess | None:
    """Returns None if an old array has no place among the new, or if each has the place that it had."""
    sources = _Sources(stored, now)
    sources.match_values()
    by_name = [entry.name for entry in sources.unplaced]
    sources.match_relatives()
    for name_of in (_path, _unnumbered, lambda x: _unnumbered(x)[:-1], lambda x: x.shape):
        sources.match_names(name_of)
    parts = {entry.path: sources.parts(entry.path) for entry in sources.placed}
    kept = {
        path: olds[0].path
        for path, (olds, places) in parts.items()
        if [x.shape for x in olds] == [places.shape]
        and np.array_equal(places.ravel(), np.arange(places.size))
    }
    if not sources.used.all() or all(kept.get(entry.path) == entry.path for entry in sources.old):
        return None

    def convert(*args: Any) -> tuple[Any, ...]:
        leaves = argument_leaves(args)

        def replace(path: Path, like: Any) -> Any:
            if (path := ("args", *path)) in kept:
                return placed_like(like, leaves[kept[path]].value)
            if path not in parts:
                return like
            olds, places = parts[path]
            return placed_like(like, take(join([leaves[x.path].value for x in olds]), places))

        return tuple(rebuild(present, replace))

    return Guess(convert, by_name, bool(sources.unplaced))


class _Sources:
    """For each element of the new arrays, its place among the old ones laid end to end, or -1."""

    def __init__(self, stored: Sequence[PinEntry], now: Sequence[PinEntry]) -> None:
        self.old, self.new = ([x for x in side if x.is_array and _size(x)] for side in (stored, now))
        self._starts = np.cumsum([0, *map(_size, self.old)])
        self._old_places, self._new_places = _places(self.old), _places(self.new)
        self._old_by_path = {_path(entry): entry for entry in self.old}
        self._new_by_path = {entry.path: entry for entry in self.new}
        self._sources = np.full(sum(map(_size, self.new)), -1)
        self.used = np.zeros(self._starts[-1], bool)

    @property
    def placed(self) -> list[PinEntry]:
        return [entry for entry in self.new if self._of(entry).min() >= 0]

    @property
    def unplaced(self) -> list[PinEntry]:
        return [entry for entry in self.new if self._of(entry).min() < 0]

    @property
    def _unused(self) -> list[PinEntry]:
        return [entry for entry in self.old if not self.used[self._old_places[entry.path]].all()]

    def parts(self, path: Path) -> tuple[list[PinEntry], np.ndarray]:
        """Return the old arrays that a new one is made of, and each element's place in them end to end."""
        sources = self._of(self._new_by_path[path])
        olds = [self.old[i] for i in np.unique(self._owners(sources))]
        places = np.searchsorted(np.concatenate([self._old_places[x.path] for x in olds]), sources)
        return olds, places.astype(np.int32).reshape(self._new_by_path[path].shape)

    def match_values(self) -> None:
        """Find each old array in the new ones, as stacking leaves it, and then each new one in the old."""
        for entry in filter(_is_telling, self.old):
            same = self._new_by_path.get(entry.path)
            if same and same.signature == entry.signature and np.array_equal(_bits(same), _bits(entry)):
                self._assign(self._new_places[entry.path], self._old_places[entry.path])
        for dtype in dict.fromkeys(entry.dtype for entry in self._unused):

            def telling(entries: list[PinEntry], dtype: str = dtype) -> list[PinEntry]:
                return [entry for entry in entries if entry.dtype == dtype and _is_telling(entry)]

            pool = _Pool(telling(self.unplaced), self._new_places)
            for entry in telling(self._unused):
                if (found := pool.find(_bits(entry), lambda places: self._sources[places] < 0)) is not None:
                    self._assign(found, self._old_places[entry.path])
            pool = _Pool(telling(self._unused), self._old_places)
            for entry in telling(self.unplaced):
                if (found := pool.find(_bits(entry), lambda places: ~self.used[places])) is not None:
                    self._assign(self._new_places[entry.path], found)

    def match_relatives(self) -> None:
        """Move Adam's zeros as the weight that they belong to moved, and a bias as its kernel did."""
        placed = self.placed
        for entry in self.unplaced:
            tries = itertools.chain(self._like_a_weight(entry, placed), self._like_a_sibling(entry, placed))
            for sources in tries:
                if np.unique(sources).size == sources.size and not self.used[sources].any():
                    self._assign(self._new_places[entry.path], sources)
                    placed.append(entry)
                    break

    def match_names(self, name_of: Callable[[PinEntry], Hashable]) -> None:
        """Lay the old arrays of one name end to end in the new ones of that name, if they fill those."""
        groups = collections.defaultdict[Hashable, tuple[list[np.ndarray], ...]](lambda: ([], []))
        for entry in self.unplaced:
            groups[name_of(entry), entry.dtype][0].append(self._new_places[entry.path])
        for entry in self._unused:
            groups[name_of(entry), entry.dtype][1].append(self._old_places[entry.path])
        for new, old in groups.values():
            if sum(map(len, new)) == sum(map(len, old)):
                self._assign(np.concatenate(new), np.concatenate(old))

    def _like_a_weight(self, entry: PinEntry, placed: list[PinEntry]) -> Iterator[np.ndarray]:
        path = _path(entry)
        endings = [(len(shared_ending(path, _path(x))), x) for x in placed if x.shape == entry.shape]
        longest = max((count for count, _ in endings), default=0)
        for weight in (x for count, x in endings if count == longest > 0):
            root, (olds, places) = _path(weight)[:-longest], self.parts(weight.path)
            relatives = self._relatives(entry, [path[:-longest] + _path(x)[len(root) :] for x in olds])
            if [x.shape for x in relatives] == [x.shape for x in olds]:
                yield np.concatenate([self._old_places[x.path] for x in relatives])[places.ravel()]

    def _like_a_sibling(self, entry: PinEntry, placed: list[PinEntry]) -> Iterator[np.ndarray]:
        path = _path(entry)
        for kernel in (x for x in placed if _path(x)[:-1] == path[:-1] and isinstance(path[-1], str)):
            olds, places = self.parts(kernel.path)
            relatives = self._relatives(entry, [(*_path(x)[:-1], path[-1]) for x in olds])
            if not relatives:
                continue
            for old_axes in _axes_like(olds[0].shape, relatives[0].shape):
                if any(
                    old_axes not in _axes_like(x.shape, y.shape) for x, y in zip(olds, relatives, strict=True)
                ):
                    continue
                # Each element of an old kernel stands for the element of its bias that shares those axes.
                spread = [
                    np.broadcast_to(
                        np.expand_dims(self._numbers(bias), _other_axes(x.shape, old_axes)), x.shape
                    )
                    for x, bias in zip(olds, relatives, strict=True)
                ]
                moved = np.concatenate([x.ravel() for x in spread])[places]
                for axes in _axes_like(kernel.shape, entry.shape):
                    yield moved.min(_other_axes(kernel.shape, axes)).ravel()

    def _relatives(self, entry: PinEntry, paths: list[Path]) -> list[PinEntry]:
        """Return the old arrays at these paths, or none unless all are there and have the new one's dtype."""
        found = [self._old_by_path[path] for path in paths if path in self._old_by_path]
        return found if [x.dtype for x in found] == [entry.dtype] * len(paths) else []

    def _numbers(self, old: PinEntry) -> np.ndarray:
        return self._old_places[old.path].reshape(old.shape)

    def _of(self, entry: PinEntry) -> np.ndarray:
        places = self._new_places[entry.path]
        return self._sources[places[0] : places[-1] + 1]

    def _owners(self, sources: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, sources, side="right") - 1

    def _assign(self, new: np.ndarray, old: np.ndarray) -> None:
        self._sources[new], self.used[old] = old, True


class _Pool:
    """Arrays laid end to end, in which another can be found under any strides."""

    def __init__(self, entries: Sequence[PinEntry], places: dict[Path, np.ndarray]) -> None:
        self._bits = np.concatenate([*map(_bits, entries)] or [np.zeros(0, np.uint8)])
        self._places = np.concatenate([places[x.path] for x in entries] or [np.zeros(0, int)])
        self._order = np.argsort(self._bits, kind="stable")
        self._sorted = self._bits[self._order]

    def find(self, sought: np.ndarray, are_free: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
        """Return the places of a flat array's elements, which must all be free.

        A block that has been found is repeated at the stride that goes on matching for longest, until it is
        the whole array. That follows any stacking, slicing, reshaping and transposing.
        """
        pending = [np.array([start]) for start in self._where(sought[0])[:_MOST_TRIES][::-1]]
        for _ in range(_MOST_TRIES):
            if not pending:
                break
            block = pending.pop()
            if np.unique(block).size < block.size or not are_free(self._places[block]).all():
                continue
            if block.size == sought.size:
                return np.asarray(self._places[block])
            pending += self._extensions(block, sought.reshape(-1, block.size))[::-1]
        return None

    def _extensions(self, block: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        strides = self._where(rows[1, 0])[:_MOST_TRIES] - block[0]
        best: list[np.ndarray] = []
        for count, row in enumerate(rows[1:], start=1):
            # The ends of a row rule out nearly every stride, at little cost.
            for part in (slice(-1, None), slice(None)):
                places = block[part] + count * strides[:, None]
                is_inside = (places >= 0) & (places < self._bits.size)
                strides = strides[(is_inside & (self._bits.take(places, mode="clip") == row[part])).all(1)]
            if not strides.size:
                break
            if len(rows) % (count + 1) == 0:
                best, repeats = list(strides[np.argsort(np.abs(strides), kind="stable")][:_RIVALS]), count + 1
        return [(block + stride * np.arange(repeats)[:, None]).ravel() for stride in best]

    def _where(self, bits: Any) -> np.ndarray:
        return self._order[self._sorted.searchsorted(bits) : self._sorted.searchsorted(bits, side="right")]


def _size(entry: PinEntry) -> int:
    return math.prod(entry.shape)


def _places(entries: Sequence[PinEntry]) -> dict[Path, np.ndarray]:
    ends = itertools.accumulate(map(_size, entries))
    return {x.path: np.arange(end - _size(x), end) for x, end in zip(entries, ends, strict=True)}


def _bits(entry: PinEntry) -> np.ndarray:
    flat = np.ascontiguousarray(entry.value).reshape(-1)
    return flat.view(f"u{flat.itemsize}")


def _is_telling(entry: PinEntry) -> bool:
    """Whether an array's values are at hand, and could show where it has gone."""
    if not isinstance(entry.value, np.ndarray) or entry.value.itemsize not in (1, 2, 4, 8):
        return False
    return _size(entry) >= _LEAST_SOUGHT and bool(np.ptp(_bits(entry)))


def _path(entry: PinEntry) -> Path:
    return plain_path(entry.path)


def _unnumbered(entry: PinEntry) -> Path:
    """Return a path without the numbers of layers, as in `[3]` and `layers_3`. An argument keeps its own."""
    keys = _path(entry)
    names = (re.sub(r"(^|[_.])\d+(?=\.|$)", "", key) for key in keys[2:] if isinstance(key, str))
    return *keys[:2], *filter(None, names)


def _axes_like(shape: tuple[int, ...], part: tuple[int, ...]) -> list[tuple[int, ...]]:
    """List the choices of axes that have the shape `part`, those that lie last first."""
    choices = itertools.combinations(range(len(shape)), len(part))
    return [axes for axes in choices if tuple(shape[axis] for axis in axes) == part][::-1]


def _other_axes(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(len(shape)) if axis not in axes)
