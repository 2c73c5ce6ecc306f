"""The lines that may hold a fault which no edit has mended, best first."""

import collections
import itertools
from collections.abc import Iterator, Sequence

from ..programs import moves
from ..programs.calls import CONVERSION
from ..programs.program import Op
from ..programs.source import Source, is_librarys
from ..reports.divergence import Place
from .definitions import definitions, literal_arguments, origin_of_table, passing_lines
from .evidence import Evidence
from .expressions import Expressions
from .iterations import Iteration
from .nodes import Node, walk_back
from .places import MOST_SUSPECTS, frames_of, place_at, place_of

# The lines around a value's own, such as its caller's, come after those of this many more values each.
_STEP_ASIDE = 1.5


def suspect_places(
    pointed: Sequence[Node | Iteration], evidence: Evidence, expressions: Expressions
) -> Iterator[Place]:
    """Yield the lines that an observation has `pointed` to, and then those around the first wrong value."""
    frontier, trips = evidence.frontier, evidence.laboratory.trail.iterations
    for trip in (x for x in pointed if isinstance(x, Iteration)):
        yield from (
            [Place(trip.loop.file, trip.loop.line, trip.loop.text, "loop", trip.number)] if trip.loop else []
        )
    if frontier is None:
        yield from _only_for_failing(evidence)
        return
    nodes = [*(x for x in pointed if isinstance(x, Node)), *evidence.near_values]
    # A function that gives right values to another caller is less suspect than this caller.
    proven = {_call(x.op, depth) for x in frontier.settled if x.op for depth in range(len(x.op.stack))}
    ranked: list[tuple[float, Place]] = []
    seen: set[Source] = set()
    for node in dict.fromkeys(nodes):
        if not (op := node.op) or not (frames := frames_of(op)) or CONVERSION in op.scope:
            continue
        if op.name in moves.COPIES and not frontier.reads_new_table(node):
            continue
        is_right = node in frontier.settled
        depth = 0 if is_right else next((i for i in range(len(frames)) if _call(op, i) not in proven), 0)
        own = frames[depth]
        tables = origin_of_table(frames[0], expressions.lines)[:3] if frontier.reads_new_table(node) else []
        if own in seen and not tables:
            continue
        copies = [x for x, calls in passing_lines(own, expressions.lines) if not calls and not is_right]
        settings = definitions(own, None, expressions.lines)[: 2 - is_right]
        callers = [x for x in frames[depth + 1 : depth + 2] if x.file == own.file]
        passed = [x for line in (own, *callers) for x in literal_arguments(line)[:1]]
        others = [*copies[:1], *passed, *settings, *frames[:depth][::-1], *callers]
        # The lines that make a mask or a key are all as likely, and what is around them less so.
        others = [] if len(pointed) > 2 and node in pointed else others
        steps = itertools.chain([len(seen)], itertools.count(len(seen) + 0.9, _STEP_ASIDE))
        ranked += [(len(seen) - 0.5 + i / 2, place_at(x, op, trips.get(node))) for i, x in enumerate(tables)]
        ranked += [(next(steps), place_at(x, op, trips.get(node))) for x in (own, *others)]
        seen.add(own)
        if len(seen) > MOST_SUSPECTS:
            break
    # Nobody can mend a line of a library, so one stands for them all, after the user's own.
    places = [place for _, place in sorted(ranked, key=lambda x: x[0])]
    yield from (x for x in places if not is_librarys(x.file))
    yield from [x for x in places if is_librarys(x.file)][:1]


def _only_for_failing(evidence: Evidence) -> list[Place]:
    """List the lines that only the failing outputs depend on, those that compute most first."""
    trail, goal = evidence.laboratory.trail, evidence.laboratory.goal
    passing = (
        x for path, x in trail.outputs.items() if path in goal.standard.expected and path not in goal.failing
    )
    cleared = set(walk_back(passing, lambda _: True))
    nodes = [
        x
        for x in evidence.all_values
        if x not in cleared and x.op and frames_of(x.op) and CONVERSION not in x.op.scope
    ]
    counts = collections.Counter(
        x.op and x.op.source for x in nodes if x.is_computed and x.op and not x.op.bodies
    )
    ordered = sorted(nodes, key=lambda x: (-counts[x.op and x.op.source], -x.position))
    return [place_of(x, trail.iterations) for x in ordered]


def _call(op: Op, depth: int) -> tuple[object, ...]:
    return op.is_backward, *((x.file, x.line, x.offset) for x in op.stack[: depth + 1])
