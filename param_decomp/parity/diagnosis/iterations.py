"""Which trip of which loop a value belongs to, for Python's loops as well as JAX's."""

import ast
import collections
import functools
import linecache
from typing import NamedTuple

from ..programs.program import Op
from ..programs.source import Source
from .trail import Node, Trail


class Iteration(NamedTuple):
    """Trip `number` of `total`, from 0."""

    loop: Source | None
    number: int
    total: int


def iterations(trail: Trail) -> dict[Node, Iteration]:
    """The outermost scan or while loop around each value, or else the outermost Python loop."""
    counts: dict[Op, int] = {}
    for node in trail.nodes:
        if node.trips:
            loop, number = node.trips[0]
            # A while loop's last test belongs to a trip that never runs.
            counts[loop] = max(counts.get(loop, 0), number + (loop.name == "scan"))
    unrolled: dict[tuple[Source, bool], list[Op]] = collections.defaultdict(list)
    for op in dict.fromkeys(node.op for node in trail.nodes if node.op and not node.trips):
        if header := next(filter(None, map(_loop_around, reversed(op.stack))), None):
            unrolled[header, op.is_backward].append(op)
    trips: dict[Op, Iteration] = {}
    for (header, backward), ops in unrolled.items():
        trips |= _python_trips(header, ops[::-1] if backward else ops)

    found: dict[Node, Iteration] = {}
    for node in trail.nodes:
        if node.trips:
            loop, number = node.trips[0]
            found[node] = Iteration(loop.source, number, counts[loop])
        elif node.op in trips:
            found[node] = trips[node.op]
    return found


def _python_trips(header: Source, ops: list[Op]) -> dict[Op, Iteration]:
    """Tracing leaves no mark of a Python loop, but most expressions in it run once on each trip."""

    def place(op: Op) -> list[tuple[int, int]]:
        return [(line.line, line.offset) for line in reversed(op.stack)]

    expressions: dict[object, list[Op]] = collections.defaultdict(list)
    for op in ops:
        expressions[op.name, *place(op)].append(op)
    repeats = collections.Counter(len(uses) for uses in expressions.values())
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
    for first, last in _loops("".join(linecache.getlines(line.file))):
        if first <= line.line <= last:
            return Source(line.file, first, linecache.getline(line.file, first).strip())
    return None


@functools.lru_cache(maxsize=32)
def _loops(code: str) -> list[tuple[int, int]]:
    """The first and last lines of each loop statement, outermost first."""
    try:
        statements = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError):
        return []
    return [(s.lineno, s.end_lineno or s.lineno) for s in statements if isinstance(s, ast.For | ast.While)]
