"""Finding the recorded values behind arrays that reached an assertion through NumPy.

They are found by their elements. But saved outputs can have the very bits of today's, so a side only counts
as computed if it was not loaded, and a value with its elements left JAX that no other side accounts for.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ..comparison.host import flat_float64
from ..comparison.tolerances import is_inexact
from ..programs import moves
from ..programs.jax_internals import EagerCall
from ..progress import advance
from .comparisons import Comparison, Operand, Origin
from .history import Export, History, Value, copy_to_host
from .literals import significant_digits

# One search looks through at most so many values, and so many of their elements.
_MOST_VALUES, _MOST_ELEMENTS = 1024, 1 << 22
# Numbers with so few digits are equal by chance.
_ROUND = 3


class Origins:
    """Gives each side of a test's comparisons its origin, and links the inputs that came back from NumPy."""

    def __init__(self, history: History, comparisons: Sequence[Comparison]) -> None:
        self._history, self._spent, self._returned = history, set[Export](), set[Value]()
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
                if not any(map(is_computed, leaf.sides)):
                    self._find_tested(side, moment)
        for moment, side in ((moment, side) for moment, leaf in leaves for side in leaf.sides):
            if not is_computed(side) and self._may_be_a_copy(side.values):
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
                if np.array_equal(self._flat(other), flat_float64(values)) and self._may_be_a_copy(values):
                    self._returned.add(other)
                    return other
        return value

    def went_to_numpy(self, value: Value) -> bool:
        """Return whether a value left JAX for NumPy to compute with, and not for an assertion or for JAX."""
        return value in self._read_by_numpy and value not in self._returned

    @functools.cached_property
    def _read_by_numpy(self) -> set[Value]:
        return {x.value for x in self._history.exports} - {x.value for x in self._spent}

    def _may_be_a_copy(self, values: np.ndarray) -> bool:
        return not (_is_round(values) or self._history.is_saved(values))

    def _find_tested(self, side: Operand, moment: int) -> None:
        exports = self._unspent(moment) + [x for x in self._spent if x.serial < moment]
        origin = self._find(side, (x.value for x in exports), is_tested=True)
        if origin is None and not _is_round(side.values):
            # NumPy reads a JAX array unseen in `np.stack`, for one.
            origin = self._find(side, (x for x in self._recent if x.serial < moment))
        if origin:
            side.origin = origin
            latest = {export.value: export for export in exports[::-1]}
            self._spent.update(latest[value] for value in origin.values if value in latest)

    @functools.cached_property
    def _recent(self) -> list[Value]:
        return self._history.recent_values()

    def _unspent(self, moment: int) -> list[Export]:
        return [x for x in reversed(self._history.exports) if x.serial < moment and x not in self._spent]

    def _find(self, side: Operand, values: Iterable[Value], is_tested: bool = False) -> Origin | None:
        """Find one value that equals a side, or else some that hold its elements between them.

        A list that is under test may hold plain numbers among its computed ones.
        """
        advance()
        if not is_inexact(side.values.dtype):
            return None
        wanted, pool, room = flat_float64(side.values), dict[Value, None](), _MOST_ELEMENTS
        for value in (x for x in values if x.is_float and x.is_readable and x.size):
            if value.size == wanted.size and np.array_equal(self._flat(value), wanted, equal_nan=True):
                return Origin((value,))
            pool[value], room = None, room - value.size
            if room < 0 or len(pool) == _MOST_VALUES:
                break
        if not pool or (_is_round(side.values) and not is_tested):
            return None
        counts = {x: np.count_nonzero(np.isin(self._flat(x), wanted)) for x in pool}
        # An element that several values hold, such as a zero, goes to the one that holds most of the others.
        sources = [*sorted(filter(counts.get, pool), key=lambda x: -counts[x]), Value(side.values)]
        elements = np.concatenate([*map(self._flat, sources[:-1]), wanted])
        order = np.argsort(elements, kind="stable")
        index = order[np.searchsorted(elements, wanted, sorter=order)]
        ends = np.cumsum([x.size for x in sources])
        holders = np.searchsorted(ends, index, side="right")
        if np.mean(holders[np.isfinite(wanted)] == len(sources) - 1) > (0.5 if is_tested else 0):
            return None
        is_used = np.isin(np.arange(len(sources)), holders)
        skipped = np.cumsum([0 if used else x.size for x, used in zip(sources, is_used, strict=True)])
        return Origin(tuple(itertools.compress(sources, is_used)), index - skipped[holders])


def is_computed(side: Operand) -> bool:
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
