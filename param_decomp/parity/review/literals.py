"""Telling numbers that a person typed from those that a program computed, by how many digits they have."""

import numpy as np

from ..comparison.host import flat_float64

# Few computed numbers have so few digits, in float32 and in float64.
_MOST_DIGITS = {np.dtype(np.float32): 6, np.dtype(np.float64): 12}
_MOST_DECIMALS = 20
_NEARLY_WHOLE = 0.01
# Enough elements to tell, since nobody types more.
_SAMPLE = 4096


def significant_digits(values: np.ndarray, most: int | None = None) -> int | None:
    """Count the digits that it takes to write each of the values, or give None if that is over `most`."""
    numbers = _real_numbers(values)
    exponents = np.floor(np.log10(np.abs(numbers), dtype=float))
    counts = range(1, (most or _MOST_DIGITS[numbers.dtype]) + 1)
    return next((digits for digits in counts if _are_multiples(numbers, exponents + 1 - digits)), None)


def last_digits(values: np.ndarray) -> np.ndarray | None:
    """Give the unit of each value's last typed digit, or None if the values were not typed.

    People keep either a number of digits or a number of decimals, so this is the larger of the two units.
    Whole numbers are meant nearly exactly, as a variance of 1 is. Zeros alone stand for anything small.
    """
    if (digits := significant_digits(values)) is None:
        return None
    if not (numbers := _real_numbers(values)).size:
        return np.full(values.shape, np.inf)
    decimals = next((n for n in range(_MOST_DECIMALS) if _are_multiples(numbers, -n)), _MOST_DECIMALS)
    if not decimals:
        return np.full(values.shape, _NEARLY_WHOLE * np.abs(numbers).min(), float)
    with np.errstate(divide="ignore"):
        units = 10.0 ** (np.floor(np.log10(np.abs(flat_float64(values)))) + 1 - digits)
    return np.asarray(np.maximum(np.nan_to_num(units, posinf=0), 10.0**-decimals)).reshape(values.shape)


def _are_multiples(numbers: np.ndarray, exponents: np.ndarray | int) -> bool:
    """Return whether each number is a whole multiple of ten to its exponent, as its dtype allows."""
    with np.errstate(all="ignore"):
        rounded = np.round(numbers / np.power(10.0, exponents)) * np.power(10.0, exponents)
    # In float64 this arithmetic rounds too.
    return bool(
        np.all(
            np.abs(rounded - numbers) <= np.abs(np.spacing(numbers)) * (0.5 if numbers.itemsize == 4 else 2)
        )
    )


def _real_numbers(values: np.ndarray) -> np.ndarray:
    """Pick some finite numbers other than zero, in float32 if that holds them."""
    flat = flat_float64(values.ravel()[:: values.size // _SAMPLE + 1]).view(np.float64)
    flat = flat[np.isfinite(flat) & (flat != 0)]
    with np.errstate(over="ignore"):
        narrow = flat.astype(np.float32)
    return np.asarray(narrow if np.array_equal(narrow, flat) else flat)
