"""`Pin`: one generator with one set of parameters, and opening its file through it."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..comparison import where
from ..errors import PinError
from ..files.disk import regen_command
from ..files.drift import allow_for_drift, explain_changed_inputs, input_drift
from ..files.entries import input_entries, is_stateless
from ..files.pin_format import PinRecord
from ..programs.calls import argument_leaves
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.paths import display_path
from ..reports.report import LeafReport, Report
from ..reports.text import indented_list
from .arguments import restore_arguments, structure_changes
from .case import Case, is_x64_on, needs_x64, x64_as, x64_error
from .frozen import open_without_code
from .memory import are_the_same, read_file, surroundings
from .opened import OpenPin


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

    def open(self, with_reference: bool = False) -> OpenPin:
        """Gather the reference, the stored inputs in the generator's structure, and the pinned outputs.

        Unless `with_reference`, the generator of a standalone pin is not run, since it would load PyTorch.
        """
        __tracebackhide__ = True
        self._require_unique()
        cached = read_file(self._existing_file(), self.damage_remedy)
        if cached.record.standalone and not with_reference:
            return open_without_code(cached, self.file, self.name)
        key = self, *surroundings(self.function)
        if cached.key is not None and are_the_same(key, cached.key):
            opened: OpenPin = cached.made
            return opened
        opened = self._open_with_generator(cached.record)
        # An object that a candidate could change, and that `fresh` cannot copy, is made anew each time.
        if all(is_stateless(leaf.value) for leaf in argument_leaves(opened.args).values()):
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

    def _open_with_generator(self, record: PinRecord) -> OpenPin:
        __tracebackhide__ = True
        if is_x64_on() and not record.x64:
            raise x64_error(self.name, record.x64)
        try:
            case = self.case()
        except ImportError as error:
            if not record.pytorch:
                raise
            raise PinError(
                f"The generator of {self.name} must run for its inputs, and it imports {error.name}. "
                "Import and load the PyTorch model inside the reference function, which no check calls."
            ) from error
        if needs_x64(case.args) != record.x64:
            raise x64_error(self.name, record.x64)
        if changes := structure_changes(case.args, record.inputs):
            self._fail_if_loaded(record, changes)
            raise self._stale("its generator's inputs are not the stored ones", [x.summary for x in changes])
        if case.options.grad != record.options.grad:
            raise self._stale("its Case has changed", [f"grad: {record.options.grad} -> {case.options.grad}"])
        if not where.are_the_same(case.options.where, record.options.where):
            raise self._stale("its Case has changed", ["where= gives other masks"])
        with x64_as(record.x64):
            standard = record.standard
            entries = record.inputs if record.has_inputs else input_entries(case.args)
            if not record.has_inputs and (drift := input_drift(entries, record.inputs)) is not None:
                if not drift.ok:
                    self._fail_if_loaded(record, explain_changed_inputs(drift, entries, record.inputs))
                    moved = [leaf.summary for leaf in drift.bad_leaves]
                    raise self._stale("it stores no inputs, and its generator now gives others", moved)
                standard = allow_for_drift(drift, record)
            # Copies even of the generator's own values, which another test could donate or change.
            args = restore_arguments(case.args, entries)
        return OpenPin(self.name, case.reference, args, case.options, record, standard)

    def _fail_if_loaded(self, record: PinRecord, leaves: list[LeafReport]) -> None:
        """Fail if the outputs were made elsewhere: they belong to a checkpoint, so the loader is at fault."""
        __tracebackhide__ = True
        if (record.from_elsewhere or record.pytorch) and not record.has_inputs:
            note = Finding(Kind.LOADER_AT_FAULT, command=regen_command(self.name))
            conclude(Report(tuple(leaves), (note,)), self.name)

    def _stale(self, cause: str, changes: list[str]) -> PinError:
        return PinError(
            f"The pin {self.name} is stale: {cause}.{indented_list(changes)}"
            f"Run {regen_command(self.name)} to see what moved, and add --accept if that is intended."
        )

    def _require_unique(self) -> None:
        __tracebackhide__ = True
        if self.rival is not None:
            first, second = sorted((self.line, self.rival))
            raise PinError(
                f"Two generators have the name {self.name}, at lines {first} and {second}, and would share "
                "one file (which ignores case on macOS and Windows). Rename one, or use @pin(key=[values])."
            )
