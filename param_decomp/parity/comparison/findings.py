"""The sentences in which a bad leaf is described."""

import numpy as np

from ..reports.report import counted
from .pairs import Pair
from .tolerances import is_inexact


def how_many(pair: Pair, bad: int, what: str = "differ") -> str:
    """The first line: how many elements, of what."""
    array = pair.expected
    return f"{bad:,} of {counted(array.size, 'element')} {what} ({array.dtype}{list(array.shape)})"


def worst_element(pair: Pair, flat_index: int, limit: str) -> str:
    """The worst index with both values and the limit, or the rule that a special value broke."""
    index = tuple(int(i) for i in np.unravel_index(flat_index, pair.expected.shape))
    actual, expected = pair.actual[index], pair.expected[index]
    values = f"worst at {index}: actual {_shown(actual)}, expected {_shown(expected)}"
    if not is_inexact(pair.expected.dtype):
        return f"{values}, limit 0 (this dtype is exact)"
    if np.isnan(actual) and np.isnan(expected):
        return f"{values}; NaN never agrees unless allow_nan=True"
    if not (np.isfinite(actual) and np.isfinite(expected)):
        return f"{values}; NaN and infinities must match in place and sign"
    wide = np.clongdouble
    return (
        f"{values}, off by {float(abs(wide(complex(actual)) - wide(complex(expected)))):.3g}, limit {limit}"
    )


def _shown(value: object) -> str:
    return repr(value.item()) if isinstance(value, np.str_ | np.bytes_) else str(value)
