"""A `Change` to the given arguments: how it is made, made milder, and put into words."""

import dataclasses
import enum
import functools
import math
import zlib
from collections.abc import Sequence

import jax.numpy as jnp
import msgspec
import numpy as np

from ..comparison.trees import Path
from ..reports.text import count_of, first_few
from .arguments import Argument, Arguments, Role
from .relations import Relation, relations_of
from .shapes import Shapes, resize

# An entry this large stands for minus infinity, as in an additive mask, and stays where it is.
_FILL = 1e8
# No array grows past this many elements, unless it was given larger.
_MOST_ELEMENTS = 1 << 24
# A scale or an offset is shrunk in this many steps.
_STRENGTHS = 8


class Edit(enum.Enum):
    """What a change does. The comment says what its amount is."""

    FILL = "fill"  # The spread of random values around a constant.
    RAISE = "raise"  # The most that is added to a constant at random.
    PAD = "pad"  # How many entries of a mask are flipped at the ends of its rows.
    PAD_LEFT = "pad left"  # The same at their starts.
    HOLES = "holes"  # How many entries of a mask are flipped anywhere.
    EMPTY = "empty"  # 1 to flip all of a mask, and 0 for its last row.
    FULL = "full"
    REDRAW = "redraw"  # A seed.
    CAP = "cap"  # The value to which all larger integers are lowered.
    PLANT = "plant"  # The value that some integers take at the ends of their rows.
    SCATTER = "scatter"  # The same, anywhere.
    PLANT_ALL = "plant all"  # The same, everywhere.
    SET = "set"  # The new value of a single number.
    SCALE = "scale"
    OFFSET = "offset"
    POWER = "power"  # The exponent, for values from 0 to 1.
    SIGN = "sign"  # The sign that all entries take, or 0 to turn each.
    SCALE_ROW = "scale row"
    OFFSET_ROW = "offset row"
    EXACT = "exact"  # The new value of the last entry.
    NOT_FINITE = "not finite"  # The same, by the sign of an infinity, or 0 for NaN.
    TIES = "ties"
    ZERO_ROW = "zero row"
    ZERO_COLUMN = "zero column"
    ZEROS = "zeros"
    REPEAT = "repeat"
    COPY_ROW = "copy row"
    SIZE = "size"  # The new value of the symbol.


PLANTINGS = (Edit.PLANT, Edit.SCATTER, Edit.PLANT_ALL)
_FLIPS = (Edit.PAD, Edit.PAD_LEFT, Edit.HOLES)
_SHIFTS = (Edit.OFFSET, Edit.OFFSET_ROW)
_GRADUAL = (Edit.SCALE, Edit.SCALE_ROW, Edit.POWER, *_SHIFTS)
# These hold entry by entry, so one entry that is missing leaves them true of the rest.
_OF_ENTRIES = {"not negative", "not positive", "positive", "negative", "at most 1", "under 1", "whole"}


class Change(msgspec.Struct, frozen=True):
    """One edit of some leaves, or of one symbol of `shapes=`. `source` is the leaf that a row comes from."""

    edit: Edit
    paths: tuple[Path, ...] = ()
    amount: float = 0.0
    symbol: str = ""
    source: Path = ()


Variation = tuple[Change, ...]
"""Changes that are made together. The same variation always gives the same values."""


@dataclasses.dataclass(frozen=True)
class Space:
    """The inputs that a search may reach from the given ones."""

    arguments: Arguments
    shapes: Shapes

    @functools.cached_property
    def _relations(self) -> list[Relation]:
        return relations_of(self.arguments)

    def values(self, variation: Variation) -> dict[Path, np.ndarray]:
        """Return the leaves that a variation changes. There are none if it cannot keep their structure."""
        sizes = {x.symbol: int(x.amount) for x in variation if x.edit is Edit.SIZE}
        paths = [path for x in variation for path in (*x.paths, x.source) if path]
        if not (sizes.keys() <= self.shapes.given.keys() and self.arguments.keys() >= set(paths)):
            return {}  # It was stored by a run that allowed more.
        changed = {}
        for path, shape in self.shapes.at(sizes).items():
            argument = self.arguments[path]
            if shape == argument.values.shape:
                continue
            if min(shape) < 1 or math.prod(shape) > max(_MOST_ELEMENTS, 2 * argument.values.size):
                return {}
            if (resized := _with_structure(argument, resize(argument, shape, _rng(argument)))) is None:
                return {}
            changed[path] = resized
        for change in variation:
            for argument in map(self.arguments.__getitem__, change.paths):
                before = changed.get(argument.path, argument.values)
                source = self.arguments[change.source or argument.path]
                after = _apply(change, argument, before, changed.get(source.path, source.values))
                if after is not None and not np.array_equal(after, before):
                    changed[argument.path] = after
        return changed if all(x.holds(changed) for x in self._relations) else {}

    def strengths(self, change: Change) -> int:
        """Count the steps from no change to this one."""
        if change.edit in _FLIPS:
            return int(change.amount)
        if change.edit is Edit.SIZE or (change.edit in (Edit.SET, Edit.OFFSET) and self._is_whole(change)):
            return int(abs(change.amount - self._start(change)))
        return _STRENGTHS if change.edit in _GRADUAL and not self._is_whole(change) else 1

    def milder(self, change: Change, strength: int) -> Change:
        """Return the change at one of its steps, the last of which is the change itself."""
        share = strength / self.strengths(change)
        if share == 1:
            return change
        if change.edit in _GRADUAL and not self._is_whole(change):
            amount = change.amount * share if change.edit in _SHIFTS else change.amount**share
            return msgspec.structs.replace(change, amount=float(f"{amount:.2g}"))
        start = self._start(change)
        return msgspec.structs.replace(change, amount=round(start + (change.amount - start) * share))

    def are_tied(self, change: Change) -> bool:
        """Whether a change has at most one leaf, or leaves that are equal and so must stay together."""
        arguments = [self.arguments[path] for path in change.paths]
        return len(arguments) < 2 or len({x.identity for x in arguments}) < len(arguments)

    def describe(self, variation: Variation) -> list[str]:
        """Say how a variation's inputs differ from the given ones."""
        sizes = tuple(x for x in variation if x.edit is Edit.SIZE)
        phrases = [f"`{x.symbol}` is {x.amount:.0f} in place of {self.shapes.given[x.symbol]}" for x in sizes]
        resized, values = self.values(sizes), self.values(variation)
        for change in variation:
            changed = [self.arguments[path] for path in change.paths if path in values]
            if changed:
                names = ", ".join(first_few([f"`{x.name}`" for x in changed], 2))
                first = changed[0]
                words = _words(change, resized.get(first.path, first.values), values[first.path])
                words += f" `{self.arguments[change.source].name}`" if change.source else ""
                phrases.append(f"each of {names} {words}" if changed[1:] else f"{names} {words}")
        return phrases

    def _is_whole(self, change: Change) -> bool:
        return self.arguments[change.paths[0]].role in (Role.COUNTER, Role.INTEGERS)

    def _start(self, change: Change) -> float:
        if change.edit is Edit.SIZE:
            return self.shapes.given[change.symbol]
        return float(self.arguments[change.paths[0]].values) if change.edit is Edit.SET else 0.0


def _rng(argument: Argument, seed: float = 0) -> np.random.Generator:
    """Make the generator of one leaf's draws. Tied leaves get the same."""
    return np.random.default_rng([zlib.crc32(argument.identity), int(seed)])


def _with_structure(argument: Argument, values: np.ndarray) -> np.ndarray | None:
    """Impose an argument's structure on resized values, but for the entries that stand for infinities."""
    if (fills := ~(np.abs(values) < _FILL)).any() and argument.role is Role.FLOATS:
        return values.astype(argument.values.dtype) if not fills.all() else None
    return argument.structure.without("distinct").impose(values)  # `resize` keeps that while it can.


def _apply(change: Change, argument: Argument, before: np.ndarray, source: np.ndarray) -> np.ndarray | None:
    x, structure, last_row = before.astype(np.float64), argument.structure, (-1,) * max(before.ndim - 1, 1)
    rng, amount = _rng(argument, change.amount if change.edit is Edit.REDRAW else 0), change.amount
    if argument.role is Role.FLOATS and not (np.abs(x) < _FILL).all():
        return None  # An additive mask means what it does only at its own values.
    match change.edit:
        case Edit.FILL:
            spread = amount * rng.standard_normal(x.shape)
            x = x * np.exp(spread) if x.any() else spread
        case Edit.RAISE:
            x = x + amount * rng.uniform(0.1, 1, x.shape)
        case Edit.PAD | Edit.HOLES:
            x = _flip(x, int(amount), change.edit is Edit.PAD, rng)
        case Edit.PAD_LEFT:
            x = _flip(x[..., ::-1], int(amount), True, rng)[..., ::-1]
        case Edit.EMPTY:
            x[() if amount or x.ndim < 2 else last_row] = 1 - x.max()
            # A causal mask has a full diagonal only until it meets padding.
            structure = structure.without("unit diagonal", "positive pivots")
        case Edit.FULL:
            x = np.ones_like(x)
        case Edit.CAP:
            x = np.minimum(x, amount)
        case Edit.REDRAW if "distinct" in argument.structure.names and x.min() < x.max():
            x = rng.permuted(x, axis=-1)
        case Edit.REDRAW if x.min() == x.max() > 1:  # Such as lengths, which may only get shorter.
            x = rng.integers(1, x.max() + 1, x.shape).astype(np.float64)
        case Edit.REDRAW if x.min() == x.max():  # Such as segments or token types, which come in runs.
            x = x + np.sort(rng.integers(0, 2, x.shape))
        case Edit.REDRAW:
            x = np.rint(rng.uniform(x.min(), x.max(), x.shape))
        case Edit.PLANT | Edit.SCATTER | Edit.PLANT_ALL:
            # A program looks for this marker, so it is allowed whatever the signs and the order were.
            x[_places_of_marker(change.edit, x.shape, rng)] = amount
            if not (before.dtype.kind == "u" and amount < 0):
                structure = structure.without("not negative", "positive", "at most 1", "under 1", "distinct")
            structure = structure.without("not positive", "negative", "strictly monotonic")
            if change.edit is Edit.PLANT and amount <= 0:
                structure = structure.without("sorted")
        case Edit.SET:
            x = np.asarray(float(amount))
        case Edit.SCALE:
            x = x * amount
            if amount < 1 and np.median(np.abs(x)) < jnp.finfo(before.dtype).tiny <= np.median(
                np.abs(before)
            ):
                return None  # Most of it would underflow.
        case Edit.POWER:
            if "at most 1" not in structure.names:
                return None
            x = x**amount
        case Edit.OFFSET:
            x = x + amount
        case Edit.SIGN:
            if "orthogonal" in structure.names or not x.min() < 0 < x.max():
                return None  # A rotation would become a reflection, or a sign be lost.
            x = amount * np.abs(x) if amount else -x
        case Edit.SCALE_ROW if x.ndim > 1:
            x[last_row] *= amount
        case Edit.OFFSET_ROW if x.ndim > 1:
            x[last_row] += amount
        case Edit.EXACT:
            x.flat[-1] = amount
        case Edit.NOT_FINITE:
            loses_sign = amount and structure.names - {"whole"}
            x.flat[-1] = amount * math.inf
            return None if loses_sign or structure.names - _OF_ENTRIES else x.astype(before.dtype)
        case Edit.TIES:
            step = 2.0 ** np.round(np.log2(x.std() or 1.0))
            x = np.rint(x / step) * step
            if x.shape[-1] > 2:  # Rounding seldom ties the largest two, which most decisions compare.
                np.put_along_axis(x, np.argsort(x)[..., -2:], x.max(-1, keepdims=True), -1)
        case Edit.ZERO_ROW:
            x[last_row] = 0
        case Edit.ZERO_COLUMN if x.ndim > 1:
            x[..., -1] = 0
        case Edit.ZEROS:
            x = np.zeros_like(x)
        case Edit.REPEAT if argument.role is Role.INTEGERS:
            x[..., -1], structure = x[..., 0], structure.without("distinct", "strictly monotonic")
        case Edit.REPEAT:
            x[last_row] = x[(*last_row[1:], 0)]
        case Edit.COPY_ROW if x[last_row].shape == source[last_row].shape:
            x[last_row] = source[last_row]
    # Restoring a sign would reflect shifted values, and then the change would not be what it is called.
    restored = structure.impose(x)
    is_reflected = restored is not None and (x * restored.astype(np.float64) < 0).any()
    return None if is_reflected and change.edit in (*_SHIFTS, Edit.SET, Edit.EXACT) else restored


def _places_of_marker(edit: Edit, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Mark the ends of rows, by different amounts, or some entries anywhere, or all."""
    if edit is Edit.PLANT_ALL:
        return np.ones(shape, bool)
    counts = rng.integers(1, max(shape[-1] // 2, 1) + 1, (*shape[:-1], 1))
    ends = np.arange(shape[-1]) >= shape[-1] - counts
    return ends if edit is Edit.PLANT else rng.permuted(ends, axis=-1)


def _flip(mask: np.ndarray, count: int, at_ends: bool, rng: np.random.Generator) -> np.ndarray:
    """Clear entries of a mask, or set those of an empty one. Each row keeps its first live entry."""
    if not mask.ndim:
        return np.asarray(1 - mask)
    live = mask == mask.max()
    rank = np.cumsum(live, -1)
    # Rows are padded at different rates, so that their lengths differ.
    from_end = (rank[..., -1:] - rank + 1) * rng.uniform(1, 3, (*mask.shape[:-1], 1))
    order = np.where(live & (rank > 1), from_end if at_ends else rng.random(mask.shape), np.inf)
    chosen = np.argsort(order, axis=None, kind="stable")[: min(count, int(np.isfinite(order).sum()))]
    flipped = mask.copy()
    flipped.flat[chosen] = 1 - mask.max()
    return flipped


def _words(change: Change, before: np.ndarray, after: np.ndarray) -> str:
    flips = int((before != after).sum())
    match change.edit:
        case Edit.FILL | Edit.RAISE:
            return "is filled with random values"
        case Edit.EMPTY:
            row = "" if change.amount or after.ndim < 2 else " in its last row"
            return f"is all {'false' if before.any() else 'true'}{row}"
        case Edit.PAD | Edit.PAD_LEFT | Edit.HOLES:
            start = " at the start of a row" if change.edit is Edit.PAD_LEFT else ""
            value = "false" if before.any() else "true"
            more = "more " if before.any() and not before.all() else ""
            return f"has {count_of(flips, f'{more}{value} entry', f'{more}{value} entries')}{start}"
        case Edit.FULL:
            return "is all true"
        case Edit.CAP:
            return f"is capped at {change.amount:.0f}"
        case Edit.SIGN:
            return (
                f"is made {'positive' if change.amount > 0 else 'negative'}"
                if change.amount
                else "is negated"
            )
        case Edit.SCALE_ROW:
            return f"has its last row scaled by {change.amount:g}"
        case Edit.OFFSET_ROW:
            return f"has its last row shifted by {change.amount:g}"
        case Edit.EXACT | Edit.NOT_FINITE:
            return f"{'ends in' if after.ndim else 'is'} exactly {float(after.flat[-1]):.7g}"
        case Edit.REDRAW:
            return f"has other integers from {after.min()} to {after.max()}"
        case Edit.PLANT | Edit.SCATTER | Edit.PLANT_ALL:
            return f"has {change.amount:.0f} in {count_of(flips, 'more entry', 'more entries')}"
        case Edit.SET:
            return f"is {float(after):.7g} in place of {float(before):.7g}"
        case Edit.SCALE:
            return f"is scaled by {change.amount:g}"
        case Edit.OFFSET:
            return f"is shifted by {change.amount:g}"
        case Edit.TIES:
            return "is rounded, so that it has ties and zeros"
        case Edit.POWER:
            return f"is moved towards {int(change.amount < 1)} by a power of {change.amount:g}"
        case Edit.ZERO_COLUMN:
            return "ends in a column of zeros"
        case Edit.ZEROS:
            return "is all zeros"
        case Edit.REPEAT:
            return f"repeats {'a row' if after.ndim > 1 and after.dtype.kind not in 'iu' else 'an entry'}"
        case Edit.COPY_ROW:
            return f"ends in the same {'row' if after.ndim > 1 else 'entry'} as"
    return "ends in a row of zeros" if after.ndim > 1 else "ends in a zero"


def paths_of(arguments: Sequence[Argument]) -> tuple[Path, ...]:
    return tuple(x.path for x in arguments)
