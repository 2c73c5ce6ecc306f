"""The changes that a search tries, with those first that most often show a fault."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..comparison.trees import Path
from . import search
from .arguments import Argument, Role, is_step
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
_CORNERS = (
    (Edit.ZEROS, 0.0),
    (Edit.ZERO_COLUMN, 0.0),
    (Edit.REPEAT, 0.0),
    (Edit.POWER, 4.0),
    (Edit.POWER, 16.0),
    (Edit.POWER, 1e-3),
    (Edit.POWER, 1e-5),
    (Edit.SCALE, 1e3),
    (Edit.SCALE, 1e-6),
    (Edit.SIGN, 0.0),
    (Edit.SIGN, -1.0),
    (Edit.SIGN, 1.0),
    # Rows that differ in size show a statistic that is taken over the wrong axes.
    (Edit.SCALE_ROW, 1e-3),
    (Edit.SCALE_ROW, 100.0),
    (Edit.OFFSET_ROW, -100.0),
)
# These are also made to all arguments at once, since a sum or a product of two may need both to vanish.
_JOINT = ((Edit.ZERO_ROW, 0.0), (Edit.ZEROS, 0.0), (Edit.SCALE, 1e-3))
# So many exact values are tried, of those at which the programs decide.
_MOST_EDGES = 16
# No aim goes further than this factor. Beyond it lie guards such as 1e-12, which a correct program may add.
# Where both sides have a guard and disagree on it, the aim goes down to the second factor.
_MOST_SCALED, _LEAST_DISPUTED = 1e4, 1e-15
_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000)
# A Python `int` that is no step may set a size or a count of trips, and so stays under this.
_LARGEST_OFFSET = 1_000
# A counter is set around this many of the constants that it meets.
_MOST_LANDMARKS = 8
# A threshold with more leaves than this behind it is aimed at by whole arguments.
_FEW_LEAVES = 4
# So many variations make an opening change to every argument at once.
_COMBINATIONS = 4
# Primes just past the usual sizes of a block, and past 256, where bfloat16 stops counting.
_LONG_AXES = (37, 131, 521, 1031)


def planned_variations(
    space: Space, sides: Sequence[Coverage], counts: Callable[[Variation], bool]
) -> Iterator[list[Variation]]:
    """Yield the plan in stages. `counts` says whether a variation of an earlier stage could be judged.

    The reference's coverage is the last of `sides`.
    """
    floats = [x for x in space.arguments.values() if x.role is Role.FLOATS]
    wholes, leaves = _whole_arguments(floats), [paths_of(group) for group in _equal_groups(floats)]
    openers, aimed = _opening_changes(space, sides), list(_aimed_changes(space, sides))
    common = [*aimed, *_edits(_MAGNITUDES, wholes)]
    corners = [*_exact_changes(space, sides), *_edits(_CORNERS, wholes), *_shared_rows(floats)]
    yield _alone([*openers, *common, *corners, *_edits(_JOINT, [paths_of(floats)] if floats else [])])

    valid = [x for x in openers if counts((x,))]
    combined = _combinations(valid)
    others = [*openers, *common, *_edits(_MAGNITUDES, leaves)]
    yield [
        *combined,
        *_same_edits(valid),
        *_alone(Change(Edit.FILL, (x.path,), 0.5) for x in floats if x.is_constant),
        *((*base, change) for base in combined[:1] for change in common if change.edit is not Edit.SET),
        *search.draw_pairs(valid, list(dict.fromkeys(others))),
        *_alone(_edits(_MAGNITUDES, leaves)),
    ]


def long_sizes(space: Space) -> Iterator[list[Variation]]:
    """Yield, for each symbol of `shapes=`, ever longer sizes."""
    given = space.shapes.at({})
    for symbol, value in space.shapes.given.items():
        grown = space.shapes.at({symbol: value + 1})
        step = max(b - a for path in given for a, b in zip(given[path], grown[path], strict=True))
        sizes = [math.ceil(length / max(step, 1)) for length in _LONG_AXES]
        yield _alone(Change(Edit.SIZE, (), size, symbol) for size in sizes if size > 2 * value)


def _alone(changes: Iterable[Change]) -> list[Variation]:
    return [(change,) for change in dict.fromkeys(changes)]


def _combinations(openers: Sequence[Change]) -> list[Variation]:
    """Change everything at once, for a fault that hides behind several arguments."""
    by_target = collections.defaultdict(list)
    for change in openers:
        by_target[change.paths, change.symbol].append(change)
    return [tuple(x[number % len(x)] for x in by_target.values()) for number in range(_COMBINATIONS)]


def _same_edits(openers: Sequence[Change]) -> list[Variation]:
    """Make each kind of change to all that take it, as when both factors of a product must be large."""
    by_edit: dict[Edit, dict[object, Change]] = collections.defaultdict(dict)
    for change in openers:
        by_edit[change.edit].setdefault((change.paths, change.symbol), change)
    return [tuple(x.values()) for x in by_edit.values() if len(x) > 1]


def _opening_changes(space: Space, sides: Sequence[Coverage]) -> list[Change]:
    """List the changes that bring idle parts of a program into play: fills, masks, sizes and settings."""
    by_role = collections.defaultdict(list)
    for argument in space.arguments.values():
        by_role[argument.role].append(argument)
    constant = paths_of([x for x in by_role[Role.FLOATS] if x.is_constant])
    # A second moment or a variance starts at zero, and cannot take values of both signs.
    changes = [Change(Edit.FILL, constant, 0.5), Change(Edit.RAISE, constant, 1.0)] if constant else []
    for mask in by_role[Role.MASK]:
        changes += _mask_changes(mask, sides[-1])
    changes += _sizes(space, [x for side in sides for x in side.one_sided()])
    for number in by_role[Role.NUMBER]:
        changes += [Change(Edit.SET, (number.path,), x) for x in _other_numbers(float(number.values))]
    for counters in _equal_groups(by_role[Role.COUNTER]):
        changes += [Change(Edit.SET, paths_of(counters), x) for x in _other_counts(space, counters, sides)]
    for integers in _equal_groups(by_role[Role.INTEGERS]):
        changes += _integer_changes(integers, sides)
    return list(dict.fromkeys(changes))


def _mask_changes(mask: Argument, reference: Coverage) -> Iterator[Change]:
    counts = [max(mask.values.size // share, 1) for share in (3, 8)]
    yield from (Change(edit, (mask.path,), n) for n in counts for edit in (Edit.PAD, Edit.HOLES))
    # These can leave a row of scores wholly masked, which only a watched run would notice.
    if reference.is_watched and mask.values.ndim:
        yield Change(Edit.PAD_LEFT, (mask.path,), counts[0])
        yield from (Change(Edit.EMPTY, (mask.path,), is_whole) for is_whole in (0, 1))
        yield Change(Edit.PAD, (mask.path,), mask.values.size)  # One entry is left in each row.
    # Only padding is sure to be optional. Another mask may have a fixed count, or no diagonal.
    if {"sorted", "sorted downwards"} & mask.structure.names and not _is_square(mask):
        yield Change(Edit.FULL, (mask.path,))


def _is_square(argument: Argument) -> bool:
    return argument.values.ndim > 1 and argument.values.shape[-1] == argument.values.shape[-2]


def _other_numbers(value: float) -> list[float]:
    if value == 0:
        return [0.1, 0.5]
    near = [value / 2, (1 + value) / 2, value * 10, value / 100]
    # A huge limit stands for none.
    far = [math.copysign(x, value) for x in (1.0, 0.1)] if abs(value) > 100 else []
    return [x for x in (*near, *far) if math.isfinite(x)]


def _other_counts(space: Space, counters: list[Argument], sides: Sequence[Coverage]) -> list[int]:
    """List round numbers, those around the constants that a counter meets, and the last places of axes."""
    first, paths = counters[0], paths_of(counters)
    met = dict.fromkeys(x for side in reversed(sides) for path, x in side.landmarks if path in paths)
    around = [x + step for step in (0, -1, 1) for x in list(met)[:_MOST_LANDMARKS]]
    lengths = dict.fromkeys(n for x in space.arguments.values() for n in x.values.shape)
    ends = [n + step for n in list(lengths)[:3] for step in (-1, 0)]
    most = _LARGEST_OFFSET if type(first.given) is int and not is_step(first.name) else math.inf
    return [x for x in (int(first.values) + 1, *_STEPS, *around, *ends) if x <= most]


def _integer_changes(integers: list[Argument], sides: Sequence[Coverage]) -> Iterator[Change]:
    paths, values = paths_of(integers), integers[0].values
    yield from (Change(Edit.REDRAW, paths, seed) for seed in (0, 1))
    for side in sides:
        for path, marker in side.markers:
            if path in paths and (marker >= 0 or side is sides[-1]):
                edits = (Edit.PLANT, Edit.SCATTER, Edit.PLANT_ALL) if side.is_watched else (Edit.PLANT,)
                yield from (Change(edit, paths, marker) for edit in edits)
    # Only a watched run would notice a position or a repeat that the reference is not defined on.
    if not sides[-1].is_watched or values.shape[-1] < 2:
        return
    if (np.diff(values.astype(np.int64)) == 1).all():
        yield from (Change(Edit.OFFSET, paths, shift) for shift in (3, 1_000))
        yield Change(Edit.SCALE, paths, 2)
        yield Change(Edit.OFFSET_ROW, paths, 3)
        return
    if _is_distinct_by_chance(integers[0]):
        yield Change(Edit.REPEAT, paths)
    elif "distinct" in integers[0].structure.names:
        return
    for path, place in sides[-1].end_places:
        if path in paths and not values.min() <= place <= values.max():
            yield Change(Edit.PLANT if place else Edit.SCATTER, paths, place)
    # Pixels and quantised values may use all of a narrow dtype, where a sum overflows.
    if values.dtype.itemsize <= 2 and (largest := int(np.abs(values.astype(np.int64)).max())):
        yield Change(Edit.SCALE, paths, np.iinfo(values.dtype).max // largest)
    # Some classes or segments are left empty, and one gets more than its share.
    yield from (Change(Edit.CAP, paths, cap) for cap in (int(np.median(values)), int(values.min())))


def _is_distinct_by_chance(integers: Argument) -> bool:
    """Whether random draws from the same range would be expected to repeat less than once."""
    length, span = integers.values.shape[-1], int(integers.values.max()) - int(integers.values.min()) + 1
    repeats = integers.values.size * (length - 1) / (2 * span)
    return (
        "distinct" in integers.structure.names
        and length < span
        and (repeats < 1 or integers.values.ndim == 1)
    )


def _edits(edits: Sequence[tuple[Edit, float]], groups: Sequence[tuple[Path, ...]]) -> list[Change]:
    return [Change(edit, paths, amount) for edit, amount in edits for paths in groups]


def _exact_changes(space: Space, sides: Sequence[Coverage]) -> Iterator[Change]:
    """Yield changes that put one entry on the edge of a decision, or make it what the reference tests for."""
    floats = [x for x in space.arguments.values() if x.role in (Role.FLOATS, Role.NUMBER)]
    tied = {x.path: paths_of(group) for group in _equal_groups(floats) for x in group}
    changes = []
    for path, factor in (x for side in reversed(sides) if side.edges for x in side.edges.factors):
        if path in tied:
            value = factor * float(space.arguments[path].values.flat[-1])
            # The factor has rounding errors, which fewer digits remove where the edge is a round number.
            for amount in (float(f"{value:.5g}"), float(np.float32(value))):
                changes.append(Change(Edit.EXACT, tied[path], amount + 0.0))
    yield from list(dict.fromkeys(changes))[:_MOST_EDGES]
    for path, value in list(sides[-1].edges.not_finite if sides[-1].edges else ())[:_MOST_EDGES]:
        if path in tied:
            yield Change(Edit.NOT_FINITE, tied[path], 0.0 if math.isnan(value) else math.copysign(1, value))


def _shared_rows(floats: Sequence[Argument]) -> Iterator[Change]:
    """Yield changes that make two arguments agree in a row, as where a prediction meets its target."""
    whole = [x for x in floats if len(x.path) == 1 and not x.is_constant]
    for source, target in itertools.combinations(whole, 2):
        if source.values.shape[-1] == target.values.shape[-1] and source.values.ndim == target.values.ndim:
            yield Change(Edit.COPY_ROW, (target.path,), source=source.path)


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


def _aimed_changes(space: Space, sides: Sequence[Coverage]) -> Iterator[Change]:
    guards = [
        {x.threshold for x in side.one_sided() if 0 < x.threshold < x.value / _MOST_SCALED} for side in sides
    ]
    is_disputed = all(guards) and guards[0] != guards[-1]
    for comparison in (x for side in sides for x in side.one_sided()):
        yield from _aim(space, comparison, _LEAST_DISPUTED if is_disputed else 1 / _MOST_SCALED)


def _aim(space: Space, comparison: Comparison, least_scale: float) -> Iterator[Change]:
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
        if least_scale < ratio < _MOST_SCALED:
            yield Change(Edit.SCALE, paths, float(f"{ratio * (3 if ratio > 1 else 1 / 3):.1g}"))
        if is_few and 0 < abs(threshold - value) < _MOST_SCALED and abs(threshold) > 1 / _MOST_SCALED:
            yield Change(Edit.OFFSET, paths, float(f"{2 * (threshold - value):.1g}"))
