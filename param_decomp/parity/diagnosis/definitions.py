"""The lines of plain Python behind an expression, such as the one that computes a scale or builds a layer.

They make no operation, so no experiment can name them. The source shows that an expression takes its values
from them.
"""

import ast
import math
from collections.abc import Container, Iterable, Iterator

from ..programs.source import Source
from .syntax import FUNCTIONS, argument_lines, enclosing, expression_at, line_of, name_of, statements_in

# A name is followed through this many assignments.
_MOST_STEPS = 4
# A wrong dtype shows as such, or as a cast.
_NO_SETTINGS = None, "self", "dtype", "self.dtype"

Lines = Container[tuple[str, int]]
_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign


def definitions(source: Source, operand: int | None, with_operations: Lines) -> list[Source]:
    """List the assignments of Python values that an expression or its operand depends on, nearest first."""
    behind = assignments_behind(expression_at(source, operand), source.file, with_operations)
    statements = (x for x in behind if is_choice(x) and not _is_shared(x, source.file))
    return [
        line for x in statements for line in (*written_arguments(x, source.file), line_of(x, source.file))
    ]


def literal_arguments(source: Source) -> list[Source]:
    """List the lines of a long call on which a setting is written out."""
    return written_arguments(expression_at(source), source.file)


def origin_of_setting(
    source: Source, operand: int | None, value: float | None, words: str, with_operations: Lines
) -> list[Source]:
    """List the lines that a constant or a function comes through, from the one that writes or computes it.

    `words` describe the change, and so may hold the keyword by which the setting is passed.
    """
    if (node := expression_at(source, operand)) is None:
        return [source]
    is_named = name_of(node.func if isinstance(node, ast.Call) else node) is not None
    # The arguments of a layer or an activation are arrays, and its settings stand where it is made.
    start = node.func if isinstance(node, ast.Call) and assignment_to(node.func, source.file) else node
    behind = [x for x in assignments_behind(start, source.file, with_operations) if not is_passing(x)]
    for part in (x for holder in (node, *behind) for x in _numbers_in(holder)) if value else ():
        # In half precision a constant is rounded by up to 1/256.
        if math.isclose(part.value, abs(value), rel_tol=2**-8) and part.value != 1:  # type: ignore[arg-type]
            return list(dict.fromkeys([line_of(part, source.file), source]))
    for holder in (node, *behind[:1]):
        if passed := argument_lines(holder, source.file, lambda key, _: key and key in words):
            return [passed[0], source]
    lines = [line_of(x, source.file) for x in behind[:2]]
    is_elsewhere = is_named and (start is not node or not isinstance(node, ast.Call))
    return [*lines[:1], source, *lines[1:]] if is_elsewhere else [source, *lines]


def origin_of_table(source: Source, with_operations: Lines) -> list[Source]:
    """List the lines that compute an array in NumPy for an expression. Those with a number come first."""
    found: list[ast.stmt] = []
    for statement in assignments_behind(expression_at(source), source.file, with_operations):
        called = (_function_called(x, source.file) for x in ast.walk(statement) if isinstance(x, ast.Call))
        inside = [x for function in filter(None, called) for x in statements_in(function)]
        found += [x for x in inside if isinstance(x, _Assignment | ast.Return)] or [statement]
    found = [x for x in found if not is_passing(x)]
    found.sort(key=lambda x: all(number.value in (0, 1, 2) for number in _numbers_in(x)))
    return [line_of(x, source.file) for x in found]


def passing_lines(source: Source, with_operations: Lines) -> list[tuple[Source, bool]]:
    """List the lines that hand an array on to an expression as it is, each with whether it calls anything."""
    behind = assignments_behind(expression_at(source), source.file, with_operations)
    passing = [
        x for x in behind if len(targets_of(x)) == 1 and (is_passing(x) or isinstance(x.value, ast.Name))
    ]
    return [(line_of(x, source.file), isinstance(x.value, ast.Call)) for x in passing]


def return_line(source: Source) -> list[Source]:
    """Give the next line at which the function around an expression returns, if it has one."""
    node = expression_at(source)
    function = node and next((x for x in enclosing(node, source.file) if isinstance(x, FUNCTIONS)), None)
    returns = (x for x in statements_in(function) if isinstance(x, ast.Return)) if function else ()
    return [line_of(x, source.file) for x in returns if (x.end_lineno or 0) >= source.line][:1]


def is_shared_constant(source: Source, operand: int | None) -> bool:
    """Return whether an expression reads a name of its module that another line reads too."""
    node = expression_at(source, operand)
    statements = (assignment_to(name, source.file) for name in setting_names(node)) if node else ()
    return any(_is_shared(x, source.file) for x in statements if x)


def reads_a_parameter(source: Source, operand: int | None) -> bool:
    """Return whether an expression takes a value straight from the caller of its function."""
    if (node := expression_at(source, operand)) is None:
        return False
    function = next((x for x in enclosing(node, source.file) if isinstance(x, FUNCTIONS)), None)
    parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)} if function else set()
    names = (x for x in ast.walk(node) if isinstance(x, ast.Name) and x.id in parameters - {"self"})
    return any(assignment_to(name, source.file) is None for name in names)


def written_arguments(node: ast.AST | None, file: str) -> list[Source]:
    return argument_lines(node, file, lambda _, value: isinstance(value, ast.Constant))[:2]


def assignments_behind(node: ast.AST | None, file: str, with_operations: Lines) -> list[_Assignment]:
    """Follow the names in an expression back through the assignments that make no operation."""
    found: dict[_Assignment, None] = {}
    nodes = [node] if node else []
    for _ in range(_MOST_STEPS):
        names = [x for each in nodes for x in setting_names(each)]
        nodes = []
        for statement in filter(None, (assignment_to(name, file) for name in names)):
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            is_plain = not any((file, line) in with_operations for line in lines)
            if is_plain and statement.value and statement not in found and not _is_a_size(statement.value):
                found[statement] = None
                nodes.append(statement.value)
    return list(found)


def setting_names(node: ast.AST) -> list[ast.expr]:
    """List the names in an expression that may stand for a setting."""
    return [x for x in ast.walk(node) if isinstance(x, ast.expr) and name_of(x) not in _NO_SETTINGS]


def is_passing(statement: ast.stmt) -> bool:
    """Return whether a statement is like `x = x` or `x = dropout(x)`, where it makes no operation."""
    if not isinstance(statement, ast.Assign):
        return False
    value = statement.value
    given = [*value.args[:1], getattr(value.func, "value", None)] if isinstance(value, ast.Call) else [value]
    return not set(targets_of(statement)).isdisjoint(map(name_of, given))


def is_choice(statement: _Assignment) -> bool:
    """Return whether a statement writes or computes a value, and does not only rename or declare one."""
    value = statement.value
    is_blank = isinstance(value, ast.Constant) and value.value is None
    return not (is_blank or name_of(value) or is_passing(statement))


def _is_shared(statement: _Assignment, file: str) -> bool:
    """Return whether a statement sets names of its module, each of which several lines read."""
    if not isinstance(module := next(enclosing(statement, file)), ast.Module):
        return False
    names = [x for x in setting_names(module) if x.lineno != statement.lineno]
    return all(len({x.lineno for x in names if name_of(x) == each}) > 1 for each in targets_of(statement))


def _is_a_size(value: ast.expr) -> bool:
    if isinstance(value, ast.Call) and name_of(value.func) == "len":
        return True
    parts = value.elts if isinstance(value, ast.Tuple) else [value]
    return all(getattr(x.value if isinstance(x, ast.Subscript) else x, "attr", "") == "shape" for x in parts)


def assignment_to(name: ast.AST, file: str) -> _Assignment | None:
    """Find the last assignment to a name in the nearest scope that has one, or to an attribute of `self`.

    One in a branch may never have run, so it counts only if there is no other, or the name is in it too.
    """
    wanted, scopes = name_of(name), list(enclosing(name, file))
    if isinstance(name, ast.Attribute):
        classes = [x for x in scopes if isinstance(x, ast.ClassDef)][:1]
        options = [x for each in classes for x in _assignments(ast.walk(each), wanted)]
        fields = [x for each in classes for x in _assignments(each.body, name.attr)]
        return next(iter(options[::-1] + fields), None) if wanted else None
    for depth, scope in enumerate(x for x in scopes if isinstance(x, (*FUNCTIONS, ast.Module))):
        options = _assignments(statements_in(scope), wanted)
        earlier = [x for x in options if depth or (x.end_lineno or 0) < getattr(name, "lineno", 0)]
        certain = [
            x for x in earlier if all(y in scopes for y in enclosing(x, file) if isinstance(y, ast.If))
        ]
        is_given = isinstance(scope, FUNCTIONS) and any(
            getattr(x, "arg", 0) == wanted for x in ast.walk(scope.args)
        )
        if certain or is_given:
            return certain[-1] if certain else None
        if earlier:
            return earlier[-1]
    return None


def _function_called(call: ast.Call, file: str) -> ast.AST | None:
    """Find the definition of a function or a method that is called in its own file."""
    name = (name_of(call.func) or "").removeprefix("self.")
    scopes = (x for x in enclosing(call, file) if isinstance(x, (*FUNCTIONS, ast.ClassDef, ast.Module)))
    defined = (x for scope in scopes for x in statements_in(scope) if isinstance(x, ast.FunctionDef))
    return next((x for x in defined if x.name == name), None)


def _assignments(nodes: Iterable[ast.AST], name: str | None) -> list[_Assignment]:
    found = [x for x in nodes if isinstance(x, _Assignment) and x.value and name in targets_of(x)]
    return sorted(found, key=lambda x: x.lineno)


def targets_of(statement: _Assignment) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [
        name
        for target in targets
        for x in ast.walk(target)
        if (name := name_of(x)) not in (None, "self") and name
    ]


def _numbers_in(node: ast.AST) -> Iterator[ast.Constant]:
    return (x for x in ast.walk(node) if isinstance(x, ast.Constant) and type(x.value) in (int, float))
