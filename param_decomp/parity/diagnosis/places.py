"""From an operation to the `Place` that is shown for it."""

import dataclasses
from collections.abc import Iterable, Mapping

from ..programs.program import Op
from ..programs.source import Source
from ..reports.divergence import Place
from .iterations import Iteration
from .nodes import Node

MOST_SUSPECTS = 5


def frames_of(op: Op) -> list[Source]:
    """List the lines to show for an operation, innermost first.

    A lambda that only hands its arguments on is no place to mend anything. If it calls a library, the
    library's line stands for it.
    """
    stack = list(op.stack)
    while stack and stack[-1].function.endswith("<lambda>") and (stack[1:] or op.find_library_line()):
        stack.pop()
    return stack or list(filter(None, [op.find_library_line()]))


def place_at(line: Source | None, op: Op | None, trip: Iteration | None = None) -> Place:
    """Describe an operation as seen from one line, which may be a caller's or that of a definition."""
    frames = frames_of(op) if op else []
    line = line or next(iter(frames), Source("", 0, ""))
    callers = frames[frames.index(line) + 1 :][:1] if line in frames else []
    place = Place(
        line.file,
        line.line,
        line.text,
        op.name if op else "input",
        trip and trip.number,
        op.scope if op else "",
        tuple(str(caller) for caller in callers if caller != line),
    )
    if not (origin := op and op.origin):
        return place
    layer = next((int(part) for part in origin.module.split(".") if part.isdigit()), None)
    iteration = layer if origin.module else place.iteration
    return dataclasses.replace(place, iteration=iteration, scope=origin.operation, module=origin.module)


def place_of(node: Node, trips: Mapping[Node, Iteration]) -> Place:
    return place_at(None, node.op, trips.get(node))


def first_few_lines(places: Iterable[Place], at_least: int = 0) -> list[Place]:
    """Keep the first place on each line, and of those as many as are shown."""
    found: dict[tuple[str, int], Place] = {}
    for place in places:
        found.setdefault((place.file, place.line), place)
    return list(found.values())[: max(MOST_SUSPECTS, at_least)]
