"""The collectives that a device issues, in order: comparing two schedules, and reading one from XLA."""

import collections
import dataclasses
import graphlib
import itertools
import linecache
import re
from collections.abc import Hashable, Iterator, Sequence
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
# XLA merges several of one of these kinds into one instruction, which pairs its operands by position.
_MERGED = ("all-gather", "all-reduce", "reduce-scatter")
_NAME = re.compile(r"%([\w.\-]+)")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*\{\n((?:  .*\n|\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%?(\S+) = (.+?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:to_apply|calls|condition|body|(?:true|false)_computation)=%?([\w.\-]+)")
_OPTIONS = re.compile(r"\b(replica_groups|source_target_pairs|dimensions)=(.*?)(?=, \w+=|$)")
_LAYOUT = re.compile(r"\{[^}]*\}|/\*.*?\*/")


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective. `text` holds all that must agree: kind, axes, shape, dtype and options.

    Its operand may differ by rank. Two that share one of their `labels` are taken for the same quantity.
    """

    text: str
    place: str | None = dataclasses.field(default=None, compare=False)
    axes: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    labels: frozenset[Hashable] = frozenset()


@dataclasses.dataclass(frozen=True)
class Loop:
    """A schedule that is repeated. `times` is None where the data decides how often."""

    body: "Schedule"
    times: int | None


@dataclasses.dataclass(frozen=True)
class Branches:
    """Branches of which a device takes one. If they `are_alike`, they differ in their operands at most."""

    branches: tuple["Schedule", ...]
    are_alike: bool


Schedule = tuple[Collective | Loop | Branches, ...]


def loop(body: Schedule, times: int | None) -> Schedule:
    """Return the schedule of a loop, which is empty if the loop issues nothing."""
    return (Loop(body, times),) if body and times != 0 else ()


def choice(branches: Sequence[Schedule]) -> Schedule:
    """Return the schedule of a conditional. If its branches agree, it does not matter which one runs."""
    if all(other == branches[0] for other in branches):
        return branches[0]
    return (Branches(tuple(branches), all(agree(branches[0], other) for other in branches)),)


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
        elif isinstance(item, Branches) and item.are_alike:
            for each in zip(*(rows(branch, indent) for branch in item.branches), strict=True):
                yield dataclasses.replace(each[0], labels=frozenset().union(*(x.labels for x in each)))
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
    return left == right or all(_are_alike(*pair) for pair in itertools.zip_longest(rows(left), rows(right)))


def _are_alike(one: Collective | None, other: Collective | None) -> bool:
    return one is not None and other is not None and one.text == other.text


def crossed_rows(left: Schedule, right: Schedule) -> list[int]:
    """Number the rows, from 1, at which two schedules that agree send the same operands in another order.

    That takes a cycle, in which what one side sends at each row is what the other sends at the next. A side
    that merely sends something else makes none.
    """
    if left == right:
        return []
    numbers: dict[Hashable, int] = {}
    graph = graphlib.TopologicalSorter[Hashable]()
    for number, (one, other) in enumerate(zip(rows(left), rows(right), strict=True), 1):
        if one != other and numbers.setdefault((one, other), number) == number:
            graph.add(number, *((one.text, label) for label in one.labels - other.labels))
            for label in other.labels - one.labels:
                graph.add((one.text, label), number)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return sorted({node for node in error.args[1] if isinstance(node, int)})
    return []


def describe_crossing(titles: tuple[str, str], left: Schedule, right: Schedule) -> str | None:
    """Show where two schedules that agree pair the wrong operands. Returns None if they do not."""
    if not (crossed := crossed_rows(left, right)):
        return None
    return (
        f"{side_by_side(titles, left, right, crossed[0])}\n"
        f"Rows {' and '.join(map(str, crossed))} carry each other's operands, so the wrong values meet."
    )


def side_by_side(titles: tuple[str, str], left: Schedule, right: Schedule, at: int | None = None) -> str:
    """Format two schedules around their first difference, or the row `at`, with the source lines there."""
    pairs = enumerate(itertools.zip_longest(rows(left), rows(right)), 1)
    before = collections.deque[tuple[int, tuple[Collective | None, Collective | None]]](maxlen=_CONTEXT + 1)
    for number, pair in pairs:
        before.append((number, pair))
        if number == at or not _are_alike(*pair):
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
    entries = [name for entry, name, _ in found if entry]
    if not entries:
        raise NotImplementedError("Cannot read the compiled module of this JAX version: it has no ENTRY.")
    arguments = _arguments_behind(computations[entries[0]])

    def schedule(name: str) -> Schedule:
        return tuple(
            item for instruction in computations[name] for item in instruction_schedule(*instruction)
        )

    def instruction_schedule(_: str, result: str, operation: str, rest: str) -> Schedule:
        attributes = rest.partition(", metadata=")[0]
        called, kind = _CALLED.findall(attributes), operation.removesuffix("-start")
        if kind in _KINDS and "is_host_transfer=true" not in attributes:
            words = [kind, *(computations[reducer][-1][2] for reducer in called), _LAYOUT.sub("", result)]
            options = [
                f"{key.removeprefix('replica_')}={value}" for key, value in _OPTIONS.findall(attributes)
            ]
            text, place = " ".join(words + options), _place(rest, module)
            operands = [arguments.get(x, frozenset()) for x in _NAME.findall(attributes) if x not in called]
            sent = operands if kind in _MERGED and operands else [frozenset().union(*operands)]
            return tuple(Collective(text, place, labels=frozenset([x] if x else [])) for x in sent)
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

    return schedule(entries[0])


def _arguments_behind(instructions: Sequence[tuple[str, str, str, str]]) -> dict[str, frozenset[str]]:
    """Find the arguments that each instruction depends on. They go by name, as unused ones are dropped."""
    arguments: dict[str, frozenset[str]] = {}
    for name, _, operation, rest in instructions:
        if operation == "parameter":
            arguments[name] = frozenset(re.findall(r'op_name="(.*?)"', rest))
        else:
            operands = _NAME.findall(rest.partition(", metadata=")[0])
            arguments[name] = frozenset().union(*(arguments.get(operand, ()) for operand in operands))
    return arguments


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
