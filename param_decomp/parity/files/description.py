"""A pin or an array file as text: a line for each leaf, so that git's diff of two shows which moved."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ..comparison import where
from ..comparison.host import blocks, flat_float64
from ..comparison.tolerances import is_inexact
from ..reports.report import Report
from .entries import PinEntry, dtype_and_shape, raw_array
from .pin_format import PinRecord
from .summaries import InputSummary, digest


def describe_pin(record: PinRecord) -> str:
    """Describe a pin's leaves, noise and provenance. Nothing depends on where the file lies."""
    given = dataclasses.asdict(record.options) | {"where": where.describe(record.options.where)}
    factor = record.options.allow_less_precise
    given["allow_less_precise"] = None if factor == 1 else True if factor == np.inf else factor
    options = [f"{key}={value}" for key, value in given.items() if _is_set(value)]
    names = {entry.path: entry.name for entry in record.inputs}
    inputs = []
    for entry in record.inputs:
        if entry.kind not in ("list", "dict"):
            tie = f"  (the same array as {names[entry.same_as]})" if entry.same_as else ""
            inputs.append(f"{entry.name}  {_describe(entry)}{tie}")
    outputs = []
    for entry in record.outputs:
        noise = record.noise.describe(entry.path) if record.noise and entry.is_array else ""
        outputs.append(f"{entry.name}  {_describe(entry)}" + (f"  noise: {noise}" if noise else ""))
    wide = []
    if record.wide:
        names = {entry.path: entry.name for entry in record.outputs}
        for path, value in record.wide.values.items():
            wide.append(f"{names[path]}  {_values(value)}  noise: {record.wide.noise.describe(path)}")
    origin = " (made elsewhere)" if record.from_elsewhere else " (from PyTorch)" if record.pytorch else ""
    standard = record.standard
    said = Report((), (*standard.caveats, *standard.noise_warnings(), *standard.noise_notes()))
    versions = {**record.machine, **record.libraries, **record.traced_libraries}
    sections = {
        "options": options,
        "inputs" if record.has_inputs else "inputs (summaries only)": inputs,
        f"outputs{origin}": outputs,
        "outputs when run in float32": wide,
        "trail": [f"{len(record.trail):,} bytes"] if record.trail else [],
        "weakened": list(said.weakened),
        "warnings": list(said.warnings),
        "notes": [*said.notes, *(() if record.noise else ("no noise was measured",))],
        "recorded with": [f"{key}: {value}" for key, value in versions.items()],
    }
    lines = [f"pin, format {record.format}"]
    for heading, texts in sections.items():
        if texts:
            lines += [f"{heading}:", *(f"  {line}" for text in texts for line in text.split("\n"))]
    return "\n".join(lines)


def describe_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Describe the arrays of a file that is not a pin."""
    lines = []
    for key, array in arrays.items():
        dtype, shape = dtype_and_shape(array)
        lines.append(f"{key}  {dtype}{list(shape)}  {_values(array)}")
    return "\n".join(lines) or "no arrays"


def _is_set(option: object) -> bool:
    return option is not None and option is not False


def _describe(entry: PinEntry) -> str:
    if entry.kind in ("named", "opaque"):
        return f"<{entry.value}, not stored>"
    if not entry.is_array:
        return repr(entry.value)
    if isinstance(entry.value, InputSummary):
        return f"{entry.signature}  #{entry.value.digest[:8]}"
    return f"{entry.signature}  {_values(raw_array(entry.value))}"


def _values(array: np.ndarray) -> str:
    """Show the value or the range, and a digest, which changes with any bit."""
    if not array.size or not array.itemsize:
        return "empty"
    tag = f"#{digest(array)[:8]}"
    if array.size == 1:
        return f"{array.reshape(-1)[0]!s:.60}  {tag}"
    if not (is_inexact(array.dtype) or array.dtype.kind in "biu" or "int" in array.dtype.name):
        return tag
    low, high, special = np.inf, -np.inf, 0
    for _, index in blocks(array.shape):
        piece = flat_float64(array[index])
        finite = piece[np.isfinite(piece)]
        special += piece.size - finite.size
        with np.errstate(over="ignore"):
            finite = np.abs(finite) if finite.dtype.kind == "c" else finite
        low, high = min(low, finite.min(initial=np.inf)), max(high, finite.max(initial=-np.inf))
    label = "magnitudes " if array.dtype.kind == "c" else ""
    parts = [f"{label}{low:.6g} to {high:.6g}"] if low <= high else []
    if special:
        parts.append(f"{special:,} not finite")
    return f"{', '.join(parts)}  {tag}"
