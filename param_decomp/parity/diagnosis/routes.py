"""The statements that a value passes between the operation that makes it and one that reads it.

A step that is missing has no operation, so its line can only be one of these.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..programs.source import Source
from .callers import Choice, choices_behind
from .definitions import Lines, assignments_behind, targets_of
from .syntax import FUNCTIONS, argument_lines, enclosing, expression_at, line_of, name_of, statements_in


class Waypoint(NamedTuple):
    """A statement in the function of the first of the `frames`."""

    statement: ast.stmt
    frames: Sequence[Source]

    @property
    def line(self) -> Source:
        return line_of(self.statement, self.frames[0].file)


def route(maker: Sequence[Source], reader: Sequence[Source]) -> list[Waypoint]:
    """List the statements from one stack to another. An input has no maker, and an output no reader."""
    ours, theirs = len(maker), len(reader)
    while ours and theirs and _is_same_call(maker[ours - 1], reader[theirs - 1]):
        ours, theirs = ours - 1, theirs - 1
    if not (ours or theirs):
        return []
    is_shared = ours and theirs and _function_at(maker[ours - 1]) is _function_at(reader[theirs - 1])
    # A reader that stands before its maker is on the next trip of a loop.
    is_shared = is_shared and _end_of(maker[ours - 1]) <= _end_of(reader[theirs - 1])
    found = [x for i in range(ours - bool(is_shared)) for x in _between(maker[i:], maker[i].line, math.inf)]
    if is_shared:
        found += _between(reader[theirs - 1 :], maker[ours - 1].line, reader[theirs - 1].line)
    inward = reversed(range(theirs - bool(is_shared)))
    return found + [x for i in inward for x in _between(reader[i:], 0, reader[i].line)]


def idle_lines(waypoints: Sequence[Waypoint]) -> list[Source]:
    """List the lines like `x = x`, which have most likely lost what they did."""
    return [x.line for x in waypoints if (names := _copied_names(x.statement)) and names[0] == names[1]]


def needless_copies(waypoints: Sequence[Waypoint], with_operations: Lines) -> list[Source]:
    """List the lines like `y = x` that a value passes, where neither name is set again, so one would do."""
    found = []
    for waypoint in waypoints:
        statement, frame = waypoint.statement, waypoint.frames[0]
        if not (names := _copied_names(statement)) or not {*names} & _names_at(frame, with_operations):
            continue
        if isinstance(function := next(enclosing(statement, frame.file)), FUNCTIONS):
            later = (x for x in ast.walk(function) if isinstance(x, ast.Name) and x.lineno > statement.lineno)
            if not any(x.id in names and isinstance(x.ctx, ast.Store) for x in later):
                found.append(waypoint.line)
    return found


def array_arguments(call: Source) -> list[Source]:
    """List the later lines of a long call on which a name is passed by position."""
    return argument_lines(expression_at(call), call.file, lambda key, x: not key and isinstance(x, ast.Name))


def skipped_branches(waypoints: Sequence[Waypoint], with_operations: Lines) -> list[Waypoint]:
    """List the `if` statements with a branch that would have changed a value that is in use, and did not."""
    found = []
    for waypoint in waypoints:
        if isinstance(choice := waypoint.statement, ast.If):
            file, used = waypoint.frames[0].file, _names_at(waypoint.frames[0], with_operations)
            steps = (x for x in (*choice.body, *choice.orelse) if isinstance(x, ast.Assign | ast.AugAssign))
            if any(_is_skipped(x, file, with_operations) and used & {*targets_of(x)} for x in steps):
                found.append(waypoint)
    return found


def taken_branches(frames: Sequence[Source]) -> list[Waypoint]:
    """List the `if` statements around the first frame's expression, innermost first."""
    node = expression_at(frames[0])
    around = enclosing(node, frames[0].file) if node else ()
    return [Waypoint(x, frames) for x in around if isinstance(x, ast.If)]


def deciding_lines(branches: Sequence[Waypoint], with_operations: Lines) -> list[Choice]:
    """List the lines that decide some branches: where callers set their flags, and the first one's own."""
    tests = [(x.statement.test, x.frames) for x in branches if isinstance(x.statement, ast.If)]
    chosen = [x for test, frames in tests for x in choices_behind(test, frames, with_operations)[:2]]
    chosen.sort(key=lambda x: not x.is_written)
    return list(dict.fromkeys([*chosen[:1], *(Choice(x.line, False) for x in branches[:1]), *chosen]))


def _copied_names(statement: ast.stmt) -> tuple[str, str] | None:
    """Return the two names of a statement like `y = x`."""
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        return (target.id, source) if (source := name_of(statement.value)) else None
    return None


def _is_skipped(statement: ast.stmt, file: str, with_operations: Lines) -> bool:
    lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    computes = any(isinstance(x, ast.Call | ast.BinOp | ast.AugAssign) for x in ast.walk(statement))
    return computes and not any((file, line) in with_operations for line in lines)


def _names_at(source: Source, with_operations: Lines) -> set[str | None]:
    """Return the names that a frame's statement reads or sets."""
    node = expression_at(source)
    around = enclosing(node, source.file) if node else ()
    statement = next((x for x in around if isinstance(x, ast.stmt)), None)
    statements = [statement, *assignments_behind(node, source.file, with_operations)] if statement else []
    return {name_of(x) for each in statements for x in ast.walk(each)} - {None, "self"}


def _between(frames: Sequence[Source], after: float, before: float) -> Iterator[Waypoint]:
    function = _function_at(frames[0])
    statements = statements_in(function) if function else ()
    return (Waypoint(x, frames) for x in statements if after < x.lineno < before)


def _function_at(source: Source) -> ast.AST | None:
    node = expression_at(source)
    return node and next((x for x in enclosing(node, source.file) if isinstance(x, FUNCTIONS)), None)


def _end_of(source: Source) -> int:
    return (source.span and source.span[1]) or source.line


def _is_same_call(one: Source, other: Source) -> bool:
    return one == other and one.offset == other.offset
