"""One pin: a generator at one value of its parameters, and the file beside its module."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ..errors import PinError
from ..files.disk import regen_command, shown
from ..files.drift import allowing_for, input_drift
from ..files.entries import input_entries, is_stateless
from ..files.pin_format import Record
from ..programs.calls import argument_leaves
from .arguments import abridged, restored, structure_changes
from .cache import remember
from .case import Case, is_x64_on, needs_x64, x64_as, x64_error
from .check import OpenPin


@dataclasses.dataclass(eq=False)
class Pin:
    """`name` is `module/generator-value`. `rival` is the line of another generator that claims the file."""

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

    def open(self) -> OpenPin:
        """The reference, the stored inputs in the generator's structure, and the pinned outputs."""
        __tracebackhide__ = True
        self._require_unique()
        remembered = remember(self._existing_file(), self.damage_remedy)
        key = self, *_surroundings(self.function)
        if remembered.key is not None and _are_the_same(key, remembered.key):
            opened: OpenPin = remembered.made
            return opened
        opened = self._opened(remembered.record)
        # An object that a candidate could change, and that `fresh` cannot copy, is made anew each time.
        if all(is_stateless(leaf.value) for leaf in argument_leaves(opened.args).values()):
            remembered.made, remembered.key = opened, key
        return opened

    @property
    def damage_remedy(self) -> str:
        """What to do about a file that cannot be read."""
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
                f"The pin {self.name} is missing: there is no {shown(self.file)}. Tests never write pins; "
                f"run {regen_command(self.name)} and commit the file. If the generator or its module was "
                f"renamed, move the old file there instead.{unseen if is_nested else ''}"
            ) from None
        except OSError:
            pass  # Reading it will name the cause.
        return self.file

    def _opened(self, record: Record) -> OpenPin:
        __tracebackhide__ = True
        if is_x64_on() and not record.x64:
            raise x64_error(self.name, record.x64)
        case = self.case()
        if needs_x64(case.args) != record.x64:
            raise x64_error(self.name, record.x64)
        if changes := structure_changes(case.args, record.inputs):
            raise self._stale("its generator's inputs are not the stored ones", changes)
        if case.options.grad != record.options.grad:
            raise self._stale("its Case has changed", [f"grad: {record.options.grad} -> {case.options.grad}"])
        with x64_as(record.x64):
            entries = record.inputs if record.has_inputs else input_entries(case.args)
            if not record.has_inputs and (drift := input_drift(entries, record.inputs)) is not None:
                if not drift.ok:
                    changes = [f"{leaf.name}: {leaf.findings[0]}" for leaf in drift.bad_leaves]
                    raise self._stale("it stores no inputs, and its generator now gives others", changes)
                record = allowing_for(drift, record)
            # Copies even of the generator's own values, which another test could donate or change.
            args = restored(case.args, entries)
        return OpenPin(self.name, case.reference, args, case.options, record)

    def _stale(self, cause: str, changes: list[str]) -> PinError:
        listed = "".join(f"\n  {change}" for change in abridged(changes))
        return PinError(
            f"The pin {self.name} is stale: {cause}.{listed}\n"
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


def _surroundings(function: Callable[..., Any]) -> list[object]:
    """What a test might change under a generator: JAX's settings, and the variables that it reads."""
    function, config = inspect.unwrap(function), jax.config
    found: list[object] = [
        is_x64_on(),
        config.jax_threefry_partitionable,  # type: ignore[attr-defined]
        config.jax_default_prng_impl,  # type: ignore[attr-defined]
        config.jax_default_device,  # type: ignore[attr-defined]
        jax.sharding.get_abstract_mesh(),
    ]
    found += map(function.__globals__.get, function.__code__.co_names)
    return found + [cell.cell_contents for cell in function.__closure__ or ()]


def _are_the_same(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))
