"""Two array files or pins, compared key by key."""

import dataclasses
import fnmatch
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..comparison.any_dtype import with_any_dtype_advice
from ..comparison.close import compare_leaves
from ..comparison.pairs import dtype_name
from ..comparison.renamed import match_by_value
from ..comparison.trees import Leaf, Leaves
from ..comparison.trees import Path as TreePath
from ..errors import UnusableError
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from ..settings import suggestion
from ..verdict.judge import judge
from .arrays import ArrayFile, read_arrays, with_dtypes
from .drift import input_drift
from .entries import PinEntry
from .pin_format import PinRecord
from .summaries import InputSummary

_VOID = "--void-dtype {}"


@dataclasses.dataclass(frozen=True)
class DiffOptions:
    """The options of `parity diff`."""

    keys: tuple[str, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    allow_nan: bool = False
    any_dtype: bool = False
    void_dtypes: tuple[str, ...] = ()


def diff_files(actual: Path, expected: Path, options: DiffOptions) -> Report:
    """Compare two files. Missing and extra keys fail, as do other shapes and, unless allowed, dtypes."""
    a, b = read_arrays(actual), read_arrays(expected)
    notes = []
    if (a.record is None) != (b.record is None) and not a.arrays.keys() & b.arrays.keys():
        a, b = _as_golden(a), _as_golden(b)
        notes.append(Finding(Kind.ONLY_PIN_OUTPUTS))
    keys = _select_keys(list({**b.arrays, **b.entries, **a.arrays, **a.entries}), options.keys)
    found, wanted = (
        with_dtypes(
            {key: side.arrays[key] for key in keys if key in side.arrays}, options.void_dtypes, file, _VOID
        )
        for side, file in ((a, actual), (b, expected))
    )
    if (matching := match_by_value(_leaves(found), _leaves(wanted))) is not None:
        return matching
    reports = []
    for key in keys:
        if any(isinstance(side.entries[key].value, InputSummary) for side in (a, b) if key in side.entries):
            reports.append(_by_summary(key, a.entries.get(key), b.entries.get(key)))
            found.pop(key, None)
            wanted.pop(key, None)
    if b.record is not None and options.rtol is None and options.atol is None:
        outputs = {id(entry) for entry in b.record.outputs}
        measured = [key for key in wanted if key in found and id(b.entries[key]) in outputs]
        if options.any_dtype:  # A pin's noise is that of its own dtype.
            measured = [k for k in measured if dtype_name(found[k].dtype) == dtype_name(wanted[k].dtype)]
        if measured:
            pairs = {b.entries[key].path: (key, found.pop(key), wanted.pop(key)) for key in measured}
            reports.append(_by_pin(pairs, b.record, options))
            notes.append(Finding(Kind.JUDGED_BY_PIN))
    sides = _leaves(found), _leaves(wanted)
    reports.append(
        compare_leaves(
            *sides,
            rtol=options.rtol,
            atol=options.atol,
            allow_nan=options.allow_nan,
            any_dtype=options.any_dtype,
        )
    )
    report = Report(
        tuple(leaf for report in reports for leaf in report.leaves),
        (*(caveat for report in reports for caveat in report.caveats), *notes),
    )
    return with_any_dtype_advice(report, "--any-dtype")


def _as_golden(contents: ArrayFile) -> ArrayFile:
    """Return a pin's outputs alone, with `output['loss']` as "loss" and `output[1]` as "arr_1"."""
    if contents.record is None:
        return contents
    renamed = {}
    for key, entry in contents.entries.items():
        if entry.path[0] == "output":
            first, *rest = entry.path[1:] or (0,)
            renamed[".".join(map(str, (first if isinstance(first, str) else f"arr_{first}", *rest)))] = key
    arrays = {new: contents.arrays[old] for new, old in renamed.items()}
    return ArrayFile(arrays, contents.record, {new: contents.entries[old] for new, old in renamed.items()})


def _select_keys(keys: list[str], patterns: tuple[str, ...]) -> list[str]:
    """Select keys by pattern. Only * and ? are special, since a pin's keys are full of brackets."""
    chosen: set[str] = set()
    for pattern in patterns:
        matched = [key for key in keys if fnmatch.fnmatchcase(key, pattern.replace("[", "[[]"))]
        if not matched:
            raise UnusableError(
                f"Neither file has a key that matches {pattern!r}. {suggestion(pattern, keys)}"
            )
        chosen.update(matched)
    return [key for key in keys if key in chosen or not patterns]


def _leaves(arrays: Mapping[str, np.ndarray], path: tuple[str, ...] = ()) -> Leaves:
    """Make the leaves. Each field of a structured array is one, with the tolerance of its own dtype."""
    leaves: Leaves = {}
    for key, array in arrays.items():
        if array.dtype.names:
            leaves |= _leaves({field: array[field] for field in array.dtype.names}, (*path, key))
        else:
            leaves[*path, key] = Leaf(".".join((*path, key)), array)
    return leaves


def _by_summary(key: str, actual: PinEntry | None, expected: PinEntry | None) -> Report:
    if actual is None or expected is None:
        side = "first" if actual is None else "second"
        finding = Finding(Kind.ONLY_SUMMARISED, side=side)
        return Report((LeafReport.broken((key,), key, finding),))
    if actual.signature != expected.signature:
        finding = Finding(Kind.SHAPE, found=actual.signature, expected=expected.signature)
        return Report((LeafReport.broken((key,), key, finding),))
    if (report := input_drift((actual,), (expected,))) is not None:
        return report
    return Report((LeafReport((key,), key, "pass", 0.0, math.prod(actual.shape)),))


def _by_pin(
    pairs: Mapping[TreePath, tuple[str, np.ndarray, np.ndarray]], record: PinRecord, options: DiffOptions
) -> Report:
    found = {path: Leaf(key, actual) for path, (key, actual, _) in pairs.items()}
    wanted = {path: Leaf(key, expected) for path, (key, _, expected) in pairs.items()}
    pinned = dataclasses.replace(record.options, allow_nan=options.allow_nan or record.options.allow_nan)
    return judge(found, dataclasses.replace(record.standard, expected=wanted), pinned).report
