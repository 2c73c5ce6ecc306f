"""Dtypes by name, with those that ml_dtypes adds to NumPy."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

_JNP_TYPE = type(jnp.float32)


def extended(name: str) -> np.dtype | None:
    """The dtype of this name among those of ml_dtypes, which `.npy` cannot name."""
    kind = getattr(ml_dtypes, name, None)
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def numeric_dtype(name: str) -> np.dtype | None:
    """The boolean, integer, float or complex dtype of this name."""
    dtype = extended(name)
    return as_dtype(np.sctypeDict.get(name)) if dtype is None else dtype


def as_dtype(value: object) -> np.dtype | None:
    """The numeric dtype that `np.float32`, `jnp.bfloat16` or a dtype itself means; else None."""
    if isinstance(value, type) and (issubclass(value, np.generic) or type(value) is _JNP_TYPE):
        try:
            value = np.dtype(value)
        except TypeError:  # An abstract type, such as np.floating.
            return None
    if isinstance(value, np.dtype) and (value.kind in "biufc" or extended(value.name) is not None):
        return value
    return None


def is_storable(dtype: np.dtype) -> bool:
    """Whether an array of this dtype comes back from a pin as it went in."""
    if dtype.hasobject or extended(dtype.name) is not None:
        return not dtype.hasobject
    try:
        return bool(npy_format.descr_to_dtype(npy_format.dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False
