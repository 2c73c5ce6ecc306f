"""Telling numbers that a person typed from those that a program computed, by how many digits they have."""

import numpy as np

from ..comparison.tolerances import is_inexact

# Few computed numbers have so few digits, in float32 and in float64.
_MOST_DIGITS = {np.dtype(np.float32): 6, np.dtype(np.float64): 12}
# Enough elements to tell, since nobody types more.
_SAMPLE = 4096


def significant_digits(values: np.ndarray, most: int | None = None) -> int | None:
    """Count the digits that it takes to write each of the values, or give None if that is over `most`."""
    numbers = _real_numbers(values)
    for digits in range(1, (most or _MOST_DIGITS[numbers.dtype]) + 1):
        with np.errstate(all="ignore"):
            scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(numbers), dtype=float)))
            rounded = np.round(numbers * scale) / scale
        if np.all(
            np.abs(rounded - numbers) <= np.abs(np.spacing(numbers)) * (0.5 if numbers.itemsize == 4 else 2)
        ):
            return digits
    return None


def last_digits(values: np.ndarray) -> np.ndarray | None:
    """Give the unit of each value's last typed digit, or None if the values were not typed.

    People keep either a number of digits or a number of decimals, so this is the larger of the two units.
    Zeros alone have no last digit, and stand for anything small.
    """
    if (digits := significant_digits(values)) is None:
        return None
    if not (numbers := _real_numbers(values)).size:
        return np.full(values.shape, np.inf)
    # The first digit that `digits` leaves out of a small number may be one that was not typed.
    decimals = next(
        (n for n in range(20) if np.allclose(np.round(numbers.astype(float), n), numbers, 2e-7, 0)), 20
    )
    with np.errstate(all="ignore"):
        units = 10.0 ** (
            np.floor(np.log10(np.abs(values.astype(np.result_type(values.dtype, float))))) + 1 - digits
        )
    return np.asarray(np.maximum(np.nan_to_num(units, posinf=0), 10.0**-decimals))


def _real_numbers(values: np.ndarray) -> np.ndarray:
    """Pick some finite numbers other than zero, in float32 if that holds them."""
    flat = values.ravel()[:: values.size // _SAMPLE + 1]
    flat = np.concatenate([flat.real, flat.imag]) if flat.dtype.kind == "c" else flat
    flat = flat.astype(np.float64)
    flat = flat[np.isfinite(flat) & (flat != 0)]
    with np.errstate(over="ignore"):
        return (
            narrow
            if is_inexact(values.dtype) and np.array_equal(narrow := flat.astype(np.float32), flat)
            else flat
        )
