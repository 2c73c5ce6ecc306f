"""`Pin`: one generator with one set of parameters, and opening its file through it."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checks.check import one_check
from ..errors import PinError
from ..files.disk import regen_command
from ..files.entries import input_entries, is_stateless
from ..files.pin_format import PinRecord
from ..programs.calls import Function, argument_leaves
from ..programs.trace import first_line
from ..reports.findings import Finding, Kind
from ..reports.paths import display_path
from .arguments import restore_arguments
from .case import Case, is_x64_on, needs_x64, x64_as, x64_error
from .frozen import open_without_code
from .memory import are_the_same, read_file, surroundings
from .opened import OpenPin
from .opening import open_case


@dataclasses.dataclass(eq=False)
class Pin:
    """One pin, named `module/generator-value`. `rival` is the line of another generator of its file."""

    name: str
    file: Path
    function: Callable[..., Any]
    parameters: Mapping[str, Any]
    line: int
    rival: int | None = None

    def case(self) -> Case:
        """Run the generator."""
        __tracebackhide__ = True
        self._require_unique()
        case = self.function(**self.parameters)
        if not isinstance(case, Case):
            found = "None" if case is None else f"a {type(case).__name__}"
            raise PinError(
                f"The generator {self.name} returned {found}. Return parity.Case(reference, *args)."
            )
        return case

    def open(self, with_reference: bool = False, convert: Function | None = None) -> OpenPin:
        """Gather the reference, the stored inputs in the generator's structure, and the pinned outputs.

        Raises `PinError` if the pin is stale. Unless `with_reference`, a standalone pin is opened as stored
        where its generator cannot run. `convert` may lead from the stored inputs to the generator's new tree.
        """
        __tracebackhide__ = True
        self._require_unique()
        cached = read_file(self._existing_file(), self.damage_remedy)
        record, key = cached.record, (self, with_reference, *surroundings(self.function))
        if cached.key is not None and are_the_same(key, cached.key):
            opened: OpenPin = cached.made
            return opened
        if is_x64_on() and not record.x64:
            raise x64_error(self.name, record.x64)
        try:
            case = self.case()
        except _cannot_run() as error:
            if record.standalone and not with_reference:
                note = Finding(Kind.GENERATOR_NOT_RUN, reason=first_line(error))
                opened = dataclasses.replace(open_without_code(cached, self.file, self.name), caveats=(note,))
            elif record.pytorch and isinstance(error, ImportError):
                raise PinError(
                    f"The generator of {self.name} must run for its inputs, and it imports {error.name}. "
                    "Import and load the PyTorch model inside the reference function, which no check calls."
                ) from error
            else:
                raise
        else:
            opened = self._open_case(case, record, convert)
        # An object that a candidate could change, and that `fresh` cannot copy, is made anew each time.
        if _is_reusable(opened) and not opened.convert:
            cached.made, cached.key = opened, key
        return opened

    @property
    def damage_remedy(self) -> str:
        """Say what to do about a file that cannot be read."""
        return (
            f"Restore it from version control, or write it anew with {regen_command(self.name, '--accept')}."
        )

    def _existing_file(self) -> Path:
        __tracebackhide__ = True
        try:
            self.file.lstat()
        except (FileNotFoundError, NotADirectoryError):
            is_nested = "<locals>" in getattr(self.function, "__qualname__", "")
            unseen = " That command runs no test, so move a generator out of any test or fixture first."
            raise PinError(
                f"The pin {self.name} is missing: there is no {display_path(self.file)}. "
                "Tests never write pins; "
                f"run {regen_command(self.name)} and commit the file. If the generator or its module was "
                f"renamed, move the old file there instead.{unseen if is_nested else ''}"
            ) from None
        except OSError:
            pass  # Reading it will name the cause.
        return self.file

    def _open_case(self, case: Case, record: PinRecord, convert: Function | None) -> OpenPin:
        __tracebackhide__ = True
        if needs_x64(case.args) != record.x64:
            raise x64_error(self.name, record.x64)
        with x64_as(record.x64), one_check(self.name):
            opened, has_called_reference = open_case(self.name, case, record, convert)
        if not has_called_reference or _is_reusable(opened):
            return opened
        # The reference may have changed an object that cannot be copied.
        args = self.case().args
        with x64_as(record.x64):
            return dataclasses.replace(opened, args=restore_arguments(args, input_entries(opened.args)))

    def _require_unique(self) -> None:
        __tracebackhide__ = True
        if self.rival is not None:
            first, second = sorted((self.line, self.rival))
            raise PinError(
                f"Two generators have the name {self.name}, at lines {first} and {second}, and would share "
                "one file (which ignores case on macOS and Windows). Rename one, or use @pin(key=[values])."
            )


def _is_reusable(pin: OpenPin) -> bool:
    return all(is_stateless(leaf.value) for leaf in argument_leaves(pin.args).values())


def _cannot_run() -> tuple[type[BaseException], ...]:
    """Return what a generator raises if it lacks a module or skips itself, for which it imports pytest."""
    pytest = sys.modules.get("pytest")
    return (ImportError, pytest.skip.Exception) if pytest else (ImportError,)
