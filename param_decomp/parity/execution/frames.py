"""Python stacks, and which of their frames are the user's."""

import itertools
import linecache
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_OUR_FOLDER = str(Path(__file__).parents[1])
_FRAMEWORKS = ("jax", "jaxlib", "numpy", "equinox", "flax", "optax")


class Frame(NamedTuple):
    """A line that a thread was executing."""

    module: str
    file: str
    line: int
    function: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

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
    """The frames in the user's own files; failing those, in installed packages other than the frameworks."""
    outside = [
        frame
        for frame in stack
        if frame.package not in _FRAMEWORKS and not frame.file.startswith((_OUR_FOLDER, "<frozen"))
    ]
    own = tuple(frame for frame in outside if not frame.file.startswith(_LIBRARY_FOLDERS))
    return own or tuple(frame for frame in outside if "site-packages" in frame.file)
