"""`Notices`: what a call or a trace, deep inside a user's function, has to tell the check around it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ..reports.findings import Finding


@dataclasses.dataclass
class Notices:
    """`caveats` are for the report. `buffers` are inputs that PyTorch gives no gradient."""

    is_pytorch: bool = False
    caveats: list[Finding] = dataclasses.field(default_factory=list)
    buffers: list[Any] = dataclasses.field(default_factory=list)
    # Gives the source files that the last trace passed through.
    find_files: Callable[[], set[str]] = set


_open: contextvars.ContextVar[Notices | None] = contextvars.ContextVar("notices", default=None)


def notices() -> Notices:
    """Return the notices of the present check. Outside any check, they are new ones that nobody reads."""
    return _open.get() or Notices()


@contextlib.contextmanager
def collect_notices(collected: Notices) -> Iterator[None]:
    """A context whose PyTorch calls add their notices to `collected`."""
    token = _open.set(collected)
    try:
        yield
    finally:
        collected.buffers.clear()
        _open.reset(token)
