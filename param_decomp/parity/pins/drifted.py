"""Judging on inputs that have drifted from those of a pin which does not store them.

The pinned outputs then belong to other inputs. A reference that made them can make them anew. Without one,
a failure counts only if the drift cannot have caused it.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..checks.alignment import align
from ..checks.sides import Side
from ..comparison.close import compare_leaves, shares_of
from ..comparison.host import flat_float64
from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path
from ..files.digests import code_digest
from ..files.drift import drift_sizes
from ..files.entries import input_entries
from ..files.pin_format import PinRecord
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.report import Report
from .arguments import restore_arguments

# A summary's projections can understate a distance by a factor of 1 / 0.3.
_UNDERSTATED = 4
# A direction moves an output by a Gaussian amount. That each of eight gives under a quarter of its
# standard deviation happens twice in a million.
_DIRECTIONS, _MARGIN = 8, 4


def jax_program(reference: Side, expected: Leaves) -> Program | None:
    """Trace a reference. Returns None unless it is JAX code."""
    try:
        program = reference.measurable_program(expected)
    except Untraceable:
        return None
    return None if reference.notices.is_pytorch else program


def is_pinned_program(reference: Side, record: PinRecord) -> bool:
    """Return whether the reference has the operations and constants that made the pinned outputs."""
    __tracebackhide__ = True
    pinned = record.standard.expected
    program = jax_program(reference, pinned) if record.program else None
    if program is None or code_digest(program) != record.program:
        return False
    # A digest says nothing of the leaves that JAX does not compute, such as Python numbers.
    now, then = (
        {p: x for p, x in side.items() if p not in program.names} for side in (reference.expected(), pinned)
    )
    return not compare_leaves(now, then, rtol=0, atol=0, allow_nan=True).bad_leaves


def could_be_drift(failure: Report, side: Side, record: PinRecord, drift: Report) -> bool:
    """Return whether the drift could have caused every failed leaf, wherever in an input it lies.

    A summary does not say where. So each element in turn could hold all of it, and the function is run with
    all of them moved that far, which also shows any cancellation or decision that magnifies it.
    """
    __tracebackhide__ = True
    # A candidate that fails only in a simulated device's arithmetic has passed on these very inputs.
    if failure.simulated or not failure.failed_leaves:
        return False
    outputs, standard = align(side, record.standard)
    errors = _largest_differences(outputs, standard.expected)
    unexplained = {leaf.path for leaf in failure.failed_leaves}
    if not unexplained <= errors.keys():
        return False
    for args in _moved_arguments(side.call.args, drift_sizes(drift, record)):
        moved = side.with_arguments(args).outputs()
        for path, move in _largest_differences(moved, side.outputs()).items():
            # The distance between two indices says nothing of how near the tie was.
            is_exact = not is_inexact(getattr(moved[path].value, "dtype", None))
            if path in unexplained and move and (is_exact or errors[path] <= _MARGIN * move):
                unexplained.remove(path)
        if not unexplained:
            return True
    return False


def _largest_differences(actual: Leaves, expected: Leaves) -> dict[Path, float]:
    """Return the largest difference in each leaf of numbers that has one shape and dtype on both sides."""
    return {
        pair.path: float(
            shares_of(flat_float64(pair.actual), flat_float64(pair.expected), np.ones(1), True).max(initial=0)
        )
        for pair in pairs(actual, expected)
        if isinstance(pair, Pair) and (is_inexact(pair.expected.dtype) or pair.expected.dtype.kind in "biu")
    }


def _moved_arguments(args: tuple[Any, ...], sizes: Mapping[Path, float]) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments moved along each direction and against it, so that one of the two crosses a tie."""
    entries = input_entries(args)
    for seed, sign in itertools.product(range(_DIRECTIONS), (1, -1)):
        rng, moved = np.random.default_rng(seed), list(entries)
        for index, entry in enumerate(entries):
            if entry.path in sizes:
                draws = sign * rng.standard_normal(entry.value.size)
                value = _move_elements(entry.value, sizes[entry.path], draws + np.sign(draws))
                moved[index] = dataclasses.replace(entry, value=value)
        yield restore_arguments(args, tuple(moved))


def _move_elements(array: np.ndarray, size: float, steps: np.ndarray) -> np.ndarray:
    """Move each element by its `steps`. One is the whole array's drift, and at least the last digit."""
    values = flat_float64(array)
    with np.errstate(all="ignore"):
        distance = _UNDERSTATED * size * np.hypot.reduce(np.abs(values[np.isfinite(values)]), initial=0)
        last_digit = float(jnp.finfo(array.dtype.newbyteorder("=")).eps) * np.abs(values)
        moved = values + np.maximum(distance, last_digit) * steps
        if values.dtype.kind != "c":  # A variance or a probability must stay in its domain.
            moved = np.copysign(moved, values)
        return np.asarray(
            np.where(np.isfinite(values), moved, values).astype(array.dtype).reshape(array.shape)
        )
