"""`any_dtype`: comparing numbers of different dtypes, and lists of numbers with arrays."""

import contextlib
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.report import Report
from .host import Unreadable, to_host
from .pairs import as_array, dtype_name
from .tolerances import is_inexact, is_long
from .trees import Leaf, Leaves, Path, is_array, is_tensor

# The names that NumPy and ml_dtypes give to dtypes of numbers.
_NUMERIC = re.compile(r"bool|(u?int|b?float|complex)\d\w*")


def in_one_dtype(actual: Any, expected: Any) -> tuple[np.ndarray, np.ndarray, np.dtype] | None:
    """Widen two leaves to one dtype, and give the dtype whose tolerance holds: the coarser float, if any.

    Returns None unless they are numbers of different dtypes.
    """
    try:
        actual, expected = to_host(actual), to_host(expected)
    except Unreadable:  # The comparison will say why.
        return None
    sides = actual, expected = as_array(actual, like=expected), as_array(expected, like=actual)
    if not all(isinstance(side, np.ndarray) and _NUMERIC.fullmatch(dtype_name(side.dtype)) for side in sides):
        return None
    if dtype_name(actual.dtype) == dtype_name(expected.dtype):
        return None
    dtypes = [side.dtype.newbyteorder("=") for side in sides]
    if inexact := [dtype for dtype in dtypes if is_inexact(dtype)]:
        coarser = max(inexact, key=lambda dtype: float(jnp.finfo(dtype).eps))
        wide = np.result_type(np.float64, *(dtype for dtype in dtypes if dtype.kind == "c" or is_long(dtype)))
    else:
        # No dtype holds both int64 and uint64. Wrapping around keeps equality unless a sign differs.
        signs_differ = actual.shape == expected.shape and np.any((actual < 0) != (expected < 0))
        coarser, wide = dtypes[0], np.dtype(np.float64 if signs_differ else np.int64)
    return actual.astype(wide, copy=False), expected.astype(wide, copy=False), coarser


def lists_as_arrays(containers: Leaves, other_leaves: Leaves) -> Leaves:
    """Make an array of each list or tuple of numbers, however nested, where the other side has an array."""
    arrays: Leaves = {}
    for path in containers.keys() & other_leaves.keys():
        (name, node), other = containers[path], other_leaves[path].value
        if (is_array(other) or is_tensor(other)) and _holds_only_numbers(node):
            with contextlib.suppress(ValueError):  # Rows of unequal lengths stay a fault of structure.
                arrays[path] = Leaf(name, np.array(node))
    return arrays


def without_subtrees(nodes: Leaves, roots: Leaves) -> Leaves:
    """Drop what lies at or under any of the `roots`."""

    def is_under(path: Path) -> bool:
        return any(path[:n] in roots for n in range(len(path) + 1))

    return {path: node for path, node in nodes.items() if not is_under(path)}


def with_any_dtype_advice(report: Report, option: str, has_lists: bool = False) -> Report:
    """Name the `option` in a report that has a fault of dtype or structure which it would lift."""
    faults = (x.details for leaf in report.bad_leaves for x in leaf.findings if x.kind is Kind.DTYPE)
    if has_lists or any(_NUMERIC.fullmatch(x["found"]) and _NUMERIC.fullmatch(x["expected"]) for x in faults):
        return report.with_caveats(Finding(Kind.ANY_DTYPE_WOULD_COMPARE, option=option))
    return report


def _holds_only_numbers(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_holds_only_numbers, node))
    if is_array(node):
        return not node.shape and bool(_NUMERIC.fullmatch(str(node.dtype)))
    return isinstance(node, int | float | complex)
