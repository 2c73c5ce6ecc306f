"""Opening a pin, through its generator or frozen, and holding a candidate to it.

An opened pin is kept for later checks, for as long as its file's bytes and its generator's surroundings
stay the same.
"""

import dataclasses
import inspect
import math
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cachetools
import jax

from ..checks.check import check, one_check
from ..checks.sides import Side
from ..comparison import where
from ..comparison.tolerances import Options
from ..devices.simulation import present_device
from ..errors import PinError
from ..files.disk import open_file, regen_command
from ..files.drift import allow_for_drift, explain_changed_inputs, input_drift
from ..files.entries import input_entries, is_stateless
from ..files.pin_format import PinRecord, decode
from ..processes.machine import describe, differences
from ..programs.calls import argument_leaves
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.paths import display_path
from ..reports.report import LeafReport, Report
from ..reports.text import indented_list
from ..settings import project_root
from ..verdict.standard import Standard
from .arguments import arguments_from_file, restore_arguments, structure_changes
from .case import Case, is_wide, is_x64_on, needs_x64, x64_as, x64_error

# What is kept of opened pins. Each xdist worker has its own, and already costs about as much.
_BUDGET_BYTES = 256 << 20
# The key under which a pin is cached when it was opened without a generator.
_FROZEN = ("frozen",)


@dataclasses.dataclass(frozen=True)
class OpenPin:
    """A pin ready to run, under `x64_as(record.x64)`. `args` are shared, so call on copies of them.

    A frozen pin has no `reference`.
    """

    name: str
    reference: Callable[..., Any] | None
    args: tuple[Any, ...]
    options: Options
    record: PinRecord
    standard: Standard


def check_pin(
    pin: OpenPin,
    candidate: Callable[..., Any],
    rtol: float | None,
    atol: float | None,
    allow_less_precise: bool | float | None,
) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the candidate gives the pinned outputs."""
    __tracebackhide__ = True
    if not callable(candidate):
        raise TypeError(
            f"check takes a function, which it runs on the pin's inputs, not a {type(candidate).__name__}. "
            "Write .check(forward), and not .check(forward(params, x))."
        )
    given: dict[str, Any] = {"rtol": rtol, "atol": atol, "allow_less_precise": allow_less_precise}
    if allow_less_precise is None and (rtol, atol) != (None, None):
        given["allow_less_precise"] = False  # The check's own tolerance wins over that of the Case.
    options = dataclasses.replace(pin.options, **{key: x for key, x in given.items() if x is not None})
    device = present_device()
    with x64_as(pin.record.x64), one_check(pin.name):
        # The pin's trail stands in for a PyTorch reference, so that no check imports or loads one.
        fn = None if pin.record.pytorch else pin.reference
        reference = None if fn is None else Side(fn, pin.args, options, device)
        report = check(Side(candidate, pin.args, options, device), reference, pin.standard)
        return conclude(report if report.ok else report.with_caveats(machine_note(pin.record)), pin.name)


def machine_note(record: PinRecord) -> Finding:
    """Say how this machine differs from the one that wrote the pin."""
    return Finding(Kind.MACHINE, changes=differences(record.machine, describe()))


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
        cached = _read_file(self._existing_file(), self.damage_remedy)
        if cached.record.standalone and not with_reference:
            return _without_code(cached, self.file, self.name)
        key = self, *_surroundings(self.function)
        if cached.key is not None and _are_the_same(key, cached.key):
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


def _surroundings(function: Callable[..., Any]) -> list[object]:
    """Return what a test might change under a generator: JAX's settings, and the variables it reads."""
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


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A pin's file, which is all that is needed to check it."""

    _file: Path

    def check(
        self,
        candidate: Callable[..., Any],
        /,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        allow_less_precise: bool | float | None = None,
    ) -> Report:
        """Run the candidate on the stored inputs, as nested dicts and lists, and raise unless it agrees."""
        __tracebackhide__ = True
        cached = _read_file(self._file, "Restore it from version control.")
        opened = _without_code(cached, self._file, f"{self._file.parent.name}/{self._file.stem}")
        return check_pin(opened, candidate, rtol, atol, allow_less_precise)


def _without_code(cached: "_OpenFile", file: Path, name: str) -> OpenPin:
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


@dataclasses.dataclass
class _OpenFile:
    """A file's content and record. `made` was built from them, and holds as long as `key` does."""

    content: bytes
    record: PinRecord
    size: int
    key: Any = None
    made: Any = None


# The most recently used files. One that is over the whole budget counts as just that, so it is kept alone.
_memory: cachetools.LRUCache[Path, _OpenFile] = cachetools.LRUCache(
    _BUDGET_BYTES, getsizeof=lambda opened: min(opened.size, _BUDGET_BYTES)
)
_memory_lock = threading.Lock()


def _read_file(file: Path, remedy: str) -> _OpenFile:
    """Read the file as it is now. That is done each time, since a size and a timestamp can miss a change."""
    __tracebackhide__ = True
    with open_file(file, remedy) as (stream, _):
        content = stream.read()
        with _memory_lock:
            cached = _memory.get(file)
        if cached is None or cached.content != content:
            record = decode(content)
            cached = _OpenFile(content, record, 2 * len(content) + _argument_bytes(record))
    with _memory_lock:
        _memory[file] = cached
    return cached


def _argument_bytes(record: PinRecord) -> int:
    """Estimate the arguments' size at four bytes an element, with inputs that the file only summarises."""
    return sum(4 * math.prod(entry.shape) for entry in record.inputs if entry.is_array)
