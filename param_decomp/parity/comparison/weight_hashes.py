"""Finding a checkpoint's weights in other arrays by value, whatever their names and layouts.

A loader transposes, stacks, splits, fuses and reshapes, but it leaves whole the lines along some axis of a
matrix, and short runs of a vector. So a weight is known by the hashes of a few of those, its `WeightHashes`.
"""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from .host import BLOCK
from .tolerances import is_inexact

# The lines that are sampled along an axis. A third of a fused weight then has at least three of them.
_SAMPLES = 12
# The length of a run. Eight bfloat16 numbers near 1 still fill a hash of 32 bits.
_RUN = 8
# Runs are looked for in arrays up to this size, which is a stack of 100 layers' widest biases.
_MOST_FOR_RUNS = 1 << 20
# A convolution's window is at most this wide.
_WINDOW = 16


class WeightHashes(msgspec.Struct, frozen=True, array_like=True):
    """Hashes of a weight, from which its values cannot be recovered."""

    shape: tuple[int, ...]
    total_hash: int  # Of all its elements, in any order.
    # By axis. A vector has runs under its one axis, and a filter has one hash for each axis of its window.
    samples: dict[int, tuple[int, ...]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return max(self.shape) == self.size


class WeightMatch(NamedTuple):
    """An array holds about this `share` of a weight. `axes` gives the array's axis for some of the weight's.

    With no axes, it has the values of a matrix but none of its rows or columns.
    """

    name: str
    share: float
    axes: Mapping[int, int]


def hash_weight(weight: np.ndarray) -> WeightHashes | None:
    """Hash a weight. Return None if its values do not identify it, as with a new layer's zeros."""
    if not is_inexact(weight.dtype) or weight.dtype.kind == "c" or weight.size < 2:
        return None
    elements = _hash_elements(weight)
    if elements.min() == elements.max():
        return None
    if max(weight.shape) == weight.size:
        flat = elements.ravel()
        is_varied = np.convolve(flat[1:] != flat[:-1], np.ones(min(_RUN, flat.size) - 1), "valid") > 0
        samples = {0: _sample(_hash_runs(flat, min(_RUN, flat.size))[is_varied])}
    else:
        samples = {axis: _sample(lines) for axis, lines in _hash_lines(elements).items()}
    return WeightHashes(weight.shape, int(elements.sum(dtype=np.uint32)), samples)


class Catalogue:
    """The hashes of a checkpoint's weights, in which arrays can be looked up."""

    def __init__(self, hashes: Mapping[str, WeightHashes]) -> None:
        self.hashes = hashes
        self._owners: dict[int, list[tuple[str, int]]] = collections.defaultdict(list)
        for name, own in hashes.items():
            for axis, samples in own.samples.items():
                for sample in samples:
                    self._owners[sample].append((name, axis))
        self._samples = np.array([0, *sorted(self._owners)], np.uint32)
        vectors = [own.size for own in hashes.values() if own.is_vector]
        self._run_lengths = {min(_RUN, size) for size in vectors}

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> "Catalogue":
        return cls({name: hashes for name, weight in weights.items() if (hashes := hash_weight(weight))})

    def find(self, array: np.ndarray) -> list[WeightMatch]:
        """Return the weights that an array holds, in whole or in part."""
        if not self.hashes or not is_inexact(array.dtype) or array.dtype.kind == "c" or array.size < 2:
            return []
        elements = _hash_elements(array)
        groups = list(_hash_lines(elements).items()) if max(array.shape) < array.size else []
        if array.size <= _MOST_FOR_RUNS:
            groups += [(-1, _hash_runs(elements.ravel(), n)) for n in self._run_lengths if n <= array.size]
        hits: collections.Counter[tuple[str, int, int]] = collections.Counter()
        for axis, values in groups:
            nearest = self._samples[np.searchsorted(self._samples, values, "right") - 1]
            for sample in set(values[nearest == values].tolist()):
                hits.update((name, own, axis) for name, own in self._owners.get(sample, ()))
        found: dict[str, WeightMatch] = {}
        for (name, own, axis), count in sorted(hits.items(), key=lambda item: item[1]):
            total = len(self.hashes[name].samples[own])
            is_of_a_kind = axis >= 0 or self.hashes[name].is_vector
            if is_of_a_kind and count >= min(2, total):  # One hash among millions may agree by chance.
                earlier = found.get(name, WeightMatch(name, 0.0, {}))
                found[name] = WeightMatch(
                    name, max(count / total, earlier.share), {**earlier.axes, own: axis}
                )
        total_hash = int(elements.sum(dtype=np.uint32))
        equal = [
            name
            for name, own in self.hashes.items()
            if (own.total_hash, own.size) == (total_hash, array.size)
        ]
        if equal:
            return [WeightMatch(name, 1.0, found[name].axes if name in found else {}) for name in equal]
        # Weights that have hardly moved from their first values share some of their runs.
        best = max((match.share for match in found.values()), default=0.0)
        return [match for match in found.values() if best < 1 or match.share == 1]


def _hash_elements(array: np.ndarray) -> np.ndarray:
    """Hash each element's value in float32. Zero stays zero, so padding adds nothing to a sum."""
    with np.errstate(over="ignore"):
        elements = array.astype(np.float32, order="K").view(np.uint32)
    flat = elements.ravel(order="K")
    for start in range(0, flat.size, BLOCK):
        bits = flat[start : start + BLOCK]
        for factor in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's.
            bits ^= bits >> np.uint32(16)
            bits *= np.uint32(factor)
    return elements


def _hash_lines(elements: np.ndarray) -> dict[int, np.ndarray]:
    """Hash each line along each of the longest axes.

    An axis of a convolution's window gets one hash, of all its slices.
    """
    shape, second = elements.shape, sorted(elements.shape)[-2]
    groups = {}
    for axis, length in enumerate(shape):
        if length >= second and (length > _WINDOW or len(shape) < 4 or length == max(shape)):
            groups[axis] = elements.sum(axis, np.uint32).ravel()
        elif 1 < length <= _WINDOW and len(shape) >= 4:
            slices = elements.sum(tuple(i for i in range(len(shape)) if i != axis), np.uint32)
            groups[axis] = np.square(slices).sum(dtype=np.uint32, keepdims=True)
    return groups


def _hash_runs(flat: np.ndarray, length: int) -> np.ndarray:
    """Hash each run of `length` neighbouring elements."""
    totals = np.cumsum(np.append(np.uint32(0), flat), dtype=np.uint32)
    return totals[length:] - totals[:-length]


def _sample(groups: np.ndarray) -> tuple[int, ...]:
    """Pick evenly spaced hashes from those that are not zero."""
    groups = groups[groups != 0]
    places = (np.arange(_SAMPLES) + 0.5) * groups.size / _SAMPLES
    return tuple(dict.fromkeys(groups[places.astype(int)].tolist())) if groups.size else ()
