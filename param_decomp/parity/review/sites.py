"""Where an assertion stands in a suite: the test's own line, and the call that sets its tolerance."""

import ast
import dataclasses
import functools
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from ..reports.review import Site

_OURS = str(Path(__file__).parents[1])
_LONGEST_TEXT = 160
# A predicate that lies deeper than this in other files belongs to the code under test.
_DEEPEST_WRAPPER = 4
_EXPECTED = re.compile(r"expect|desire|golden|want|target|(?<![a-z])ref|\bexp\b", re.IGNORECASE)

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Frame(NamedTuple):
    """A place in running code. It holds none of that code's variables, which would keep arrays alive."""

    code: CodeType
    instruction: int
    line: int

    @property
    def file(self) -> str:
        return self.code.co_filename


@dataclasses.dataclass(frozen=True)
class Route:
    """The frames that led to an assertion, and to the call that was given its tolerance, innermost first.

    `positional` names the parameters that this call may give by position.
    """

    frames: tuple[Frame, ...]
    tolerance_frames: tuple[Frame, ...]
    positional: tuple[str, ...]
    is_predicate: bool


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def current_frames() -> tuple[Frame, ...]:
    """List the running frames, innermost first, without ours."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if not is_ours(frame.f_code):
            frames.append(Frame(frame.f_code, frame.f_lasti, frame.f_lineno))
    return tuple(frames)


def frame_of_test(frames: Sequence[Frame], name: str, file: str) -> Frame | None:
    """Find the test function's frame, or in a fixture or a thread the outermost one of the test's file."""
    # Hypothesis gives its own wrapper the test's name, so the innermost frame of that name is the test's.
    named = [x for x in frames if x.code.co_name == name][:1]
    in_file = [x for x in frames if x.file == file]
    # A decorator that makes several tests of one function gives each a longer name.
    renamed = [x for x in in_file if name.startswith(x.code.co_name)]
    if (test := next(iter((named or renamed or in_file)[::-1]), None)) is None:
        return None
    # A function inside the test is a part of it, unless it only compares what it is given.
    inner = (x for x in frames if x.code.co_qualname.startswith(f"{test.code.co_qualname}.<locals>."))
    return next((x for x in inner if not _reads_a_parameter(x)), test)


def is_asserted(route: Route, test: Frame) -> bool:
    """Return whether the answer of a predicate such as `allclose` is one that the test relies on."""
    frames = route.frames[: route.frames.index(test) + 1]
    statement, is_in_suite = (
        _statement_at(frames[0]),
        frames[0].file == test.file or "conftest" in frames[0].file,
    )
    if isinstance(statement, ast.If | ast.While):
        return is_in_suite and (isinstance(statement.body[0], ast.Raise) or _asserts(statement.body[0]))
    return is_in_suite or (len(frames) <= _DEEPEST_WRAPPER and _asserts(_statement_at(test)))


def has_expected_first(test: Frame) -> bool:
    """Return whether the test's line names the trusted side first, as `check(expected, y)` does."""
    for node in ast.walk(statement) if (statement := _statement_at(test)) else ():
        if isinstance(node, ast.Call) and len(node.args) > 1 and not _is_asserting_truth(node):
            first, second = (_EXPECTED.search(ast.unparse(x)) for x in node.args[:2])
            return bool(first) and not second
    return False


def site_of(route: Route, keywords: tuple[str, str], test: Frame) -> Site | None:
    """Find the call in which the tolerance is written, going outwards while wrappers only pass it on."""
    frames, positional = list(route.tolerance_frames), route.positional
    least_arguments = 2 if route.tolerance_frames is route.frames else 1
    while frames and (call := _call_at(frame := frames[0])):
        if len(call.args) + len(call.keywords) < least_arguments and not _has_stars(call):
            return None  # A builtin such as `map` stands between this call and the assertion.
        given = dict(zip(positional, call.args, strict=False))
        given |= {x.arg or "**": x.value for x in call.keywords}
        values = [given.get(keyword, given.get("**")) if keyword else None for keyword in keywords]
        wrapper, passed = _wrapper_around(frame, values)
        names = [x.code.co_name for x in frames]
        if wrapper is None or wrapper.name == test.code.co_name or wrapper.name not in names:
            if _has_stars(call):
                return None
            spans = [_span(given[x]) if x in given else None for x in keywords]
            return Site(frame.file, _span(call), keywords, (spans[0], spans[1]))
        rest = wrapper.args.kwarg and wrapper.args.kwarg.arg
        rtol, atol = (old if new == rest else new for old, new in zip(keywords, passed, strict=True))
        keywords, frames, least_arguments = (rtol, atol), frames[names.index(wrapper.name) + 1 :], 1
        positional = tuple(
            x.arg for x in (*wrapper.args.posonlyargs, *wrapper.args.args) if x.arg not in ("self", "cls")
        )
    return None


def statement_text(frame: Frame) -> str:
    """Give the start of a frame's statement, on one line."""
    lines = (linecache.getline(frame.file, number).strip() for number in lines_of_statement(frame))
    return textwrap.shorten(
        " ".join(lines).replace("( ", "(").replace(" )", ")"), _LONGEST_TEXT, placeholder=" ..."
    )


def lines_of_statement(frame: Frame) -> range:
    statement = _statement_at(frame)
    return range(getattr(statement, "lineno", frame.line), getattr(statement, "end_lineno", frame.line) + 1)


def functions_behind(frames: Sequence[Frame], test: Frame) -> Iterator[Function]:
    """Yield the functions from the assertion out to the test, and those of the test's file that they name."""
    pending = [
        node for x in frames[: frames.index(test) + 1] for node in _nodes_at(x) if isinstance(node, Function)
    ]
    tree = _parse(test.file)
    known = {x.name: x for x in ast.walk(tree) if isinstance(x, Function)} if tree else {}
    while pending:
        yield (function := pending.pop())
        names = {getattr(x, "id", None) or getattr(x, "attr", "") for x in ast.walk(function)}
        names |= {x.arg for x in function.args.args}
        pending += [known.pop(name) for name in sorted(names & known.keys())]


def _wrapper_around(frame: Frame, values: list[ast.expr | None]) -> tuple[Function | None, list[str]]:
    """Find the function whose parameters some of the values are. Give their names, and "" for others."""
    for function in (x for x in _nodes_at(frame)[::-1] if isinstance(x, Function)):
        parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        parameters -= {
            x.id for x in ast.walk(function) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
        }
        passed = [x.id if isinstance(x, ast.Name) and x.id in parameters else "" for x in values]
        if any(passed):
            return function, passed
    return None, []


def _reads_a_parameter(frame: Frame) -> bool:
    code, statement = frame.code, _statement_at(frame)
    names = {x.id for x in ast.walk(statement) if isinstance(x, ast.Name)} if statement else set()
    return code.co_name.startswith("<") or not names.isdisjoint(code.co_varnames[: code.co_argcount])


def _has_stars(call: ast.Call) -> bool:
    return any(isinstance(x, ast.Starred) for x in call.args) or any(x.arg is None for x in call.keywords)


def _asserts(statement: ast.AST | None) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return bool(re.search(r"assert|fail", ast.unparse(statement.value.func), re.IGNORECASE))
    return isinstance(statement, ast.Assert)


def _is_asserting_truth(call: ast.Call) -> bool:
    return ast.unparse(call.func).endswith("assertTrue")


def _statement_at(frame: Frame) -> ast.stmt | None:
    return next((x for x in _nodes_at(frame)[::-1] if isinstance(x, ast.stmt)), None)


def _call_at(frame: Frame) -> ast.Call | None:
    """Find the call that a frame is making. Python puts the start of a method's call at its name."""
    _, line, _, column = list(frame.code.co_positions())[frame.instruction // 2]
    calls = (x for x in _nodes_at(frame) if isinstance(x, ast.Call))
    return next((x for x in calls if (x.end_lineno, x.end_col_offset) == (line, column)), None)


@functools.lru_cache(maxsize=4096)
def _nodes_at(frame: Frame) -> list[ast.AST]:
    """List the syntax nodes that cover a frame's line, from the outermost."""
    found, pending = [], [tree] if (tree := _parse(frame.file)) else list[ast.AST]()
    for node in pending:
        if getattr(node, "lineno", 0) <= frame.line <= getattr(node, "end_lineno", frame.line):
            found.append(node)
            pending += ast.iter_child_nodes(node)
    return found


@functools.lru_cache(maxsize=64)
def _parse(file: str) -> ast.AST | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file was edited after it was imported.
        return None


def _span(node: ast.expr) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
