"""The lines far from an expression that decide what it does: arguments, constructors, defaults and flags.

A parameter is followed to the call that is on the stack, and a field to where a class on the stack builds
the object.
"""

import ast
import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..programs.source import Source
from .definitions import Lines, assignment_to, assignments_behind, is_choice, setting_names, targets_of
from .syntax import FUNCTIONS, enclosing, expression_at, line_of, name_of

# No more expressions than this are followed from one.
_MOST_FOLLOWED = 40

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class _Passed(NamedTuple):
    """An expression that gives a name its value, in the code of the first of the `frames`."""

    value: ast.expr
    frames: Sequence[Source]
    is_choice: bool  # Whether it does more than hand on a value under the name that it had.
    is_followed: bool = True


class Choice(NamedTuple):
    """A line at which a caller chooses a value. If it `is_written`, the value stands there as a literal."""

    line: Source
    is_written: bool


def choices_behind(node: ast.AST | None, frames: Sequence[Source], with_operations: Lines) -> list[Choice]:
    """List the lines at which callers choose a value that an expression in the first frame depends on.

    Those that write it out come first, and otherwise the nearest.
    """
    found: list[Choice] = []
    # The assignments behind any other expression are its `definitions`.
    is_test = node is not None and isinstance(next(enclosing(node, frames[0].file), None), ast.If)
    queue, seen = collections.deque([(node, frames)] if node else []), set[ast.AST]()
    while queue and len(seen) < _MOST_FOLLOWED:
        start, stack = queue.popleft()
        file = stack[0].file
        behind = assignments_behind(start, file, with_operations)
        for statement in filter(is_choice, behind if start is not node or is_test else ()):
            if not isinstance(next(enclosing(statement, file)), ast.ClassDef):
                found.append(Choice(line_of(statement, file), isinstance(statement.value, ast.Constant)))
        guards = [x.test for each in behind for x in enclosing(each, file) if isinstance(x, ast.If)]
        parts = start, *(x.value for x in behind), *guards
        names = (x for each in parts if each for x in setting_names(each))
        for passed in (x for name in names for x in _passed_as(name, stack) if x.value not in seen):
            seen.add(passed.value)
            line = line_of(passed.value, passed.frames[0].file)
            # An array that is computed in the call has operations of its own.
            if (
                passed.is_followed
                and isinstance(passed.value, ast.Call)
                and (line.file, line.line) in with_operations
            ):
                continue
            found += (
                [Choice(line, passed.is_followed and isinstance(passed.value, ast.Constant))]
                if passed.is_choice
                else []
            )
            queue += [(passed.value, passed.frames)] if passed.is_followed else []
    return sorted(dict.fromkeys(found), key=lambda x: not x.is_written)


def classes_with(attribute: str, frames: Sequence[Source]) -> Iterator[tuple[Source, ast.stmt]]:
    """Yield each frame whose class sets an attribute, with the statement that does."""
    for frame in frames:
        node = expression_at(frame)
        around = enclosing(node, frame.file) if node else ()
        owner = next((x for x in around if isinstance(x, ast.ClassDef)), None)
        statements = (x for x in ast.walk(owner) if isinstance(x, ast.Assign)) if owner else ()
        if found := [x for x in statements if f"self.{attribute}" in targets_of(x) and is_choice(x)]:
            yield frame, found[0]


def _passed_as(name: ast.expr, frames: Sequence[Source]) -> Iterator[_Passed]:
    """Yield what is passed for a parameter or a field."""
    scopes = list(enclosing(name, frames[0].file))
    owner = next((x for x in scopes if isinstance(x, ast.ClassDef)), None)
    if isinstance(name, ast.Attribute):
        fields = [x for x in owner.body if isinstance(x, ast.AnnAssign)] if owner else []
        defaults = {name_of(x.target) or "": x.value for x in fields}
        if owner and name.attr in defaults:
            yield from _built_with(name.attr, defaults, owner, frames)
        return
    wanted = name_of(name) or ""
    function = next((x for x in scopes if isinstance(x, FUNCTIONS) and wanted in _parameters(x)), None)
    if function is None or assignment_to(name, frames[0].file):
        return
    title = getattr(function, "name", "<lambda>")
    if title == "__init__" and owner:
        yield from _built_with(wanted, _parameters(function), owner, frames)
        return
    own = next((i for i, x in enumerate(frames[:-1]) if x.function.rpartition(".")[2] == title), None)
    if own is None or not isinstance(call := expression_at(frames[own + 1]), ast.Call):
        return
    # Where a transformation calls the function, the call on the stack has other arguments.
    is_called_object = title == "__call__" and (name_of(call.func) or isinstance(call.func, ast.Subscript))
    if is_called_object or title == _last_name(call.func):
        yield from _argument(call, wanted, _parameters(function), frames[own + 1 :])


def _built_with(
    wanted: str, defaults: dict[str, ast.expr | None], built: ast.ClassDef, frames: Sequence[Source]
) -> Iterator[_Passed]:
    """Yield what a class is built with, in the nearest class or function on the stack that builds it."""
    for depth, frame in enumerate(frames[1:], 1):
        if (called := expression_at(frame)) is None:
            continue
        scopes = [x for x in enclosing(called, frame.file) if isinstance(x, (ast.ClassDef, *FUNCTIONS))]
        nodes = ast.walk(scopes[-1]) if scopes else ()
        calls = [x for x in nodes if isinstance(x, ast.Call) and _last_name(x.func) == built.name]
        # Of several, the one is meant whose result this frame calls.
        holder = assignment_to(called.func, frame.file) if isinstance(called, ast.Call) else None
        calls = [x for x in calls if holder and holder in enclosing(x, frame.file)] or calls
        passed = [x for call in calls for x in _argument(call, wanted, defaults, frames[depth:], frames)]
        if calls:
            # Where one of several calls passes a value, it is the odd one.
            yield from [x for x in passed if x.is_followed] or passed
            return


def _argument(
    call: ast.Call,
    wanted: str,
    defaults: dict[str, ast.expr | None],
    frames: Sequence[Source],
    home: Sequence[Source] = (),
) -> Iterator[_Passed]:
    """Yield what a call passes for one parameter. A constructor has its defaults in the frames `home`."""
    is_constructor = bool(home)
    by_keyword = {x.arg: x.value for x in call.keywords}
    value = by_keyword.get(wanted) or dict(zip(defaults, call.args, strict=False)).get(wanted)
    if value is None:
        # To leave an argument out is to choose its default.
        if (default := defaults[wanted]) and None not in by_keyword:
            yield _Passed(call, frames, is_constructor or not _is_flag(default), is_followed=False)
            yield from [_Passed(default, home, True, is_followed=False)] if is_constructor else []
        return
    is_renamed = _last_name(value) != wanted and (wanted in by_keyword or not isinstance(value, ast.Name))
    yield _Passed(value, frames, is_renamed or (is_constructor and defaults[wanted] is not None))


def _is_flag(value: ast.expr | None) -> bool:
    return isinstance(value, ast.Constant) and (value.value is None or isinstance(value.value, bool))


def _parameters(function: _Function) -> dict[str, ast.expr | None]:
    """Return a function's parameters in order, with their defaults."""
    given = function.args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(ordered) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    pairs = zip([*ordered, *given.kwonlyargs], defaults, strict=True)
    return {x.arg: default for x, default in pairs if x.arg != "self"}


def _last_name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else name_of(node)
