"""The collectives that a device issues, in order: comparing two schedules, and reading one from XLA."""

import collections
import dataclasses
import itertools
import linecache
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..programs.source import Source

# Rows shown on each side of the first difference.
_CONTEXT = 6

# XLA's names for collectives, and the parts of a compiled module's text.
_KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
    "recv",
    "send",
)
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*\{\n((?:  .*\n|\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?\S+ = (.+?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:to_apply|calls|condition|body|(?:true|false)_computation)=%?([\w.\-]+)")
_OPTIONS = re.compile(r"\b(replica_groups|source_target_pairs|dimensions)=(.*?)(?=, \w+=|$)")
_LAYOUT = re.compile(r"\{[^}]*\}|/\*.*?\*/")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective. `text` holds all that must agree: kind, axes, shape, dtype and options."""

    text: str
    place: str | None = dataclasses.field(default=None, compare=False)
    axes: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


@dataclasses.dataclass(frozen=True)
class Loop:
    """A schedule that is repeated. `times` is None where the data decides how often."""

    body: "Schedule"
    times: int | None


@dataclasses.dataclass(frozen=True)
class Branches:
    """Branches whose schedules differ, of which a device takes one."""

    branches: tuple["Schedule", ...]


Schedule = tuple[Collective | Loop | Branches, ...]


def loop(body: Schedule, times: int | None) -> Schedule:
    """Return the schedule of a loop, which is empty if the loop issues nothing."""
    return (Loop(body, times),) if body and times != 0 else ()


def choice(branches: Sequence[Schedule]) -> Schedule:
    """Return the schedule of a conditional. If its branches agree, it does not matter which one runs."""
    alike = all(agree(branches[0], other) for other in branches)
    return branches[0] if alike else (Branches(tuple(branches)),)


def along_axes(schedule: Schedule, axes: frozenset[str]) -> Schedule:
    """Return the part of a schedule that communicates along any of `axes`."""
    kept: list[Collective | Loop | Branches] = []
    for item in schedule:
        if isinstance(item, Loop):
            kept += loop(along_axes(item.body, axes), item.times)
        elif isinstance(item, Branches):
            kept += choice([along_axes(branch, axes) for branch in item.branches])
        elif item.axes & axes:
            kept.append(item)
    return tuple(kept)


def rows(schedule: Schedule, indent: str = "") -> Iterator[Collective]:
    """Yield the schedule's collectives one by one.

    A counted loop is written out, so that it equals its unrolled form.
    """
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
    """Return whether two schedules issue the same collectives, however their loops are rolled."""
    return left == right or all(a == b for a, b in itertools.zip_longest(rows(left), rows(right)))


def side_by_side(titles: tuple[str, str], left: Schedule, right: Schedule) -> str:
    """Format two schedules side by side around their first difference, with the source lines there."""
    pairs = enumerate(itertools.zip_longest(rows(left), rows(right)), 1)
    before = collections.deque[tuple[int, tuple[Collective | None, Collective | None]]](maxlen=_CONTEXT + 1)
    for number, pair in pairs:
        before.append((number, pair))
        if pair[0] != pair[1]:
            break
    table = [("", *titles)]
    if before[0][0] > 1:
        table.append(("...", "", ""))
    for index, both in [*before, *itertools.islice(pairs, _CONTEXT)]:
        first, second = (row.text if row else "(nothing)" for row in both)
        table.append((f"> {index}" if index == number else f" {index}", first, second))
    if next(pairs, None) is not None:
        table.append(("...", "", ""))
    margin, width = (max(len(line[column]) for line in table) for column in (0, 1))
    lines = [f"  {label:>{margin}}  {a:<{width}}   {b}".rstrip() for label, a, b in table]
    places = [f"  {t}: {row.place}" for t, row in zip(titles, pair, strict=True) if row and row.place]
    if places:
        lines += ["At the first difference:", *places]
    return "\n".join(lines)


def _first_place(schedule: Schedule) -> str | None:
    return next((row.place for row in rows(schedule)), None)


def compiled_schedule(module: str) -> Schedule:
    """Return the collectives in a compiled module's text, which lists instructions in the order in which they
    run.

    A jaxpr would not do: the compiler adds the collectives of automatic sharding, and settles their order.
    """
    found = _COMPUTATION.findall(module)
    computations = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def schedule(name: str) -> Schedule:
        return tuple(
            item for instruction in computations[name] for item in instruction_schedule(*instruction)
        )

    def instruction_schedule(result: str, operation: str, rest: str) -> Schedule:
        attributes = rest.partition(", metadata=")[0]
        called, kind = _CALLED.findall(attributes), operation.removesuffix("-start")
        if kind in _KINDS and "is_host_transfer=true" not in attributes:
            words = [kind, *(computations[reducer][-1][1] for reducer in called), _LAYOUT.sub("", result)]
            options = [
                f"{key.removeprefix('replica_')}={value}" for key, value in _OPTIONS.findall(attributes)
            ]
            return (Collective(" ".join(words + options), _place(rest, module)),)
        if operation == "conditional":
            listed = re.search(r"branch_computations=\{(.*?)\}", attributes)
            return choice(
                [schedule(name) for name in (re.findall(r"[\w.\-]+", listed[1]) if listed else called)]
            )
        inner = tuple(item for name in called for item in schedule(name))
        if operation == "while":
            count = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            return loop(inner, int(count[1]) if count else None)
        return inner

    entries = [name for entry, name, _ in found if entry]
    if not entries:
        raise NotImplementedError("Cannot read the compiled module of this JAX version: it has no ENTRY.")
    return schedule(entries[0])


def _place(attributes: str, module: str) -> str | None:
    """Return an instruction's source line, from its metadata or from the tables that head the module."""
    if inline := re.search(r'source_file="(.*?)" source_line=(\d+)', attributes):
        file, line = inline.groups()
    elif frame := re.search(r"stack_frame_id=(\d+)", attributes):
        location = _entry(module, "StackFrames", frame[1], r"\{file_location_id=(\d+)")
        line = _entry(module, "FileLocations", location, r".* line=(\d+)")
        name = _entry(module, "FileLocations", location, r"\{file_name_id=(\d+)")
        file = _entry(module, "FileNames", name, r'"(.*)"')
    else:
        return None
    file = _unescape(file)
    # A line of this package, which wraps the user's function, would tell them nothing.
    if not file or not line or Path(file).parent == Path(__file__).parent:
        return None
    return str(Source(file, int(line), linecache.getline(file, int(line)).strip()))


def _entry(module: str, table: str, key: str, pattern: str) -> str:
    start = module.find(f"\n{table}\n")
    match = re.compile(f"\n{key} {pattern}").search(module, start, module.find("\n\n", start))
    return match[1] if match and key else ""


def _unescape(text: str) -> str:
    """Undo the C escapes with which XLA writes the bytes of a path."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
