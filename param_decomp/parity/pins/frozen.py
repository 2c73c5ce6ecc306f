"""Opening a pin from its file alone."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import PinError
from ..reports.paths import display_path
from ..reports.report import Report
from ..settings import project_root
from .arguments import arguments_from_file
from .case import is_wide, is_x64_on, x64_as, x64_error
from .memory import OpenFile, read_file
from .opened import OpenPin, check_pin

# The key under which a pin is cached when it was opened without a generator.
_FROZEN = ("frozen",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A pin's file, which is all that is needed to check it."""

    _file: Path

    def check(
        self,
        candidate: Callable[..., Any],
        /,
        *,
        convert: Callable[..., Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        allow_less_precise: bool | float | None = None,
    ) -> Report:
        """Run the candidate on the stored inputs, as nested dicts and lists, and raise unless it agrees.

        `convert` gives the candidate's arguments from those, as in `assert_parity`.
        """
        __tracebackhide__ = True
        cached = read_file(self._file, "Restore it from version control.")
        opened = open_without_code(cached, self._file, f"{self._file.parent.name}/{self._file.stem}")
        return check_pin(opened, candidate, rtol, atol, allow_less_precise, convert)


def open_without_code(cached: OpenFile, file: Path, name: str) -> OpenPin:
    __tracebackhide__ = True
    record = cached.record
    is_x64 = is_x64_on() or (
        record.x64 and any(entry.kind == "jax" and is_wide(entry.dtype) for entry in record.inputs)
    )
    if is_x64 != record.x64:
        raise x64_error(display_path(file), record.x64)
    if not record.has_inputs:
        raise PinError(
            f"{display_path(file)} was written with store_inputs=False, so it has no inputs to run on. "
            "Keep a generator that makes them, and give it the old outputs: expected=, from parity.load."
        )
    if cached.key is not _FROZEN:
        with x64_as(record.x64):
            cached.made = OpenPin(
                name, None, arguments_from_file(record.inputs), record.options, record, record.standard
            )
        cached.key = _FROZEN
    opened: OpenPin = cached.made
    return opened


def frozen(path: str | os.PathLike[str]) -> Frozen:
    """Return a pin that is checked from its file alone, once the code that made it is gone.

    A relative path starts at the working folder or, if the file is not there, at the project's root.
    """
    file = Path(path).absolute()
    from_root = project_root(Path.cwd()) / path
    return Frozen(from_root if not os.path.exists(file) and os.path.exists(from_root) else file)
