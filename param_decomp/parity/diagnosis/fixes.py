"""A `Fix`: an edit that an experiment has borne out, in words and with the lines at which it can be made."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..comparison.trees import Path
from ..programs import moves
from ..programs.program import Op, Program, Var
from ..programs.source import Source
from ..reports.divergence import Place
from .callers import choices_behind
from .changes import Change, Rank
from .constants import scalars_of
from .definitions import (
    definitions,
    is_shared_constant,
    origin_of_setting,
    passing_lines,
    reads_a_parameter,
    return_line,
)
from .evidence import Evidence
from .expressions import Expressions
from .places import frames_of, place_at
from .routes import array_arguments, deciding_lines, idle_lines, needless_copies, route, taken_branches
from .syntax import argument_lines, expression_at, name_of, operand_name, operand_text, result_name, text_of
from .trials import Trial


class Fix(NamedTuple):
    """`words` follow "with". `weight` is the checkpoint's name for the weight that the edit is about."""

    words: str
    places: list[Place]
    weight: str | None


def value_name(arguments: Mapping[Path, str], program: Program, expressions: Expressions, var: Var) -> str:
    """Call a value what the source calls it, where it has a name there."""
    if (
        path := dict(zip(program.block.inputs, program.argument_paths, strict=False)).get(var, ())
    ) in arguments:
        return f"`{arguments[path]}`"
    op = expressions.producers.get(var)
    if op and op.name not in moves.COPIES and (frames := frames_of(op)):
        name = result_name(frames[0], op.outputs.index(var))
        unnamed = ("the gradient through " if op.is_backward else "") + text_of(frames, op)
        return f"`{name}` of line {frames[0].line}" if name else unnamed
    for reader in (x for x in expressions.readers.get(var, ()) if x.stack and not x.find_library_line()):
        if text := operand_text(reader.stack[0], reader.inputs.index(var)):
            return text
    return f"a {var.dtype}{list(var.shape)} input"


def fix_of(trial: Trial, evidence: Evidence, expressions: Expressions) -> Fix:
    change, op = trial.change, trial.change.op
    node = next((x for x in evidence.all_values if x.op is op), None)
    trip = evidence.laboratory.trail.iterations.get(node) if node else None
    own = [*dict.fromkeys(_lines_of(trial, evidence, expressions))] if frames_of(op) else []
    lines = dict.fromkeys([*own[:2], *_other_end(change, expressions), *own[2:]]) if own else {}
    places = [place_at(line, op, trip) for line in lines] or [place_at(None, op, trip)]
    words, weight = change.describe() if change.describe else (change.words, None)
    words += f" at {places[0].position}"
    inside = op.find_library_line()
    if change.constant is not None and inside and (setting := operand_name(inside, change.operand)):
        new, _, old = change.words.partition(" for ")
        words += f" ({setting} is {old} here and {new} there, in `{inside.function.partition('.<')[0]}`)"
    if (
        change.rank is Rank.LAYOUT
        and change.operand is not None
        and node
        and node.parents[change.operand].is_copied
    ):
        weight = next(
            (x.name for x in node.uses if x.name and x.size == op.inputs[change.operand].size), None
        )
        words += f" (the weight {weight})" if weight else ""
    return Fix(words, places, weight)


def _lines_of(trial: Trial, evidence: Evidence, expressions: Expressions) -> list[Source]:
    """List the lines at which an edit can be made, the likeliest first."""
    change, op, frames = trial.change, trial.change.op, frames_of(trial.change.op)
    frames = op.stack if trial.scope[0].inner_frames else frames
    # An edit that must spare the other callers of a function is the business of this one.
    depth = min(max(len(op.stack) - len(trial.scope[0].stack) + max(trial.depth, 1), 1), len(frames)) - 1
    line, is_own = frames[depth], not depth and op.find_library_line() in (None, frames[0])
    operand = change.operand if is_own else None
    if change.is_of_weights:
        return frames[:2]
    if change.is_of_shape and change.operand is not None:
        return [*_where_shaped(op.inputs[change.operand], expressions), line]
    if change.rank is Rank.INSERTION and change.operand is None and not change.is_setting:
        return _lines_after(trial, depth, expressions)
    if bypassed := _bypassed(trial, expressions):
        return [*_lines_that_add(bypassed, len(trial.scope), expressions), line]
    if op.bodies and change.rank is Rank.OPERAND and change.operand is None:
        last = next((x for x in reversed(op.bodies[-1].ops) if len(x.stack) > len(op.stack)), op)
        return [*return_line(last.stack[max(len(last.stack) - len(op.stack) - 1, 0)]), line]
    if op.bodies:
        return [line]
    if not change.is_setting:
        lines = [
            *_argument_lines(line, change, expressions),
            line,
            *(x for x, calls in passing_lines(line, expressions.lines)[:1] if not calls),
        ]
        has_definition = change.rank < Rank.OPERAND or (change.rank > Rank.OPERAND and operand is not None)
        lines += definitions(line, operand, expressions.lines)[:1] if has_definition else []
        if change.rank is Rank.INSERTION and change.operand is not None:
            maker = expressions.producers.get(op.inputs[change.operand])
            waypoints = route(frames_of(maker) if maker else (), frames)
            lines[:0] = [*idle_lines(waypoints), *needless_copies(waypoints, expressions.lines)]
    else:
        lines = origin_of_setting(line, operand, change.constant, change.words, expressions.lines)
        # A number that is right for its other uses was taken for another here.
        if (operand is not None and _is_still_used(trial, evidence)) or is_shared_constant(line, operand):
            lines = [line, *lines]
        lines += [
            x.line
            for x in choices_behind(expression_at(line, operand), frames[depth:], expressions.lines)[:1]
        ]
    callers = frames[depth + 1 : depth + 2] if reads_a_parameter(line, operand) else []
    passed = (
        x
        for call in callers
        if call.file == line.file
        for x in (*_argument_lines(call, change, expressions), call)
    )
    # A setting that had to change for one caller alone may still be written where the function is.
    inner = (
        origin_of_setting(frames[0], None, None, change.words, expressions.lines)
        if change.is_setting and depth
        else []
    )
    lines = [*lines[:1], *inner[:1], *lines[1:]]
    return [*passed, *lines] if change.is_out_of_reach else [*lines, *passed, *frames[:1]]


def _other_end(change: Change, expressions: Expressions) -> list[Source]:
    """Give the line that could as well make an edit which only changes how values pass between two lines."""
    op, line = change.op, frames_of(change.op)[:1]
    ends: list[Op | None] = []
    if len(op.outputs) > 1 and change.operand is None:
        ends = [reader for var in op.outputs for reader in expressions.readers.get(var, ())]
    elif op.name in moves.REARRANGES and not change.is_setting:
        ends = [expressions.producers.get(op.inputs[0])]
    return [x for end in filter(None, ends) for x in frames_of(end)[:1] if [x] != line][:1]


def _where_shaped(var: Var, expressions: Expressions) -> list[Source]:
    """Give the line at which a value got its shape, going back through the operations that keep it."""
    queue, seen = collections.deque([var]), {var}
    while queue:
        if (op := expressions.producers.get(queue.popleft())) is None:
            continue
        alike = [x for x in op.inputs if x.shape == var.shape]
        if not alike and any(x.size > 1 for x in op.inputs):
            return frames_of(op)[:1]
        queue += [x for x in alike if x not in seen]
        seen.update(alike)
    return []


def _bypassed(trial: Trial, expressions: Expressions) -> Op | None:
    """Return the operation whose result nothing reads once an edit has put an earlier value in its place."""
    change, own = trial.change, set(trial.scope[0].ops)
    if change.rank is not Rank.OPERAND or change.operand is None:
        return None
    old = change.op.inputs[change.operand]
    maker = expressions.producers.get(old)
    if not (maker and frames_of(maker)) or maker.bodies or maker.name in moves.SELECTS | moves.REARRANGES:
        return None
    return maker if own.issuperset(expressions.readers[old]) and not expressions.is_returned(old) else None


def _lines_that_add(step: Op, times: int, expressions: Expressions) -> list[Source]:
    """List the lines at which a step can be left out so many times: its own, and those that ask for it."""
    frames = frames_of(step)
    function = getattr(expression_at(frames[0]), "func", None)
    choices = (
        deciding_lines(taken_branches(frames), expressions.lines),
        choices_behind(function, frames, expressions.lines),
    )
    asking = [x[0].line for x in choices if x]
    own = expressions.of[step]
    is_right_elsewhere = sum(x.place[:1] == own.place[:1] for x in expressions.all) > times
    return [*asking, frames[0]] if is_right_elsewhere else [frames[0], *asking]


def _argument_lines(call: Source, change: Change, expressions: Expressions) -> list[Source]:
    """List the line of a long call on which the operand of a change is passed."""
    maker = None if change.operand is None else expressions.producers.get(change.op.inputs[change.operand])
    names = {result_name(line, 0) for line in maker.stack} - {None} if maker else set()
    return argument_lines(expression_at(call), call.file, lambda _, value: name_of(value) in names)[-1:]


def _is_still_used(trial: Trial, evidence: Evidence) -> bool:
    edited = trial.edit.apply(evidence.program)
    values, name = scalars_of(edited), operand_name(trial.change.op.stack[0], trial.change.operand)
    uses = (
        (op, i)
        for op in edited.block.walk()
        for i, x in enumerate(op.inputs)
        if values.get(x) == trial.change.constant
    )
    return any(op.stack and operand_name(op.stack[0], i) == name for op, i in uses)


def _lines_after(trial: Trial, depth: int, expressions: Expressions) -> list[Source]:
    """List the lines that a result passes on its way to its first reader, where a step may be missing.

    An edit that is needed in several places can only be made on a line that they all share.
    """
    routes = [_route_from(x.ops[-1], depth, expressions) for x in trial.scope]
    shared = [line for line in routes[0] if all(line in route for route in routes)]
    return shared or frames_of(trial.change.op)[depth:]


def _route_from(op: Op, depth: int, expressions: Expressions) -> list[Source]:
    ours, readers = frames_of(op), expressions.readers.get(op.outputs[0])
    theirs = frames_of(readers[0]) if readers else []
    waypoints = route(ours, theirs)
    idle = [*idle_lines(waypoints), *needless_copies(waypoints, expressions.lines)]
    # The frames inside `depth` have other callers, which the edit spares.
    spared = ours[:depth]
    if not theirs:
        return [*idle, *(x for line in ours[depth:] for x in (line, *return_line(line)))]
    shared = 0
    while shared < min(len(ours), len(theirs)) - 1 and ours[-1 - shared] == theirs[-1 - shared]:
        shared += 1
    ours, theirs = ours[: len(ours) - shared][::-1], theirs[: len(theirs) - shared][::-1]
    between = [
        (x, calls)
        for x, calls in passing_lines(theirs[0], expressions.lines)
        if x.file == ours[0].file and ours[0].line < x.line < theirs[0].line
    ]
    # A line that only copies a name has most likely lost what it did.
    copies, calls = ([x for x, is_call in between if is_call == kind] for kind in (False, True))
    passed = array_arguments(theirs[0])[:1]
    inner = [x for line in ours[:0:-1] if line not in spared for x in (*return_line(line), line)]
    return [*idle, *copies, ours[0], *inner[:1], *passed, theirs[0], *inner, *calls, *theirs[1:]]


def distinct(fixes: Sequence[Fix]) -> list[Fix]:
    """Keep the first fix at each line."""
    found: dict[tuple[str, int], Fix] = {}
    for fix in fixes:
        found.setdefault((fix.places[0].file, fix.places[0].line), fix)
    return list(found.values())
