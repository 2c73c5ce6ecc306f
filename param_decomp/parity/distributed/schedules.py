"""A schedule: the collectives that a device issues, in order, and a table of where two schedules differ."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

# Rows shown on each side of the first difference.
_CONTEXT = 6


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective. `text` holds all that must agree: kind, axes, shape, dtype and options."""

    text: str
    place: str | None = dataclasses.field(default=None, compare=False)
    axes: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


@dataclasses.dataclass(frozen=True)
class Loop:
    """`body`, so many `times`; None where the data decides."""

    body: "Schedule"
    times: int | None


@dataclasses.dataclass(frozen=True)
class Branches:
    """Branches whose schedules differ, of which a device takes one."""

    branches: tuple["Schedule", ...]


Schedule = tuple[Collective | Loop | Branches, ...]


def loop(body: Schedule, times: int | None) -> Schedule:
    """The schedule of a loop, which is empty if the loop issues nothing."""
    return (Loop(body, times),) if body and times != 0 else ()


def choice(branches: Sequence[Schedule]) -> Schedule:
    """The schedule of a conditional. If its branches agree, it does not matter which one runs."""
    alike = all(agree(branches[0], other) for other in branches)
    return branches[0] if alike else (Branches(tuple(branches)),)


def over(schedule: Schedule, axes: frozenset[str]) -> Schedule:
    """The part of a schedule that communicates along any of `axes`."""
    kept: list[Collective | Loop | Branches] = []
    for item in schedule:
        if isinstance(item, Loop):
            kept += loop(over(item.body, axes), item.times)
        elif isinstance(item, Branches):
            kept += choice([over(branch, axes) for branch in item.branches])
        elif item.axes & axes:
            kept.append(item)
    return tuple(kept)


def rows(schedule: Schedule, indent: str = "") -> Iterator[Collective]:
    """The schedule in full. A counted loop is written out, so that it equals its unrolled form."""
    for item in schedule:
        if isinstance(item, Collective):
            yield dataclasses.replace(item, text=indent + item.text) if indent else item
        elif isinstance(item, Branches):
            for index, branch in enumerate(item.branches):
                yield Collective(f"{indent}branch {index}:", _first_place(branch))
                yield from rows(branch, indent + "  ")
        elif item.times is None:
            yield Collective(f"{indent}while:", _first_place(item.body))
            yield from rows(item.body, indent + "  ")
        else:
            for _ in range(item.times):
                yield from rows(item.body, indent)


def agree(left: Schedule, right: Schedule) -> bool:
    """Whether two schedules issue the same collectives, however their loops are rolled."""
    return left == right or all(a == b for a, b in itertools.zip_longest(rows(left), rows(right)))


def side_by_side(titles: tuple[str, str], left: Schedule, right: Schedule) -> str:
    """Two schedules that differ, around their first difference, and the source lines there."""
    pairs = enumerate(itertools.zip_longest(rows(left), rows(right)), 1)
    before = collections.deque[tuple[int, tuple[Collective | None, Collective | None]]](maxlen=_CONTEXT + 1)
    for number, pair in pairs:
        before.append((number, pair))
        if pair[0] != pair[1]:
            break
    table = [("", *titles)] + [("...", "", "")] * (before[0][0] > 1)
    for index, both in [*before, *itertools.islice(pairs, _CONTEXT)]:
        first, second = (row.text if row else "(nothing)" for row in both)
        table.append((f"{'>' * (index == number)} {index}", first, second))
    table += [("...", "", "")] * (next(pairs, None) is not None)
    margin, width = (max(len(line[column]) for line in table) for column in (0, 1))
    lines = [f"  {mark:>{margin}}  {a:<{width}}   {b}".rstrip() for mark, a, b in table]
    places = [f"  {t}: {row.place}" for t, row in zip(titles, pair, strict=True) if row and row.place]
    return "\n".join(lines + ["At the first difference:"] * bool(places) + places)


def _first_place(schedule: Schedule) -> str | None:
    return next((row.place for row in rows(schedule)), None)
