"""Which trip of which loop each value of a run belongs to."""

import ast
import collections
import functools
import linecache
from collections.abc import Sequence
from typing import NamedTuple

from ..programs.program import Op
from ..programs.source import Source
from .nodes import Node


class Iteration(NamedTuple):
    """Trip `number` of `total`, from 0."""

    loop: Source | None
    number: int
    total: int


def iterations_of(nodes: Sequence[Node]) -> dict[Node, Iteration]:
    """Return each value's trip of the outermost scan or while loop, or else of the outermost Python loop."""
    counts: dict[Op, int] = {}
    for node in nodes:
        if node.trips:
            loop, number = node.trips[0]
            # A while loop's last test belongs to a trip that never runs.
            counts[loop] = max(counts.get(loop, 0), number + (loop.name == "scan"))
    unrolled: dict[tuple[Source, bool], list[Op]] = collections.defaultdict(list)
    for op in dict.fromkeys(node.op for node in nodes if node.op and not node.trips):
        if header := next(filter(None, map(_loop_around, reversed(op.stack))), None):
            unrolled[header, op.is_backward].append(op)
    trips: dict[Op, Iteration] = {}
    for (header, backward), ops in unrolled.items():
        trips |= _python_trips(header, ops[::-1] if backward else ops)

    found: dict[Node, Iteration] = {}
    for node in nodes:
        if node.trips:
            loop, number = node.trips[0]
            found[node] = Iteration(loop.source, number, counts[loop])
        elif node.op in trips:
            found[node] = trips[node.op]
    return found


def _python_trips(header: Source, ops: list[Op]) -> dict[Op, Iteration]:
    """Infer which trip of a Python loop each operation belongs to.

    Tracing leaves no sign of such a loop, but most expressions in it run once on each trip.
    """

    def place(op: Op) -> list[tuple[int, int]]:
        return [(line.line, line.offset) for line in reversed(op.stack)]

    expressions: dict[object, list[Op]] = collections.defaultdict(list)
    for op in ops:
        expressions[op.name, *place(op)].append(op)
    repeats = collections.Counter(len(uses) for uses in expressions.values())
    # The number of trips is the commonest count of repeats, unless an inner loop makes that a multiple of
    # it. So the least count is taken that divides it and is at least a quarter as common.
    common = [n for n, often in repeats.items() if n > 1 and often >= max(repeats.values()) / 4]
    if not common:
        return {}
    most = max(common, key=lambda n: (repeats[n], -n))
    count = min(n for n in common if most % n == 0)
    numbers = {
        op: i * count // len(uses)
        for uses in expressions.values()
        if len(uses) % count == 0
        for i, op in enumerate(uses)
    }
    # An expression that runs on some trips only belongs with the one before it, unless the loop went round.
    last: Op | None = None
    for op in ops:
        if op in numbers:
            last = op
        else:
            numbers[op] = min(numbers[last] + (place(op) < place(last)), count - 1) if last else 0
    return {op: Iteration(header, number, count) for op, number in numbers.items()}


def _loop_around(line: Source) -> Source | None:
    for first, last in _loop_spans("".join(linecache.getlines(line.file))):
        if first <= line.line <= last:
            return Source(line.file, first, linecache.getline(line.file, first).strip())
    return None


@functools.lru_cache(maxsize=32)
def _loop_spans(code: str) -> list[tuple[int, int]]:
    """Return the first and last lines of each loop statement, outermost first."""
    try:
        statements = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError):
        return []
    return [(s.lineno, s.end_lineno or s.lineno) for s in statements if isinstance(s, ast.For | ast.While)]
