"""`frozen`: a pin that has outlived its generator and its reference."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import PinError
from ..files.disk import shown
from ..files.pin_format import Record
from ..reports.report import Report
from ..settings import project_root
from .arguments import nested
from .cache import remember
from .case import is_wide, is_x64_on, x64_as, x64_error
from .check import OpenPin, check

_KEY = ("frozen",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A pin's file, which is all that is needed to check it."""

    _file: Path

    def check(
        self, candidate: Callable[..., Any], /, *, rtol: float | None = None, atol: float | None = None
    ) -> Report:
        """Run the candidate on the stored inputs, as nested dicts and lists, and raise unless it agrees."""
        __tracebackhide__ = True
        remembered = remember(self._file, "Restore it from version control.")
        record = remembered.record
        needs_x64 = is_x64_on() or (
            record.x64 and any(entry.kind == "jax" and is_wide(entry.dtype) for entry in record.inputs)
        )
        if needs_x64 != record.x64:
            raise x64_error(shown(self._file), record.x64)
        if remembered.key is not _KEY:
            remembered.made, remembered.key = self._opened(record), _KEY
        return check(remembered.made, candidate, rtol, atol)

    def _opened(self, record: Record) -> OpenPin:
        __tracebackhide__ = True
        if not record.has_inputs:
            raise PinError(
                f"{shown(self._file)} was written with store_inputs=False, so it has no inputs to run on. "
                "Keep a generator that makes them, and give it the old outputs: expected=, from parity.load."
            )
        with x64_as(record.x64):
            args = nested(record.inputs)
        return OpenPin(f"{self._file.parent.name}/{self._file.stem}", None, args, record.options, record)


def frozen(path: str | os.PathLike[str]) -> Frozen:
    """A pin that is checked from its file alone, once the code that made it is gone.

    A relative path starts at the working folder or, if the file is not there, at the project's root.
    """
    file = Path(path).absolute()
    from_root = project_root(Path.cwd()) / path
    return Frozen(from_root if not os.path.exists(file) and os.path.exists(from_root) else file)
