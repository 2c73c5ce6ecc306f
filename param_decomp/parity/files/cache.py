"""Measurements that are kept on disk, for later runs and for other workers.

An entry is a sealed pin of the noise and the interpreter's own outputs. Its key covers all that went into
them, and it is only ever used in the place of measuring: every comparison is still made anew.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path as File

import jax

from ..accelerators import Accelerator
from ..comparison.trees import Leaf
from ..engine.quirks import noisy_quirks
from ..errors import Damaged, PinError
from ..noise.estimate import estimate
from ..noise.levels import Noise
from ..noise.samples import Sampler
from ..noise.wide import Values
from ..processes.machine import describe
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from ..progress import stage
from ..settings import cache_entries, cache_folder, settings
from .digests import run_digest
from .disk import write_atomically
from .entries import as_leaves, input_entries, output_entries
from .pin_format import PinRecord, decode, encode

Measurement = tuple[Noise, Values]
"""A program's noise, and its outputs as the interpreter computes them without any."""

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
    if not (folder and fits and (digest := run_digest(program))):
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
