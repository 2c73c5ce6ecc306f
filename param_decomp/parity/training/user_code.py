"""The user's code as a check meets it: the function that was passed, and its lines on the stack."""

import inspect
import itertools
import linecache
import traceback
from types import FrameType
from typing import NamedTuple

from ..programs.source import is_users


class StackFrame(NamedTuple):
    """A line that a thread was executing."""

    module: str
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} in {self.function}" + (f": {text}" if text else "")


CallStack = tuple[StackFrame, ...]
"""Innermost frame first."""


def stack_of(frame: FrameType, below: FrameType | None = None) -> CallStack:
    """Return the stack that ends in `frame`, without the frame `below` and its callers."""
    frames = itertools.takewhile(lambda entry: entry[0] is not below, traceback.walk_stack(frame))
    return tuple(
        StackFrame(str(f.f_globals.get("__name__")), f.f_code.co_filename, line or 0, f.f_code.co_name)
        for f, line in frames
    )


def user_frames(stack: CallStack) -> CallStack:
    """Return the user's frames.

    Those in an installed package, such as a logger, count only if there is no other.
    """
    theirs = tuple(frame for frame in stack if is_users(frame.file))
    return tuple(frame for frame in theirs if "-packages" not in frame.file) or theirs


def require_function(fn: object, check: str) -> None:
    """Raise `TypeError` unless calling `fn` runs its body. `check` is the public name that was given it."""
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(
            f"{check} takes a function first, not {type(fn).__name__}. "
            f"Write {check}(step, state, ...), and not {check}(step(state, ...))."
        )
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_lazy(fn) for is_lazy in tests):
        raise TypeError(
            f"Calling {getattr(fn, '__name__', 'this function')} runs none of its body, as it yields or is "
            f"async, so {check} would see nothing. Pass a function that runs it to its end."
        )
