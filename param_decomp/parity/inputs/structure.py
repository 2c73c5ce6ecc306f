"""The structure of a given array, such as positive or symmetric, which every variation of it must keep.

A program may rely on any of it. A property that holds by chance only narrows the search.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..engine.rules.widths import unit_roundoff

# A sum that is meant to be 1 may be off by this many roundings of its dtype.
_ROUNDINGS = 32
# Eigenvalues and products of larger matrices cost more than a search may.
_MOST_FACTORED = 512


class Property(NamedTuple):
    """`holds` takes float64 values and a tolerance. `restore` makes the property hold, where that is easy."""

    name: str
    holds: Callable[[np.ndarray, float], object]
    restore: Callable[[np.ndarray], np.ndarray] = lambda x: x


def _is_square(x: np.ndarray) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1


def _is_symmetric(x: np.ndarray, tolerance: float, sign: int = 1) -> bool:
    return _is_square(x) and bool(np.abs(x - sign * x.mT).max() <= tolerance * np.abs(x).max())


def _is_definite(x: np.ndarray, tolerance: float, share: float) -> bool:
    if not (_is_symmetric(x, tolerance) and x.shape[-1] <= _MOST_FACTORED):
        return False
    eigenvalues = np.linalg.eigvalsh(x)
    return bool((eigenvalues[..., 0] > share * tolerance * eigenvalues[..., -1]).all())


def _is_orthogonal(x: np.ndarray, tolerance: float) -> bool:
    if x.ndim < 2 or not 1 < min(x.shape[-2:]) <= _MOST_FACTORED:
        return False
    gram = x.mT @ x if x.shape[-2] > x.shape[-1] else x @ x.mT
    return bool(np.abs(gram - np.eye(gram.shape[-1])).max() <= tolerance)


def _is_dominant(x: np.ndarray, _: float) -> bool:
    return _is_square(x) and bool((2 * np.abs(x.diagonal(0, -2, -1)) >= np.abs(x).sum(-1)).all())


def _has_positive_pivots(x: np.ndarray, _: float) -> bool:
    """Whether it is triangular with a positive diagonal, as a Cholesky factor is."""
    is_triangular = _is_square(x) and not (np.triu(x, 1).any() and np.tril(x, -1).any())
    return is_triangular and bool((x.diagonal(0, -2, -1) > 0).all())


def _steps(x: np.ndarray) -> np.ndarray:
    """Return the steps along the last axis, or NaN if it is too short to have an order."""
    return np.diff(x) if x.ndim and x.shape[-1] > 1 else np.array(np.nan)


def _normalised(name: str, total: Callable[[np.ndarray], np.ndarray], rank: int = 1) -> Property:
    return Property(
        name,
        lambda x, tolerance: x.ndim >= rank and np.abs(total(x) - 1).max() <= tolerance,
        lambda x: x / total(x),
    )


def _log_total(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.logaddexp.reduce(x, -1, keepdims=True))


# They are restored in this order.
_PROPERTIES = (
    Property("not negative", lambda x, _: x.min() >= 0, np.abs),
    Property("not positive", lambda x, _: x.max() <= 0, lambda x: -np.abs(x)),
    Property("positive", lambda x, _: x.min() > 0),
    Property("negative", lambda x, _: x.max() < 0),
    Property("at most 1", lambda x, _: x.min() >= 0 and x.max() <= 1),
    Property("under 1", lambda x, _: x.min() >= 0 and x.max() < 1),
    Property("whole", lambda x, _: x.ndim and (x == np.rint(x)).all(), np.rint),
    Property("sorted", lambda x, _: _steps(x).min() >= 0, np.sort),
    Property("sorted downwards", lambda x, _: _steps(x).max() <= 0, lambda x: -np.sort(-x)),
    Property("strictly monotonic", lambda x, _: _steps(x).min() > 0 or _steps(x).max() < 0),
    Property("lower triangular", lambda x, _: _is_square(x) and not np.triu(x, 1).any(), np.tril),
    Property("upper triangular", lambda x, _: _is_square(x) and not np.tril(x, -1).any(), np.triu),
    Property("unit diagonal", lambda x, _: _is_square(x) and (x.diagonal(0, -2, -1) == 1).all()),
    Property("positive pivots", _has_positive_pivots),
    Property("symmetric", _is_symmetric, lambda x: np.tril(x) + np.tril(x, -1).mT),
    Property("antisymmetric", lambda x, t: _is_symmetric(x, t, -1), lambda x: (x - x.mT) / 2),
    Property("positive semidefinite", lambda x, t: _is_definite(x, t, -1.0)),
    Property("positive definite", lambda x, t: _is_definite(x, t, 1.0)),
    Property("diagonally dominant", _is_dominant),
    Property("orthogonal", _is_orthogonal),
    _normalised("sums to 1", lambda x: x.sum(keepdims=True)),
    _normalised("rows sum to 1", lambda x: x.sum(-1, keepdims=True)),
    _normalised("columns sum to 1", lambda x: x.sum(-2, keepdims=True), rank=2),
    _normalised("rows of norm 1", lambda x: np.linalg.norm(x, axis=-1, keepdims=True)),
    _normalised("columns of norm 1", lambda x: np.linalg.norm(x, axis=-2, keepdims=True), rank=2),
    Property(
        "log-probabilities",
        lambda x, tolerance: x.ndim and x.max() <= 0 and np.abs(_log_total(x)).max() <= tolerance,
        lambda x: x - _log_total(x),
    ),
)
_DISTINCT = Property("distinct", lambda x, _: x.ndim and np.diff(np.sort(x)).all())
_OF_A_CONSTANT = frozenset({"positive", "negative", "sums to 1", "rows sum to 1", "log-probabilities"})


@dataclasses.dataclass(frozen=True)
class Structure:
    """The properties of one array."""

    properties: tuple[Property, ...]
    dtype: np.dtype

    @property
    def names(self) -> set[str]:
        return {x.name for x in self.properties}

    def without(self, *names: str) -> "Structure":
        return Structure(tuple(x for x in self.properties if x.name not in names), self.dtype)

    def impose(self, values: np.ndarray) -> np.ndarray | None:
        """Give float64 values this structure and dtype. Returns None if that cannot be done."""
        with np.errstate(all="ignore"):
            for each in self.properties:
                if not each.holds(values, _tolerance(self.dtype)):
                    if "symmetric" in each.name and not _is_square(values):
                        return None
                    values = each.restore(values)
            stored = np.asarray(values).astype(self.dtype)
            held = stored.astype(np.float64)
            fits = np.isfinite(held).all() if is_inexact(self.dtype) else (held == values).all()
            keeps = fits and all(x.holds(held, _tolerance(self.dtype)) for x in self.properties)
        return stored if keeps else None


def structure_of(values: np.ndarray) -> Structure:
    """Find an array's properties. A constant array has nearly all of them, and means only a few."""
    x, tolerance = np.nan_to_num(values.astype(np.float64)), _tolerance(values.dtype)
    known = [*_PROPERTIES, *([_DISTINCT] if values.dtype.kind in "iu" else [])]
    if x.ndim and x.min() == x.max():
        is_binary = values.flat[0] in (0, 1)
        known = [p for p in known if p.name in _OF_A_CONSTANT and not (is_binary and "sum" in p.name)]
        known = [p for p in known if is_inexact(values.dtype) or not is_binary]
    elif not x.ndim:  # A rate of 0 may rise, and a counter may pass 1.
        signs = ("not negative", "positive", "negative")
        ranges = ("at most 1", "under 1") if is_inexact(values.dtype) else ()
        known = [p for p in known if p.name in (*signs, *ranges)]
    with np.errstate(all="ignore"):
        return Structure(tuple(p for p in known if p.holds(x, tolerance)), values.dtype)


def _tolerance(dtype: np.dtype) -> float:
    return min(_ROUNDINGS * unit_roundoff(dtype), 0.02) if is_inexact(dtype) else 0.0
