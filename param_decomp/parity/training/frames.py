"""Python stacks, and which of their frames are the user's."""

import collections
import itertools
import linecache
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ..programs.source import is_users


class Frame(NamedTuple):
    """A line that a thread was executing."""

    module: str
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} in {self.function}" + (f": {text}" if text else "")


Stack = tuple[Frame, ...]
"""Innermost frame first."""


def stack_of(frame: FrameType, below: FrameType | None = None) -> Stack:
    """The stack that ends in `frame`, without the frame `below` and its callers."""
    frames = itertools.takewhile(lambda entry: entry[0] is not below, traceback.walk_stack(frame))
    return tuple(
        Frame(str(f.f_globals.get("__name__")), f.f_code.co_filename, line or 0, f.f_code.co_name)
        for f, line in frames
    )


def users_frames(stack: Stack) -> Stack:
    """The user's frames. Those in an installed package, such as a logger, count only failing others."""
    theirs = tuple(frame for frame in stack if is_users(frame.file))
    return tuple(frame for frame in theirs if "-packages" not in frame.file) or theirs


class LineTimer:
    """A function that notes how long it spends on each of the user's lines, the library's time included."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._seconds: dict[Stack, float] = collections.defaultdict(float)

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        caller, earlier = sys._getframe(), sys.gettrace()
        place: Stack = ()
        since = time.perf_counter()

        def note(frame: FrameType, event: str, value: object) -> Any:
            nonlocal place, since
            if not is_users(frame.f_code.co_filename):
                return None
            self._seconds[place] += time.perf_counter() - since
            place = stack_of(frame.f_back or frame if event == "return" else frame, below=caller)
            since = time.perf_counter()
            return note

        sys.settrace(note)
        try:
            return self._fn(*args)
        finally:
            sys.settrace(earlier)

    def slowest(self) -> Stack:
        return max(self._seconds, key=self._seconds.__getitem__, default=())
