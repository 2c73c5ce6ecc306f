"""A `Change` to the given arguments: how it is made, made milder, and put into words."""

import dataclasses
import enum
import math
import zlib
from collections.abc import Sequence

import msgspec
import numpy as np

from ..comparison.trees import Path
from ..reports.text import count_of, first_few
from .arguments import Argument, Arguments, Role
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
    HOLES = "holes"  # How many entries of a mask are flipped anywhere.
    REDRAW = "redraw"  # A seed.
    PLANT = "plant"  # The value that some integers take.
    SET = "set"  # The new value of a single number.
    SCALE = "scale"
    OFFSET = "offset"
    TIES = "ties"
    ZERO_ROW = "zero row"
    SIZE = "size"  # The new value of the symbol.


class Change(msgspec.Struct, frozen=True):
    """One edit of some leaves, or of one symbol of `shapes=`."""

    edit: Edit
    paths: tuple[Path, ...] = ()
    amount: float = 0.0
    symbol: str = ""


Variation = tuple[Change, ...]
"""Changes that are made together. The same variation always gives the same values."""


@dataclasses.dataclass(frozen=True)
class Space:
    """The inputs that a search may reach from the given ones."""

    arguments: Arguments
    shapes: Shapes

    def values(self, variation: Variation) -> dict[Path, np.ndarray]:
        """Return the leaves that a variation changes. There are none if it cannot keep their structure."""
        sizes = {x.symbol: int(x.amount) for x in variation if x.edit is Edit.SIZE}
        paths = [path for x in variation for path in x.paths]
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
                after = _apply(change, argument, before.astype(np.float64))
                if after is not None and not np.array_equal(after, before):
                    changed[argument.path] = after
        return changed

    def strengths(self, change: Change) -> int:
        """Count the steps from no change to this one."""
        if change.edit in (Edit.PAD, Edit.HOLES):
            return int(change.amount)
        if change.edit is Edit.SIZE or (change.edit is Edit.SET and self._is_counter(change)):
            return int(abs(change.amount - self._start(change)))
        return _STRENGTHS if change.edit in (Edit.SCALE, Edit.OFFSET) else 1

    def milder(self, change: Change, strength: int) -> Change:
        """Return the change at one of its steps, the last of which is the change itself."""
        share = strength / self.strengths(change)
        if share == 1:
            return change
        if change.edit in (Edit.SCALE, Edit.OFFSET):
            amount = change.amount**share if change.edit is Edit.SCALE else change.amount * share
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
                phrases.append(f"each of {names} {words}" if changed[1:] else f"{names} {words}")
        return phrases

    def _is_counter(self, change: Change) -> bool:
        return self.arguments[change.paths[0]].role is Role.COUNTER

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


def _apply(change: Change, argument: Argument, x: np.ndarray) -> np.ndarray | None:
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
        case Edit.REDRAW if "distinct" in argument.structure.names and x.min() < x.max():
            x = rng.permuted(x, axis=-1)
        case Edit.REDRAW if x.min() == x.max():  # Such as segments or token types, which come in runs.
            x = x + np.sort(rng.integers(0, 2, x.shape))
        case Edit.REDRAW:
            x = np.rint(rng.uniform(x.min(), x.max(), x.shape))
        case Edit.PLANT:
            x = x.copy()
            x[..., -max(x.shape[-1] // 4, 1) :] = amount
            if amount < 0:  # The reference looks for this marker, so it is allowed whatever the signs were.
                return x.astype(argument.values.dtype)
        case Edit.SET:
            x = np.asarray(float(amount))
        case Edit.SCALE:
            x = x * amount
        case Edit.OFFSET:
            x = x + amount
        case Edit.TIES:
            step = 2.0 ** np.round(np.log2(x.std() or 1.0))
            x = np.rint(x / step) * step
            if x.shape[-1] > 2:  # Rounding seldom ties the largest two, which most decisions compare.
                np.put_along_axis(x, np.argsort(x)[..., -2:], x.max(-1, keepdims=True), -1)
        case Edit.ZERO_ROW:
            x = x.copy()
            x[(-1,) * max(x.ndim - 1, 1)] = 0
    # Restoring a sign would reflect shifted values, and then the change would not be what it is called.
    restored = argument.structure.impose(x)
    is_reflected = restored is not None and (x * restored.astype(np.float64) < 0).any()
    return None if is_reflected and change.edit in (Edit.OFFSET, Edit.SET) else restored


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
        case Edit.PAD | Edit.HOLES:
            value = "false" if before.any() else "true"
            more = "more " if before.any() and not before.all() else ""
            return f"has {count_of(flips, f'{more}{value} entry', f'{more}{value} entries')}"
        case Edit.REDRAW:
            return f"has other integers from {after.min()} to {after.max()}"
        case Edit.PLANT:
            return f"has {change.amount:.0f} in {count_of(flips, 'more entry', 'more entries')}"
        case Edit.SET:
            return f"is {float(after):.7g} in place of {float(before):.7g}"
        case Edit.SCALE:
            return f"is scaled by {change.amount:g}"
        case Edit.OFFSET:
            return f"is shifted by {change.amount:g}"
        case Edit.TIES:
            return "is rounded, so that it has ties and zeros"
    return "ends in a row of zeros" if after.ndim > 1 else "ends in a zero"


def paths_of(arguments: Sequence[Argument]) -> tuple[Path, ...]:
    return tuple(x.path for x in arguments)
