"""Which trip of which loop a value belongs to, for Python's loops as well as JAX's."""

import ast
import collections
import functools
import linecache
from typing import NamedTuple

from ..tracing.program import Op
from ..tracing.source import Source
from .recording import Node, Recording


class Iteration(NamedTuple):
    """Trip `number` of `count`, from 0."""

    loop: Source | None
    number: int
    count: int


def iterations(recording: Recording) -> dict[Node, Iteration]:
    """The outermost scan or while loop around each value, or else the outermost Python loop."""
    found: dict[Node, Iteration] = {}
    counts: dict[Op, int] = {}
    unrolled: dict[Source, dict[object, list[Op]]] = collections.defaultdict(dict)
    for node in recording.nodes:
        if node.trips:
            loop, number = node.trips[0]
            # A while loop's last test belongs to a trip that never runs.
            counts[loop] = max(counts.get(loop, 0), number + (loop.name == "scan"))
    for op in dict.fromkeys(node.op for node in recording.nodes if node.op and not node.trips):
        if header := next(filter(None, map(_loop_around, reversed(op.stack))), None):
            expression = op.name, "transpose(" in op.scope, *((line, line.offset) for line in op.stack)
            unrolled[header].setdefault(expression, []).append(op)

    # Tracing leaves no mark of a Python loop, but most expressions in it run once on each trip.
    trips: dict[Op, Iteration] = {}
    for header, expressions in unrolled.items():
        repeats = collections.Counter(map(len, expressions.values()))
        count = min(n for n, often in repeats.items() if often >= max(repeats.values()) / 4)
        for ops in expressions.values():
            backward = "transpose(" in ops[0].scope
            for i, op in enumerate(ops if len(ops) % count == 0 and count > 1 else ()):
                number = i * count // len(ops)
                trips[op] = Iteration(header, count - 1 - number if backward else number, count)
    for node in recording.nodes:
        if node.trips:
            loop, number = node.trips[0]
            found[node] = Iteration(loop.source, number, counts[loop])
        elif node.op in trips:
            found[node] = trips[node.op]
    return found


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
