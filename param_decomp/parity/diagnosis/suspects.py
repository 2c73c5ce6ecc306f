"""The lines that may hold a fault which no edit has mended, best first."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..programs import moves
from ..programs.calls import CONVERSION
from ..programs.program import Op
from ..programs.source import Source, is_librarys
from ..reports.divergence import Place
from .asides import choices_for, idle_places, lines_aside, where_unread
from .definitions import origin_of_table
from .evidence import Evidence
from .expressions import Expressions
from .frontier import Frontier
from .iterations import Iteration
from .nodes import Node, walk_back
from .places import MOST_SUSPECTS, first_few_lines, frames_of, place_at, place_of
from .syntax import statement_line

# A further line of a long statement ranks after those of this many more values.
_SAME_STATEMENT = 2.7
# A literal that a caller passes ranks after the lines of about this many values.
_WRITTEN = 0.9
# Lines are looked for behind this many statements, and missing steps before this many values.
_MOST_STATEMENTS, _NEAREST = 12, 8


class Clues(NamedTuple):
    """What the search has left behind, besides its evidence."""

    # The lines of the edits that were kept, and of those that only made the error smaller.
    mended: Sequence[Place]
    leads: Sequence[Place]
    # Whether the first lead made the outputs agree.
    has_agreed: bool
    # The values and the loop trips that observations point to.
    pointed: Sequence[Node | Iteration]
    # For each operation, how much the effect of an edit there has looked like the error.
    likeness: Mapping[Op, float]
    # A weight that the reference reads where the two part, and the candidate never does.
    unread: str | None


def rank_suspects(clues: Clues, evidence: Evidence, expressions: Expressions) -> list[Place]:
    """Choose the few lines to show."""
    trips = [x for x in clues.pointed if isinstance(x, Iteration) and x.loop]
    found = [Place(x.loop.file, x.loop.line, x.loop.text, "loop", x.number) for x in trips if x.loop]
    by_outputs = _by_outputs(clues.likeness, evidence)
    agreed = clues.leads[: clues.has_agreed]
    if (frontier := evidence.frontier) is None:
        idle = idle_places(evidence.all_values, by_outputs[:_NEAREST], evidence, expressions)
        own, aside = _with_lines_aside(by_outputs, evidence, expressions)
        return first_few_lines([*idle[:1], *clues.mended[:3], *agreed, *own[:4], *aside[:1], *own, *aside])
    near = evidence.near_values
    idle = idle_places([*near, *frontier.wrong], near[:_NEAREST], evidence, expressions)
    found += where_unread(clues.unread, near[:_NEAREST], evidence) if clues.unread else []
    found += _around_parting(
        [x for x in clues.pointed if isinstance(x, Node)], evidence, frontier, expressions
    )
    # The leads count for more where many lines lie between the last agreement and the first difference.
    lines = {x.op and x.op.source for x in evidence.stretch}
    is_narrow = clues.pointed or (evidence.parting and len(lines) <= MOST_SUSPECTS)
    leads, ahead = first_few_lines(clues.leads)[: 1 if is_narrow and not agreed else 2], 3 if is_narrow else 0
    likeliest = first_few_lines([*idle[:1], *clues.mended[:3], *agreed, *found[:ahead], *leads, *found])
    trips_made = evidence.laboratory.trail.iterations
    parted = [evidence.parting.ours] if evidence.parting and frontier.is_wrong(evidence.parting.ours) else []
    rest = [place_of(x, trips_made) for x in (*parted, *by_outputs) if x.op and frames_of(x.op)]
    return first_few_lines([*likeliest[:4], *rest[: len(parted)], *likeliest, *rest])


def _around_parting(
    pointed: Sequence[Node], evidence: Evidence, frontier: Frontier, expressions: Expressions
) -> Iterator[Place]:
    """Yield the lines of the values that are `pointed` to or near the fault, and the lines behind them."""
    trips, nodes = evidence.laboratory.trail.iterations, [*pointed, *evidence.near_values]
    # A function that gives right values to another caller is less suspect than this caller.
    proven = {_call(x.op, depth) for x in frontier.settled if x.op for depth in range(len(x.op.stack))}
    ranked: list[tuple[float, Place]] = []
    looks_right = evidence.parting is not None and evidence.parting.ours in frontier.settled
    seen: set[tuple[Source, bool]] = set()
    statements: set[tuple[str, int]] = set()
    for node in dict.fromkeys(nodes):
        if not (op := node.op) or not (frames := frames_of(op)) or CONVERSION in op.scope:
            continue
        if op.name in moves.COPIES and not frontier.reads_new_table(node):
            continue
        is_right = node in frontier.settled
        depth = 0 if is_right else next((i for i in range(len(frames)) if _call(op, i) not in proven), 0)
        own, rank = frames[depth], len(statements)
        tables = origin_of_table(frames[0], expressions.lines)[:5] if frontier.reads_new_table(node) else []
        lines = [(rank - 0.5 + i / 3, x) for i, x in enumerate(tables)]
        if (own, is_right) not in seen:
            lines.append((rank + _SAME_STATEMENT * (statement_line(own) in statements), own))
            aside = lines_aside(node, frames, depth, is_right, expressions)
            # The lines that make a mask or a key are all as likely, and what is around them less so.
            rank += len(pointed) > 2 and node in pointed
            lines += [(rank + behind, x) for behind, x in aside]
            # Few literals are passed to the user's own code, so each is a suspect even from afar.
            written = (
                [] if is_right else [x.line for x in choices_for(node, frames, expressions) if x.is_written]
            )
            # Where the two part at a value that looks right, one may have switched a step off.
            lines += [
                (_WRITTEN - 2 * looks_right + rank / _MOST_STATEMENTS + i, x)
                for i, x in enumerate(written[:2])
            ]
        ranked += [(rank, place_at(x, op, trips.get(node))) for rank, x in lines]
        seen.add((own, is_right))
        statements.add(statement_line(own))
        if len(statements) > _MOST_STATEMENTS:
            break
    # Nobody can mend a line of a library, so one stands for them all, after the user's own.
    places = [place for _, place in sorted(ranked, key=lambda x: x[0])]
    yield from (x for x in places if not is_librarys(x.file))
    yield from [x for x in places if is_librarys(x.file)][:1]


def _with_lines_aside(
    nodes: Sequence[Node], evidence: Evidence, expressions: Expressions
) -> tuple[list[Place], list[Place]]:
    """Return the first few lines of some values, and the lines behind the first of those values."""
    program, trips = evidence.program, evidence.laboratory.trail.iterations
    tables, aside = {*program.block.inputs[program.arguments :]}, list[tuple[float, Place]]()
    for rank, node in enumerate(nodes[:_NEAREST]):
        frames = frames_of(node.op) if node.op else []
        lines = [*lines_aside(node, frames, 0, False, expressions)]
        if any(x.var in tables and x.var.size > 1 for x in node.parents):
            lines += [(0, x) for x in origin_of_table(frames[0], expressions.lines)[:1]]
        aside += [(rank / 4 + behind, place_at(x, node.op, trips.get(node))) for behind, x in lines]
    own = first_few_lines(place_of(x, trips) for x in nodes)
    shown = {(x.file, x.line) for x in own}
    return own, [x for _, x in sorted(aside, key=lambda x: x[0]) if (x.file, x.line) not in shown]


def _by_outputs(likeness: Mapping[Op, float], evidence: Evidence) -> list[Node]:
    """List the values that only failing outputs depend on, first those whose edits look like the error."""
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
    # The last trip's value stands for all that an operation makes.
    return sorted(
        {x.op: x for x in sorted(nodes, key=lambda x: x.position)}.values(),
        key=lambda x: (-(likeness.get(x.op, 0) if x.op else 0), -counts[x.op and x.op.source], -x.position),
    )


def _call(op: Op, depth: int) -> tuple[object, ...]:
    return op.is_backward, *((x.file, x.line, x.offset) for x in op.stack[: depth + 1])
