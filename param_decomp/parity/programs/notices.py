"""`Notices`: what a PyTorch call, deep inside a user's function, has to tell the check around it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Notices:
    """`notes` and `weakened` are for the report. `buffers` are inputs that PyTorch gives no gradient."""

    is_pytorch: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    weakened: list[str] = dataclasses.field(default_factory=list)
    buffers: list[Any] = dataclasses.field(default_factory=list)


_open: contextvars.ContextVar[Notices | None] = contextvars.ContextVar("notices", default=None)


def notices() -> Notices:
    """Those of the present check. Outside any, new ones that nobody reads."""
    return _open.get() or Notices()


@contextlib.contextmanager
def heard_by(listener: Notices) -> Iterator[None]:
    token = _open.set(listener)
    try:
        yield
    finally:
        listener.buffers.clear()
        _open.reset(token)
