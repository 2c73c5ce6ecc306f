"""The changes that a search tries, with those first that most often show a fault."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from ..comparison.trees import Path
from .arguments import Argument, Role
from .changes import Change, Edit, Space, Variation, paths_of
from .coverage import Comparison, Coverage

# Small values meet an epsilon, and large ones a clip. `exp` overflows float32 from 89.
_MAGNITUDES = (
    (Edit.SCALE, 10.0),
    (Edit.SCALE, 1e-3),
    (Edit.ZERO_ROW, 0.0),
    (Edit.OFFSET, -8.0),
    (Edit.OFFSET, 8.0),
    (Edit.TIES, 0.0),
    (Edit.SCALE, 100.0),
    (Edit.OFFSET, 100.0),
    (Edit.OFFSET, -100.0),
    (Edit.SCALE, 0.1),
)
# No scale goes further than this factor. Beyond it lie guards such as 1e-12, which correct programs vary.
_MOST_SCALED = 1e4
_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000)
# A threshold with more leaves than this behind it is aimed at by whole arguments.
_FEW_LEAVES = 4


def opening_changes(space: Space, sides: Sequence[Coverage]) -> list[Change]:
    """List the changes that bring idle parts of a program into play: fills, masks, sizes and settings."""
    by_role = collections.defaultdict(list)
    for argument in space.arguments.values():
        by_role[argument.role].append(argument)
    constant = paths_of([x for x in by_role[Role.FLOATS] if x.is_constant])
    # A second moment or a variance starts at zero, and cannot take values of both signs.
    changes = [Change(Edit.FILL, constant, 0.5), Change(Edit.RAISE, constant, 1.0)] if constant else []
    for mask in by_role[Role.MASK]:
        counts = [max(mask.values.size // share, 1) for share in (3, 8)]
        changes += [Change(edit, (mask.path,), n) for n in counts for edit in (Edit.PAD, Edit.HOLES)]
    changes += _sizes(space, [x for side in sides for x in side.one_sided()])
    for number in by_role[Role.NUMBER]:
        value = float(number.values)
        others = (0.1, 0.5) if value == 0 else (value / 2, (1 + value) / 2, value * 10, value / 100)
        changes += [Change(Edit.SET, (number.path,), x) for x in others if math.isfinite(x)]
    for counters in _equal_groups(by_role[Role.COUNTER]):
        steps = (int(counters[0].values) + 1, *_STEPS)
        changes += [Change(Edit.SET, paths_of(counters), step) for step in steps]
    for integers in _equal_groups(by_role[Role.INTEGERS]):
        changes += [Change(Edit.REDRAW, paths_of(integers), seed) for seed in (0, 1)]
    for side in sides:
        for path, marker in side.markers:
            is_allowed = marker >= 0 or side is sides[-1]
            if is_allowed and path in paths_of(by_role[Role.INTEGERS]):
                changes.append(Change(Edit.PLANT, (path,), marker))
    return list(dict.fromkeys(changes))


def single_changes(space: Space, sides: Sequence[Coverage]) -> list[Variation]:
    """List every change that is tried alone. The reference's coverage is the last of `sides`."""
    floats = [x for x in space.arguments.values() if x.role is Role.FLOATS]
    aimed = [change for side in sides for x in side.one_sided() for change in _aim(space, x)]
    wholes = _whole_arguments(floats)
    leaves = [paths_of(group) for group in _equal_groups(floats)]
    fills = [Change(Edit.FILL, (x.path,), 0.5) for x in floats if x.is_constant]
    changes = [*opening_changes(space, sides), *aimed, *_magnitudes(wholes), *fills, *_magnitudes(leaves)]
    return [(change,) for change in dict.fromkeys(changes)]


def _magnitudes(groups: Sequence[tuple[Path, ...]]) -> list[Change]:
    return [Change(edit, paths, amount) for edit, amount in _MAGNITUDES for paths in groups]


def _equal_groups(arguments: Iterable[Argument]) -> list[list[Argument]]:
    """Equal leaves may be tied weights or copies of one counter, so they change together."""
    groups = collections.defaultdict(list)
    for x in arguments:
        groups[x.identity].append(x)
    return list(groups.values())


def _whole_arguments(floats: Sequence[Argument]) -> list[tuple[Path, ...]]:
    """Group leaves by their argument. Tied leaves go with the first of them."""
    groups: dict[object, list[Argument]] = collections.defaultdict(list)
    for tied in _equal_groups(floats):
        groups[tied[0].path[0]] += tied
    return sorted(map(paths_of, groups.values()), key=len)


def _sizes(space: Space, comparisons: Sequence[Comparison]) -> Iterator[Change]:
    """Yield the sizes that reach a comparison of positions, and then twice, one more and the least."""
    given = space.shapes.at({})
    for symbol, value in space.shapes.given.items():
        grown = space.shapes.at({symbol: value + 1})
        steps = {a: b - a for path in given for a, b in zip(given[path], grown[path], strict=True) if b > a}
        for x in comparisons:
            if x.size_to_reach and x.axis in steps:
                more = math.ceil((x.size_to_reach - x.axis) / steps[x.axis])
                yield Change(Edit.SIZE, (), value + more + 1, symbol)
    for size in (lambda n: 2 * n, lambda n: n + 1, lambda n: 1):
        for symbol, value in space.shapes.given.items():
            if size(value) != value:
                yield Change(Edit.SIZE, (), size(value), symbol)


def _aim(space: Space, comparison: Comparison) -> Iterator[Change]:
    """Yield changes that would take a value across its threshold, if it moved as an argument does."""
    value, threshold = comparison.value, comparison.threshold
    behind = [space.arguments[path] for path in comparison.paths if path in space.arguments]
    for group in _equal_groups(x for x in space.arguments.values() if x.role is Role.COUNTER):
        if any(x in behind for x in group) and abs(threshold - value) < 2**30:
            at = round(float(group[0].values) + threshold - value)
            yield from (Change(Edit.SET, paths_of(group), step) for step in (at, at + 1, at - 1, 2 * at))
    floats = [x for x in behind if x.role in (Role.FLOATS, Role.NUMBER)]
    if comparison.is_integer or not floats:
        return
    ratio = threshold / value if value else 0.0
    is_few = len(floats) <= _FEW_LEAVES
    for paths in map(paths_of, _equal_groups(floats)) if is_few else _whole_arguments(floats):
        if 1 / _MOST_SCALED < ratio < _MOST_SCALED:
            yield Change(Edit.SCALE, paths, float(f"{ratio * (3 if ratio > 1 else 1 / 3):.1g}"))
        if is_few and 0 < abs(threshold - value) < _MOST_SCALED and abs(threshold) > 1 / _MOST_SCALED:
            yield Change(Edit.OFFSET, paths, float(f"{2 * (threshold - value):.1g}"))
