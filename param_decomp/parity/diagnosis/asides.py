"""The suspects that make no operation: settings, flags, and lines at which a step may have been lost."""

import ast
from collections.abc import Iterator, Sequence

from ..programs import moves
from ..programs.source import Source
from ..reports.divergence import Place
from .callers import Choice, choices_behind, classes_with
from .definitions import (
    assignment_to,
    definitions,
    literal_arguments,
    passing_lines,
    return_line,
    written_arguments,
)
from .evidence import Evidence
from .expressions import Expressions
from .nodes import Node
from .places import frames_of, place_at
from .routes import (
    array_arguments,
    deciding_lines,
    idle_lines,
    needless_copies,
    route,
    skipped_branches,
    taken_branches,
)
from .syntax import expression_at, line_of

# Of the lines of one kind behind a value, each ranks after those of this many more values.
_STEP_ASIDE = 1.5


def lines_aside(
    node: Node, frames: Sequence[Source], depth: int, is_right: bool, expressions: Expressions
) -> Iterator[tuple[float, Source]]:
    """Yield the lines that make no operation and still decide a value, each with how far behind it ranks."""
    own, known = frames[depth], expressions.lines
    if is_right:
        yield from ((2.5, x) for x in definitions(own, None, known)[:1])
        return
    # What a reshape takes from Python are sizes, and a wrong one would have raised an error.
    settings = [] if node.name in moves.REARRANGES else definitions(own, None, known)
    kinds = (
        (0.9, [x for x, calls in passing_lines(own, known) if not calls][:1]),
        (0.9, settings[:2]),
        (1.4, [x.line for x in choices_for(node, frames, expressions)[:2]]),
        (1.9, frames[:depth][::-1]),
        (2.4, [x for x in frames[depth + 1 : depth + 2] if x.file == own.file]),
        (0.8 if node.trips and node.trips[-1].number else 2.4, _carried_from(node)),
        (2.9, literal_arguments(own)[:1]),
    )
    yield from ((behind + _STEP_ASIDE * i, x) for behind, lines in kinds for i, x in enumerate(lines))


def choices_for(node: Node, frames: Sequence[Source], expressions: Expressions) -> list[Choice]:
    """List where callers choose the settings of a value, and the branches on the way to it."""
    known = expressions.lines
    makers = (frames_of(x.op) for x in node.parents if x.op and x.var.size > 1 and not x.is_backward)
    waypoints = [x for maker in makers if maker for x in route(maker, frames)]
    flags = deciding_lines([*skipped_branches(waypoints, known), *taken_branches(frames)], known)
    settings = (
        [] if node.name in moves.REARRANGES else choices_behind(expression_at(frames[0]), frames, known)
    )
    return sorted([*settings[:2], *flags[:2]], key=lambda x: not x.is_written)


def idle_places(
    nodes: Sequence[Node], nearest: Sequence[Node], evidence: Evidence, expressions: Expressions
) -> list[Place]:
    """List the lines like `x = x` on the way to some values, and those like `y = x` before the `nearest`."""
    trail, seen, found = evidence.laboratory.trail, set[object](), list[Place]()
    ends = {trail.outputs.get(path) for path in evidence.laboratory.goal.failing}
    for node in (x for x in (*nearest, *nodes) if x.op and not x.is_backward):
        own = tuple(_frames(node))
        steps = [(tuple(_frames(x)), own) for x in node.parents]
        for step in (x for x in (*steps, *([(own, ())] if node in ends else [])) if x not in seen and own):
            seen.add(step)
            waypoints = route(*step)
            copies = needless_copies(waypoints, expressions.lines) if node in nearest else []
            found += [
                place_at(x, node.op, trail.iterations.get(node)) for x in (*idle_lines(waypoints), *copies)
            ]
    return found


def where_unread(weight: str, nearest: Sequence[Node], evidence: Evidence) -> list[Place]:
    """List the lines at which a weight could have been read, in the class that has a layer of its name."""
    *path, leaf = (x for x in weight.split(".") if not x.isdigit())
    # The first reader of what is missing is nearer to its place than the last value before it.
    nodes = sorted(nearest, key=lambda x: not (evidence.frontier and evidence.frontier.is_wrong(x)))

    def owners(name: str) -> list[tuple[Node, Source, ast.stmt]]:
        return [(x, *pair) for x in nodes for pair in classes_with(name, _frames(x))]

    found = owners(path[-1]) if path else []
    calls = [(node, frame, maker) for node, frame, maker in found if _calls_result_of(frame, maker)]
    if calls and not owners(leaf):
        # The layer is called, and so was built without that weight.
        node, frame, maker = calls[0]
        lines = written_arguments(maker, frame.file)[-1:] or [line_of(maker, frame.file)]
    elif found := found if found and not calls else owners(leaf):
        node, frame, _ = found[0]
        lines = array_arguments(frame)[:1]
    else:
        return []
    return [place_at(x, node.op, evidence.laboratory.trail.iterations.get(node)) for x in (*lines, frame)]


def _calls_result_of(frame: Source, statement: ast.stmt) -> bool:
    call = expression_at(frame)
    return isinstance(call, ast.Call) and assignment_to(call.func, frame.file) is statement


def _carried_from(node: Node) -> list[Source]:
    """Give the line at which a loop's body returns what an operation reads on the next trip."""
    if not (node.op and node.trips and node.op.stack):
        return []
    loop = node.trips[-1].loop
    if {*node.op.inputs}.isdisjoint(loop.bodies[-1].inputs[: loop.carried]):
        return []
    return return_line(node.op.stack[max(len(node.op.stack) - len(loop.stack) - 1, 0)])


def _frames(node: Node) -> list[Source]:
    return frames_of(node.op) if node.op else []
