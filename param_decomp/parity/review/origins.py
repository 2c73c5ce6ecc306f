"""Finding the recorded values behind arrays that reached an assertion through NumPy.

They are found by their elements. But saved outputs can have the very bits of today's, so a side only counts
as computed if a value with its elements left JAX, and no other side of an assertion accounts for that.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ..comparison.host import flat_float64
from ..comparison.tolerances import is_inexact
from ..programs import moves
from ..programs.jax_internals import EagerCall
from .comparisons import Comparison, Operand, Origin
from .history import Export, History, Value, copy_to_host
from .literals import significant_digits

# One search looks through at most so many values, and so many of their elements.
_MOST_VALUES, _MOST_ELEMENTS = 256, 1 << 23
# Numbers with so few digits are equal by chance.
_ROUND = 3


class Origins:
    """Gives each side of a test's comparisons its origin, and links the inputs that came back from NumPy."""

    def __init__(self, history: History, comparisons: Sequence[Comparison]) -> None:
        self._history, self._spent = history, set[Export]()
        self._flat = functools.lru_cache(_MOST_VALUES)(lambda value: flat_float64(copy_to_host(value.data)))
        leaves = [(comparison.moment, leaf) for comparison in comparisons for leaf in comparison.leaves]
        for side in (side for _, leaf in leaves for side in leaf.sides if side.export):
            assert side.export is not None
            if origin := self._find(side, [side.export.value]):
                side.origin = origin
                self._spent.add(side.export)
        for moment, leaf in leaves:
            # One side is under test, and so was computed. It may take any value that has its elements.
            for side in leaf.sides:
                if not any(map(_is_computed, leaf.sides)):
                    self._find_tested(side, moment)
        for moment, side in ((moment, side) for moment, leaf in leaves for side in leaf.sides):
            if not _is_computed(side) and not _is_round(side.values):
                side.origin = self._find(side, (x.value for x in self._unspent(moment))) or side.origin

    def source_of(self, value: Value) -> Value:
        """Return the JAX value that an input is a copy of, or else the input itself."""
        if value.call or value.is_forgotten or not (value.is_float and value.is_readable):
            return value
        shape, dtype = np.shape(value.data), getattr(value.data, "dtype", None)
        for other in (export.value for export in self._unspent(value.serial)):
            is_alike = other.call and isinstance(other.call.run, EagerCall) and other.is_readable
            if is_alike and (other.data.shape, other.data.dtype) == (shape, dtype):
                values = copy_to_host(value.data)
                if np.array_equal(self._flat(other), flat_float64(values)) and not _is_round(values):
                    return other
        return value

    def _find_tested(self, side: Operand, moment: int) -> None:
        exports = self._unspent(moment) + [x for x in self._spent if x.serial < moment]
        origin = self._find(side, (x.value for x in exports))
        if origin is None and not _is_round(side.values):
            # NumPy reads a JAX array unseen in `np.stack`, for one.
            origin = self._find(side, (x for x in self._recent if x.serial < moment))
        if origin:
            side.origin = origin
            self._spent.update(
                filter(None, (next((x for x in exports if x.value is v), None) for v in origin.values))
            )

    @functools.cached_property
    def _recent(self) -> list[Value]:
        return self._history.recent_values()

    def _unspent(self, moment: int) -> list[Export]:
        return [x for x in reversed(self._history.exports) if x.serial < moment and x not in self._spent]

    def _find(self, side: Operand, values: Iterable[Value]) -> Origin | None:
        """Find one value that equals a side, or else some that hold its elements between them."""
        if not is_inexact(side.values.dtype):
            return None
        wanted, pool, room = flat_float64(side.values), dict[Value, None](), _MOST_ELEMENTS
        for value in (x for x in values if x.is_float and x.is_readable and x.size):
            if value.size == wanted.size and np.array_equal(self._flat(value), wanted, equal_nan=True):
                return Origin((value,))
            pool[value], room = None, room - value.size
            if room < 0 or len(pool) == _MOST_VALUES:
                break
        if _is_round(side.values):
            return None
        index, sources, offset = np.full(wanted.size, -1), [], 0
        # The largest element is the least likely to be a zero, which many values hold.
        while (missing := np.flatnonzero(index < 0)).size:
            probe = wanted[missing[np.argmax(np.nan_to_num(np.abs(wanted[missing]), posinf=0))]]
            if (source := next((x for x in pool if (self._flat(x) == probe).any()), None)) is None:
                return None
            flat = self._flat(source)
            order = np.argsort(flat, kind="stable")
            places = order[np.searchsorted(flat, wanted[missing], sorter=order).clip(max=flat.size - 1)]
            is_found = flat[places] == wanted[missing]
            index[missing[is_found]] = offset + places[is_found]
            sources.append(source)
            offset += flat.size
        return Origin(tuple(sources), index)


def _is_computed(side: Operand) -> bool:
    """Return whether a side comes from a recorded call that did more than copy an array from NumPy."""
    if side.origin is None:
        return False
    value = side.origin.values[0]
    while (
        value.call and isinstance(run := value.call.run, EagerCall) and run.name in moves.COPIES | moves.CASTS
    ):
        value = value.call.operands[value.position]
    return bool(value.call or value.is_forgotten or value.gap)


def _is_round(values: np.ndarray) -> bool:
    return significant_digits(values, _ROUND) is not None
