"""The syntax of a source file: the expression at a `Source`, and what it and its values are called."""

import ast
import contextlib
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence

from ..programs.program import Op
from ..programs.source import Source

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# A longer expression is called by its operation.
_LONGEST_QUOTE = 40


def expression_at(source: Source, operand: int | None = None) -> ast.expr | None:
    """Find an expression in its file, or one side of it if it is an operator."""
    node = _parsed(source.file)[0].get(source.span)
    if isinstance(node, ast.BinOp) and operand in (0, 1):
        return (node.left, node.right)[operand]
    return node if node is None or isinstance(node, ast.expr) else getattr(node, "value", None)


def enclosing(node: ast.AST, file: str) -> Iterator[ast.AST]:
    """Yield the nodes around one, innermost first."""
    parents = _parsed(file)[1]
    while node in parents:
        yield (node := parents[node])


def statement_line(source: Source) -> tuple[str, int]:
    """Return the file and the first line of the statement that holds an expression."""
    node = expression_at(source)
    around = enclosing(node, source.file) if node else ()
    return source.file, next((x.lineno for x in around if isinstance(x, ast.stmt)), source.line)


def statements_in(scope: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements of a function or a module, without those of the functions inside it."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.stmt):
            yield child
            yield from () if isinstance(child, (*FUNCTIONS, ast.ClassDef)) else statements_in(child)


def line_of(node: ast.expr | ast.stmt, file: str) -> Source:
    return Source(file, node.lineno, linecache.getline(file, node.lineno).strip())


def name_of(node: ast.AST | None) -> str | None:
    """Return "x" for a name, and "self.x" for an attribute of `self`."""
    if isinstance(node, ast.Attribute) and name_of(node.value) == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def operand_name(source: Source, operand: int | None) -> str | None:
    """Return the name by which the source calls an operand, if it is only a name."""
    node = expression_at(source, operand)
    return node.attr if isinstance(node, ast.Attribute) else name_of(node)


def result_name(source: Source, number: int) -> str | None:
    """Return the name to which an expression, or that one of its results, is assigned."""
    node = expression_at(source)
    statement = node and next(enclosing(node, source.file), None)
    if not isinstance(statement, ast.Assign):
        return None
    target = statement.targets[0]
    name = name_of(dict(enumerate(target.elts)).get(number) if isinstance(target, ast.Tuple) else target)
    return None if name == "_" else name


def is_temporary(source: Source) -> bool:
    """Return whether an expression's value goes straight into another, so that no name can refer to it."""
    node = expression_at(source)
    parent = node and next(enclosing(node, source.file), None)
    return isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Compare)


def argument_lines(
    node: ast.AST | None, file: str, is_wanted: Callable[[str, ast.expr], object]
) -> list[Source]:
    """List the later lines of a call that hold the arguments which are wanted, by their keyword and value."""
    call = node if isinstance(node, ast.Call) else getattr(node, "value", None)
    if not isinstance(call, ast.Call):
        return []
    arguments = [*(("", x) for x in call.args), *((x.arg or "", x.value) for x in call.keywords)]
    return [line_of(x, file) for key, x in arguments if x.lineno > call.lineno and is_wanted(key, x)]


def text_of(stack: Sequence[Source], op: Op) -> str:
    """Quote the innermost expression of a stack if it is short, or else name its operation."""
    return _quoted(expression_at(stack[0]) if stack else None) or f"the {op.name}"


def operand_text(source: Source, operand: int) -> str | None:
    """Quote one side of an operator, if it is short."""
    is_operator = isinstance(expression_at(source), ast.BinOp)
    return _quoted(expression_at(source, operand)) if is_operator else None


def _quoted(node: ast.expr | None) -> str | None:
    text = ast.unparse(node) if node else ""
    return f"`{text}`" if 0 < len(text) <= _LONGEST_QUOTE else None


def _parsed(file: str) -> tuple[dict[object, ast.AST], dict[ast.AST, ast.AST]]:
    """Return a file's expressions by their spans, and the parent of each node."""
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parse(code: str) -> tuple[dict[object, ast.AST], dict[ast.AST, ast.AST]]:
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(code)))
    spans: dict[object, ast.AST] = {}
    for x in (x for x in nodes if isinstance(x, ast.expr | ast.AugAssign)):
        spans[x.lineno, x.end_lineno, x.col_offset, x.end_col_offset] = x
    return spans, {child: node for node in nodes for child in ast.iter_child_nodes(node)}
