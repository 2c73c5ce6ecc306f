"""Opening a pin, through its generator or frozen, and holding a candidate to it.

An opened pin is kept for later checks, for as long as its file's bytes and its generator's surroundings
stay the same.
"""

import collections
import dataclasses
import inspect
import math
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from ..checks.accelerated import present_device
from ..checks.judge import judge
from ..checks.sides import Side
from ..comparison import where
from ..comparison.tolerances import Options
from ..errors import PinError
from ..files.disk import open_file, regen_command
from ..files.drift import allowing_for, input_drift, with_whereabouts
from ..files.entries import input_entries, is_stateless
from ..files.pin_format import PinRecord, decode
from ..noise.baseline import Baseline
from ..processes.machine import describe, differences
from ..programs.calls import argument_leaves
from ..reports.ledger import conclude
from ..reports.paths import shown
from ..reports.report import LeafReport, Report, listed
from ..settings import project_root
from .arguments import arguments_from_file, restore_arguments, structure_changes
from .case import Case, is_wide, is_x64_on, needs_x64, x64_as, x64_error

# What is kept besides the latest pin. Each xdist worker has its own, and already costs about as much.
_BUDGET_BYTES = 256 << 20
# The key under which a pin is remembered when it was opened without a generator.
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

    @property
    def baseline(self) -> Baseline:
        """The pinned outputs and their noise."""
        return self.record.baseline


def check(pin: OpenPin, candidate: Callable[..., Any], rtol: float | None, atol: float | None) -> Report:
    """Raise `Mismatch` or `Inconclusive` unless the candidate gives the pinned outputs."""
    __tracebackhide__ = True
    if not callable(candidate):
        raise TypeError(
            f"check takes a function, which it runs on the pin's inputs, not a {type(candidate).__name__}. "
            "Write .check(forward), and not .check(forward(params, x))."
        )
    options = pin.options
    if rtol is not None:
        options = dataclasses.replace(options, rtol=rtol)
    if atol is not None:
        options = dataclasses.replace(options, atol=atol)
    with x64_as(pin.record.x64):
        # The pin's trail stands in for a PyTorch reference, so that no check imports or loads one.
        reference = (
            Side(pin.reference, pin.args, options) if pin.reference and not pin.record.pytorch else None
        )
        ours = Side(candidate, pin.args, options)
        report = judge(ours, pin.baseline, options, reference, device=present_device(), pinned=True)
        if not report.ok:
            report = report.with_notes(machine_note(pin.record))
    return conclude(report, pin.name)


def machine_note(record: PinRecord) -> str:
    """How this machine differs from the one that wrote the pin."""
    changes = differences(record.machine, describe())
    if not changes:
        return "the pin was recorded with the same versions, CPU, flags and settings as here"
    return "\n".join(["the pin was recorded under other conditions, which excuses no difference:", *changes])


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

    def open(self, with_reference: bool = False) -> OpenPin:
        """The reference, the stored inputs in the generator's structure, and the pinned outputs.

        Unless `with_reference`, the generator of a standalone pin is not run, since it would load PyTorch.
        """
        __tracebackhide__ = True
        self._require_unique()
        remembered = _remember(self._existing_file(), self.damage_remedy)
        if remembered.record.standalone and not with_reference:
            return _without_code(remembered, self.file, self.name)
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

    def _opened(self, record: PinRecord) -> OpenPin:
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
            self._fail_if_loaded(record, [LeafReport.broken((), *x.split(": ", 1)) for x in changes])
            raise self._stale("its generator's inputs are not the stored ones", changes)
        if case.options.grad != record.options.grad:
            raise self._stale("its Case has changed", [f"grad: {record.options.grad} -> {case.options.grad}"])
        if not where.are_the_same(case.options.where, record.options.where):
            raise self._stale("its Case has changed", ["where= gives other masks"])
        with x64_as(record.x64):
            entries = record.inputs if record.has_inputs else input_entries(case.args)
            if not record.has_inputs and (drift := input_drift(entries, record.inputs)) is not None:
                if not drift.ok:
                    self._fail_if_loaded(record, with_whereabouts(drift, entries, record.inputs))
                    changes = [f"{leaf.name}: {leaf.findings[0]}" for leaf in drift.bad_leaves]
                    raise self._stale("it stores no inputs, and its generator now gives others", changes)
                record = allowing_for(drift, record)
            # Copies even of the generator's own values, which another test could donate or change.
            args = restore_arguments(case.args, entries)
        return OpenPin(self.name, case.reference, args, case.options, record)

    def _fail_if_loaded(self, record: PinRecord, leaves: list[LeafReport]) -> None:
        """Outputs that were made elsewhere belong to a checkpoint, so other inputs are a loader's fault."""
        __tracebackhide__ = True
        if (record.from_elsewhere or record.pytorch) and not record.has_inputs:
            note = (
                "these inputs are not those that gave the pinned outputs, so look at the code that loads "
                f"them. If their layout has changed on purpose, {regen_command(self.name)} says what to do"
            )
            conclude(Report(tuple(leaves), (note,)), self.name)

    def _stale(self, cause: str, changes: list[str]) -> PinError:
        return PinError(
            f"The pin {self.name} is stale: {cause}.{listed(changes)}"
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


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A pin's file, which is all that is needed to check it."""

    _file: Path

    def check(
        self, candidate: Callable[..., Any], /, *, rtol: float | None = None, atol: float | None = None
    ) -> Report:
        """Run the candidate on the stored inputs, as nested dicts and lists, and raise unless it agrees."""
        __tracebackhide__ = True
        remembered = _remember(self._file, "Restore it from version control.")
        opened = _without_code(remembered, self._file, f"{self._file.parent.name}/{self._file.stem}")
        return check(opened, candidate, rtol, atol)


def _without_code(remembered: "_Remembered", file: Path, name: str) -> OpenPin:
    __tracebackhide__ = True
    record = remembered.record
    is_x64 = is_x64_on() or (
        record.x64 and any(entry.kind == "jax" and is_wide(entry.dtype) for entry in record.inputs)
    )
    if is_x64 != record.x64:
        raise x64_error(shown(file), record.x64)
    if not record.has_inputs:
        raise PinError(
            f"{shown(file)} was written with store_inputs=False, so it has no inputs to run on. "
            "Keep a generator that makes them, and give it the old outputs: expected=, from parity.load."
        )
    if remembered.key is not _FROZEN:
        with x64_as(record.x64):
            remembered.made = OpenPin(name, None, arguments_from_file(record.inputs), record.options, record)
        remembered.key = _FROZEN
    opened: OpenPin = remembered.made
    return opened


def frozen(path: str | os.PathLike[str]) -> Frozen:
    """A pin that is checked from its file alone, once the code that made it is gone.

    A relative path starts at the working folder or, if the file is not there, at the project's root.
    """
    file = Path(path).absolute()
    from_root = project_root(Path.cwd()) / path
    return Frozen(from_root if not os.path.exists(file) and os.path.exists(from_root) else file)


@dataclasses.dataclass
class _Remembered:
    """A file's content and record. `made` was built from them, and holds as long as `key` does."""

    content: bytes
    record: PinRecord
    size: int
    key: Any = None
    made: Any = None


class _Memory:
    """The most recently used files, within a budget."""

    def __init__(self) -> None:
        self.files: collections.OrderedDict[Path, _Remembered] = collections.OrderedDict()
        self.size = 0
        self.lock = threading.Lock()

    def keep(self, file: Path, remembered: _Remembered) -> None:
        with self.lock:
            old = self.files.pop(file, None)
            self.size -= old.size if old else 0
            while self.size > _BUDGET_BYTES:
                self.size -= self.files.popitem(last=False)[1].size
            self.files[file] = remembered
            self.size += remembered.size


_memory = _Memory()


def _remember(file: Path, remedy: str) -> _Remembered:
    """The file as it is now. Its bytes are read each time, since a size and a timestamp can miss a change."""
    __tracebackhide__ = True
    with open_file(file, remedy) as (stream, _):
        content = stream.read()
        remembered = _memory.files.get(file)
        if remembered is None or remembered.content != content:
            record = decode(content)
            remembered = _Remembered(content, record, 2 * len(content) + _argument_bytes(record))
    _memory.keep(file, remembered)
    return remembered


def _argument_bytes(record: PinRecord) -> int:
    """An estimate at four bytes an element, which also counts inputs that the file only summarises."""
    return sum(4 * math.prod(entry.shape) for entry in record.inputs if entry.is_array)
