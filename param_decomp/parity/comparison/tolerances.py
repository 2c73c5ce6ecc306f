"""The one table of fixed tolerances, used wherever no tolerance was measured."""

import dataclasses
import functools
import math
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .trees import Masks


class Tolerance(NamedTuple):
    """An element agrees when |actual - expected| <= atol + rtol * |expected|."""

    rtol: float
    atol: float


@dataclasses.dataclass(frozen=True)
class Options:
    """How to judge. Either of `rtol` and `atol` replaces the measured tolerance with a fixed one."""

    grad: bool = False
    rtol: float | None = None
    atol: float | None = None
    allow_nan: bool = False
    where: Masks = dataclasses.field(default_factory=dict)
    # How many times less precise than usual the same formula may be. True is stored as infinity.
    allow_less_precise: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "allow_less_precise", _precision_factor(self.allow_less_precise))
        if self.is_fixed and self.allow_less_precise != 1:
            raise ValueError(
                "allow_less_precise goes with the measured tolerance, which rtol and atol replace. Give one "
                "or the other."
            )
        for name in ("rtol", "atol"):
            object.__setattr__(self, name, require_tolerance(name, getattr(self, name)))

    @property
    def is_fixed(self) -> bool:
        return self.rtol is not None or self.atol is not None


def _precision_factor(given: Any) -> float:
    if isinstance(given, bool | np.bool_):
        return math.inf if given else 1.0
    if not (isinstance(given, numbers.Real) and float(given) >= 1):
        raise ValueError(f"allow_less_precise must be True, False or a factor of 1 or more, not {given!r}.")
    return float(given)


EXACT = Tolerance(0.0, 0.0)

# float32's rtol leaves room for the rounding of a deep network, and float64's is five digits tighter. As much
# room in half precision would pass anything, so those get four units in the last place. One step of a
# narrower float is 6% or more, so those must be equal, as must all dtypes that are not listed. Each `atol`
# is for values of unit size, and `scales.py` shrinks it for a leaf of smaller ones.
DEFAULTS = {
    "float16": Tolerance(4e-3, 4e-4),
    "bfloat16": Tolerance(3e-2, 3e-3),
    "float32": Tolerance(1e-4, 1e-5),
    "complex64": Tolerance(1e-4, 1e-5),
    "float64": Tolerance(1e-9, 1e-10),
    "complex128": Tolerance(1e-9, 1e-10),
}


@functools.cache
def is_inexact(dtype: Any) -> bool:
    """Tell whether values of this dtype round: floats of any width, and complex numbers."""
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.inexact))


def is_long(dtype: np.dtype) -> bool:
    """Tell whether this is NumPy's long double, real or complex."""
    return dtype.type in (np.longdouble, np.clongdouble)


@functools.lru_cache(maxsize=256)
def tolerance_for(dtype: np.dtype, rtol: float | None = None, atol: float | None = None) -> Tolerance:
    """Look up `dtype` in the table and apply the caller's overrides, except to an exact dtype."""
    if not is_inexact(dtype):
        return EXACT
    default = DEFAULTS["float64"] if is_long(dtype) else DEFAULTS.get(dtype.name, EXACT)
    return Tolerance(default.rtol if rtol is None else rtol, default.atol if atol is None else atol)


def require_tolerance(name: str, value: Any) -> float | None:
    """Return `value` as a float, if it can be a tolerance. NaN or infinity would let anything pass."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_number or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}.")
    return float(value)
