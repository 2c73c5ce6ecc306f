"""Which real number a constant stands for.

A float is read as one number that rounds to it, and that depends on nothing but the float. So two different
floats are never read as the same number, however near they are, and no chain of constants can drift.
"""

import functools
import itertools
import math

import numpy as np

from . import field
from .field import PRIME

# A float with so few significant bits, such as 3 or 2^-24, is meant as it is.
_PLAIN_BITS = 12
# The largest product of numerator and denominator, in a fraction and under a root. Two such numbers lie
# many float32 roundings apart, so that a short decimal is not taken for one.
_SIMPLE_FRACTION, _SIMPLE_ROOT = 2**18, 2**11
_DECIMAL_DIGITS = 6
_ROOTS = {prime: pow(prime, (PRIME + 1) // 4, PRIME) for prime in (2, 3, 5, 7)}


def read(floats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the residues of the numbers that finite floats stand for, and those numbers in float64.

    In order of preference, a float is a short binary number, a simple fraction, the root of one, a short
    decimal, or else just itself. Half precision is too coarse to guess from, and is always itself.
    """
    if floats.size == 1:
        residues, numbers = _read_one(floats.tobytes(), floats.dtype)
        return residues.reshape(floats.shape), numbers.reshape(floats.shape)
    residues, numbers = _read(floats.ravel())
    return residues.reshape(floats.shape), numbers.reshape(floats.shape)


@functools.lru_cache(maxsize=4096)
def _read_one(data: bytes, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    return _read(np.frombuffer(data, dtype))


def _read(floats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    signed = floats.astype(np.float64)
    sizes, places = np.unique(np.abs(signed), return_inverse=True)
    significands, exponents = np.frexp(sizes)
    residues = field.multiply(np.ldexp(significands, 53).astype(np.int64), field.powers(2, exponents - 53))
    numbers = sizes.copy()
    is_open = (np.ldexp(significands, _PLAIN_BITS) % 1 != 0) & (floats.dtype in (np.float32, np.float64))
    # A whole number is itself wherever the dtype holds its neighbours too.
    is_open &= (sizes % 1 != 0) | (sizes > (2.0**24 if floats.dtype == np.float32 else 2.0**53))
    with np.errstate(all="ignore"):
        for guess in (_as_fraction, _as_root, _as_decimal):
            if len(at := np.flatnonzero(is_open)):
                guessed_residues, guessed = guess(sizes[at])
                fits = guessed.astype(floats.dtype) == sizes[at]
                at = at[fits]
                residues[at], numbers[at], is_open[at] = guessed_residues[fits], guessed[fits], False
    residues = residues[places]
    return np.where(signed < 0, PRIME - residues, residues), np.copysign(numbers[places], signed)


def _as_fraction(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the last convergent of each number's continued fraction that is still simple."""
    top, bottom, rest = np.ones_like(sizes), np.zeros_like(sizes), sizes
    old_top, old_bottom, is_simple = bottom, top, np.ones(len(sizes), bool)
    while is_simple.any():
        whole = np.floor(rest)
        new_top, new_bottom = whole * top + old_top, whole * bottom + old_bottom
        is_simple &= new_top * new_bottom <= _SIMPLE_FRACTION
        top, old_top = np.where(is_simple, new_top, top), top
        bottom, old_bottom = np.where(is_simple, new_bottom, bottom), bottom
        rest = 1 / (rest - whole)
    bottoms, places = np.unique(np.maximum(bottom, 1).astype(np.int64), return_inverse=True)
    return field.multiply(top.astype(np.int64), field.invert(bottoms)[places]), top / bottom


def _as_root(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    residues, numbers = _simple_roots()
    nearest = np.searchsorted((numbers[1:] + numbers[:-1]) / 2, sizes)
    return residues[nearest], numbers[nearest]


@functools.cache
def _simple_roots() -> tuple[np.ndarray, np.ndarray]:
    """List the roots of simple fractions whose prime factors all have roots in the field, in order."""
    whole = {1: 1}
    for prime, root in _ROOTS.items():
        for number, residue in list(whole.items()):
            for power in range(1, int(math.log(_SIMPLE_ROOT / number, prime) + 1e-9) + 1):
                whole[number * prime**power] = residue * pow(root, power, PRIME) % PRIME
    roots = sorted(
        (math.sqrt(top / bottom), whole[top] * pow(whole[bottom], -1, PRIME) % PRIME)
        for top, bottom in itertools.product(whole, whole)
        if top * bottom <= _SIMPLE_ROOT and math.gcd(top, bottom) == 1
    )
    return np.array([residue for _, residue in roots], np.int64), np.array([number for number, _ in roots])


def _as_decimal(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    exponents = np.floor(np.log10(sizes)).astype(np.int64) - (_DECIMAL_DIGITS - 1)
    digits = np.nan_to_num(np.round(sizes / 10.0**exponents), posinf=0)
    numbers = digits * 10.0**exponents
    # That product rounds twice, which only a float64 would notice.
    for i in np.flatnonzero(np.abs(numbers / sizes - 1) < 1e-14):
        numbers[i] = float(f"{digits[i]:.0f}e{exponents[i]}")
    return field.multiply(digits.astype(np.int64), field.powers(10, exponents)), numbers
