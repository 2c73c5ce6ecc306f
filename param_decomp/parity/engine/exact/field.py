"""Arithmetic modulo a prime, on int64 arrays of residues."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

PRIME = 2246471072012026319
"""An arbitrary prime just under 2^61. It is 3 modulo 4, and 2, 3, 5 and 7 have square roots modulo it."""

_HALF_BITS, _LIMB_BITS, _LIMBS = 31, 16, 4
MOST_TERMS = 2**19
"""So many products of two limbs, four times over, still add up exactly in float64."""


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _lift(a + b - PRIME)


def subtract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _lift(a - b)


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    high, low, rough = b >> _HALF_BITS, b & (2**_HALF_BITS - 1), a.astype(np.float64)
    upper = _reduce(a * high, rough * high)
    return _settle(_reduce((upper << _HALF_BITS) + a * low, upper * 2.0**_HALF_BITS + rough * low))


def invert(a: np.ndarray) -> np.ndarray:
    """Invert residues that are not zero, all with one modular inversion (Montgomery's trick)."""
    values = a.ravel().tolist()
    products = list(itertools.accumulate(values, lambda x, y: x * y % PRIME, initial=1))
    rest = pow(products.pop(), -1, PRIME)
    for i in reversed(range(len(values))):
        products[i], rest = products[i] * rest % PRIME, rest * values[i] % PRIME
    return np.array(products, np.int64).reshape(a.shape)


def powers(base: int, exponents: np.ndarray) -> np.ndarray:
    """Raise a whole number to each of some exponents, which may be negative."""
    distinct, places = np.unique(exponents.ravel(), return_inverse=True)
    table = np.array([pow(base, int(exponent), PRIME) for exponent in distinct], np.int64)
    return table[places].reshape(exponents.shape)


def linear(function: Callable[[np.ndarray], Any], a: np.ndarray) -> np.ndarray:
    """Apply a function that only adds up elements, and fewer than 2^31 of them in each result."""
    high, low = (np.asarray(function(part), np.int64) for part in (a >> _HALF_BITS, a & (2**_HALF_BITS - 1)))
    return _settle(_shift_and_add(high, _HALF_BITS, low))


def bilinear(function: Callable[[np.ndarray, np.ndarray], Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Apply a function of two float64 arrays whose results are sums of at most `MOST_TERMS` products."""
    left, right = (
        [((x >> (_LIMB_BITS * i)) & (2**_LIMB_BITS - 1)).astype(np.float64) for i in range(_LIMBS)]
        for x in (a, b)
    )
    total = np.zeros(1, np.int64)
    for place in reversed(range(2 * _LIMBS - 1)):
        digit = sum(function(left[i], right[place - i]) for i in range(_LIMBS) if 0 <= place - i < _LIMBS)
        total = _shift_and_add(total, _LIMB_BITS, np.asarray(digit).real.astype(np.int64))
    return _settle(total)


def scramble(keys: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    """Hash arrays [lanes, ...] elementwise. Each lane has a key, and its result depends on all lanes.

    The mixing function is SplitMix64's.
    """
    state = keys.reshape(-1, *[1] * (parts[0].ndim - 1))
    for part, lane in itertools.product(parts, range(len(keys))):
        state = state + part[lane % len(part)][None].view(np.uint64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return np.asarray(state % np.uint64(PRIME)).view(np.int64)


def _settle(a: np.ndarray) -> np.ndarray:
    return np.asarray(a % PRIME)


def _lift(a: np.ndarray) -> np.ndarray:
    """Add the prime where a number is negative."""
    return np.asarray(a + ((a >> 63) & PRIME))


def _reduce(wrapped: np.ndarray, rough: np.ndarray) -> np.ndarray:
    """Reduce a number to within twice the prime of zero, given its low 64 bits and its value as a float."""
    return np.asarray(wrapped - (rough * (1 / PRIME)).astype(np.int64) * PRIME)


def _shift_and_add(a: np.ndarray, bits: int, b: np.ndarray) -> np.ndarray:
    return _reduce((a << bits) + b, a * 2.0**bits + b)
