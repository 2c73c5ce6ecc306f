"""Measurements that are kept on disk, for later runs and for other workers.

An entry is a sealed pin of the noise and the interpreter's own outputs. Its key covers all that went into
them, and it is only ever used in the place of measuring: every comparison is still made anew.
"""

import contextlib
import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path as File

import jax
import numpy as np

from ..accelerators import Accelerator
from ..comparison.host import Keys, to_host
from ..comparison.trees import Leaf
from ..engine.quirks import noisy_quirks
from ..engine.rules.rule import Kind
from ..engine.rules.table import RULES, kind_of
from ..errors import Damaged, PinError
from ..noise.estimate import estimate
from ..noise.levels import Noise
from ..noise.samples import Sampler, place_of
from ..noise.wide import Values
from ..processes.machine import describe
from ..programs.program import Block, Program, Var
from ..programs.trace import Untraceable, first_line
from ..progress import stage
from ..settings import cache_entries, cache_folder, settings
from .disk import write_atomically
from .entries import as_leaves, input_entries, output_entries
from .pin_format import PinRecord, decode, encode

Measurement = tuple[Noise, Values]
"""A program's noise, and its outputs as the interpreter computes them without any."""

# The text of an object that says nothing of its content, and of an array that is cut short.
_OPAQUE = re.compile(r" at 0x|, \.\.\.,|\n *\.\.\.,")
# The folder is listed after about one write in this many, and after any that takes this share of the cap.
_SWEEP_EVERY = 64


def measure_noise(
    program: Program, coarsest: float, device: Accelerator | None = None, samples: int | None = None
) -> Measurement:
    """Measure a program's noise, or load it. Given `samples`, it is rough. Raises `Untraceable`."""
    # Devices that add the same noise to a program share its measurement.
    quirks = list(map(noisy_quirks(program.block, device, coarsest).get, program.block.walk()))
    used = coarsest, samples, quirks, settings().measure_megabytes
    try:
        with stage("sampling the noise"):
            return _load_or_measure(
                program, used, lambda: estimate(Sampler(program, coarsest, device, samples))
            )
    except jax.errors.JaxRuntimeError as error:  # A callback or a custom call has refused the noisy values.
        raise Untraceable(f"{first_line(error)}, when run with noise") from error


def _load_or_measure(
    program: Program, settings_used: object, measure: Callable[[], Measurement]
) -> Measurement:
    """Load a result or call `measure`, which may depend only on the program and `settings_used`."""
    folder, cap = cache_folder(), int(settings().cache_megabytes * 1e6)
    # An entry takes five bytes or more for each element, and none may push out most of the others.
    fits = 5 * sum(var.size for var in program.block.outputs) <= cap / 4
    if not (folder and fits and (digest := _digest(program))):
        return measure()
    key = hashlib.sha256(f"{digest} {settings_used!r} {describe()} {_source_digest()}".encode()).hexdigest()
    file = folder / f"{key}.npz"
    with contextlib.suppress(OSError, Damaged):
        record = decode(file.read_bytes())
        if record.machine == {"key": key} and record.noise:
            file.touch()
            # The file lists the leaves' noise in an order of its own.
            leaves = {path: record.noise.leaves[path] for path in program.names}
            clean = {path: leaf.value for path, leaf in as_leaves(record.outputs).items()}
            return dataclasses.replace(record.noise, leaves=leaves), clean
    noise, clean = measure()
    with contextlib.suppress(OSError, PinError):  # A cache that cannot be written only costs time.
        outputs = output_entries({path: Leaf("", value) for path, value in clean.items()})
        content = encode(PinRecord(input_entries(()), outputs, noise, machine={"key": key}))
        write_atomically(file, content)
        if int(key, 16) % _SWEEP_EVERY == 0 or len(content) > cap / _SWEEP_EVERY:
            _sweep(folder, cap)
    return noise, clean


def _sweep(folder: File, cap: int) -> None:
    """Remove the entries that were used longest ago."""
    entries = [(file.stat(), file) for file in cache_entries(folder)]
    for stat, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        cap -= stat.st_size
        if cap < 0:
            file.unlink(missing_ok=True)


@functools.cache
def _source_digest() -> str:
    """Hash this package, so that a changed rule counts as another version even in a checkout."""
    files = sorted(File(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_digests: weakref.WeakKeyDictionary[Program, str | None] = weakref.WeakKeyDictionary()


def _digest(program: Program) -> str | None:
    """Hash a program and its inputs. Returns None if it runs outside code, which may change unseen."""
    if program not in _digests:
        is_known = all(
            op.bodies or (op.name in RULES and kind_of(op) is not Kind.UNKNOWN) for op in program.block.walk()
        )
        text = "\n".join(_lines(program.block, {}))
        total = hashlib.sha256(f"{text} {program.names} {program.arguments} {program.x64}".encode())
        for value in program.inputs if is_known else ():
            host = to_host(value)
            array = np.ascontiguousarray(host.data if isinstance(host, Keys) else host)
            total.update(f"{array.dtype} {getattr(value, 'sharding', None)}".encode())
            total.update(array.reshape(-1).view(np.uint8).data)
        _digests[program] = total.hexdigest() if is_known and not _OPAQUE.search(text) else None
    return _digests[program]


def _lines(block: Block, numbers: dict[Var, int]) -> Iterator[str]:
    def describe(variables: list[Var]) -> list[object]:
        return [
            (
                numbers.setdefault(var, len(numbers)),
                var.type,
                None if var.literal is None else np.asarray(var.literal).tobytes().hex(),
            )
            for var in variables
        ]

    yield f"({describe(block.inputs)}"
    for op in block.ops:
        # Notes and warnings quote the lines of decisions and loops.
        is_quoted = op.bodies or kind_of(op) in (Kind.DECISION, Kind.QUANTISER)
        line = place_of(op).encode().hex() if is_quoted else ""
        yield f"{op.name} {op.params} {op.primitive!r} {op.carried} {line}"
        yield f"{describe(op.inputs)} {describe(op.outputs)}"
        for body in op.bodies:
            yield from _lines(body, numbers)
    yield f"{describe(block.outputs)})"
