"""A few numbers that stand for an array, so that intermediates can be matched without being kept."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ..comparison.tolerances import is_inexact
from ..engine.masks import LEAST_FILL, fills

# Enough sums that unrelated arrays never agree on all, and few enough to keep for every value of a run.
_BINS = 32
# Sorting every slice of the weights would take longer than the run. No rounding touches them, so above this
# size (a 512 by 512 matrix) a checksum stands for them.
_CHECKSUM_ABOVE = 1 << 18
# Comparing two arrays' order needs fewer sums, and a pin keeps them for every layout of every value.
_ORDER_BINS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Fingerprint:
    """Sums over runs of an array's elements.

    `bins` sums runs of the sorted values, and so ignores layout. `order` sums runs of the values as they
    lie, with random signs. A sum keeps the ratio of an error to the noise, which a quantile would not.
    """

    # Only arrays of one family can match. It is their size (negated for a checksum), and their counts of
    # NaNs and infinities if they have any.
    family: tuple[int, ...]
    bins: np.ndarray
    order: np.ndarray
    sigma: np.ndarray  # The noise in each bin.
    norm: float
    peak_noise: float  # The most that noise moved any one element.
    mean_noise: float  # How far it moved them in root mean square.

    @property
    def is_checksum(self) -> bool:
        return self.family[0] < 0

    @property
    def is_varied(self) -> bool:
        """Return whether its elements differ, or it has only one and that is not zero."""
        size = self.family[0]
        return self.norm > 0 and (
            size == 1 or abs(self.bins.sum()) < (1 - 1e-6) * self.norm * math.sqrt(size)
        )

    def sigmas_from(self, reference: "Fingerprint") -> float:
        """Return how many times the reference's noise the two differ by, whatever their layouts."""
        if self.family != reference.family:
            return math.inf
        return float(in_sigmas(self.bins, reference.bins, reference.sigma))

    def has_same_order(self, reference: "Fingerprint") -> bool:
        """Return whether two arrays of similar values also have them in the same order."""
        if self.family != reference.family:
            return False
        # A permutation changes `order` by about the size of the values, far beyond eight times their errors.
        allowed = 8 * (_norm(reference.sigma) + _norm(self.bins - reference.bins))
        return bool(_norm(self.order - reference.order) <= allowed)


def in_sigmas(bins: np.ndarray, others: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return the root mean square of the bins' differences over their noise, along the last axis."""
    with np.errstate(all="ignore"):
        ratios = np.where(bins == others, 0, (bins - others) / sigma)
        return np.sqrt(np.mean(np.square(ratios), -1))  # type: ignore[no-any-return]


def relative_error(one: Fingerprint, others: np.ndarray) -> np.ndarray:
    """Estimate the elements' relative error against each row of bins. Unrelated arrays come out near 1."""
    with np.errstate(all="ignore"):
        bins, rows = one.bins / one.norm, others / one.norm
        # A common factor moves a bin by its whole sum, and scattered errors only by their root.
        factor = (rows * bins).sum(-1, keepdims=True) / np.square(bins).sum()
        error = np.abs(factor[..., 0] - 1) + np.sqrt(np.square(rows - factor * bins).sum(-1))
    return np.where(np.isfinite(error), error, np.inf)


def _norm(vector: np.ndarray) -> float:
    return math.hypot(*vector.tolist())


def fingerprint_of(
    value: np.ndarray,
    unit: float,
    noisy_values: Sequence[np.ndarray],
    gain: float,
    is_copied: bool,
    for_pin: bool = False,
) -> Fingerprint:
    """Summarise a value whose unit roundoff is `unit`.

    `noisy_values` are the same value from runs with `gain` times the noise.
    """
    # The bins of a short array are its values, and no weight may reach a pin.
    if is_copied and (value.size > _CHECKSUM_ABOVE or (for_pin and 1 < value.size <= 2 * _BINS)):
        return _checksum(value)
    flat, specials = _finite_elements(value)
    if not flat.size:
        return Fingerprint((0,), np.zeros(1), np.zeros(1), np.zeros(1), 0.0, 0.0, 0.0)
    starts = np.arange(min(_BINS, flat.size)) * flat.size // min(_BINS, flat.size)
    ordered = np.sort(flat)
    bins = np.add.reduceat(ordered, starts, dtype=np.float64)
    sigma, peak, squares = np.zeros_like(bins), 0.0, 0.0
    scale = float(max(-ordered[0], ordered[-1])) or 1.0
    norm = scale * math.sqrt(np.square(ordered / scale).sum(dtype=np.float64))
    # Two runs both make errors, so the variance of their difference is twice what one noisy run shows.
    for noisy in noisy_values:
        other = _finite_elements(noisy)[0]
        if other.size == noisy.size:  # Noise that leaves the finite numbers says nothing about its size.
            other = np.where((np.isfinite(noisy) & np.isfinite(value)).reshape(-1), other, flat)
        sigma += np.square((np.add.reduceat(np.sort(other), starts, dtype=np.float64) - bins) / scale)
        moved = np.abs(other - flat)
        peak = max(peak, float(moved.max()) / gain)
        squares += 2 * float(np.square(moved / scale).mean(dtype=np.float64)) / len(noisy_values) / gain**2
    if len(noisy_values):
        # Neighbouring bins hold like values, so they pool their few samples.
        pooled = np.convolve(np.pad(sigma, 2, "edge"), np.full(5, 1 / 5), "valid")
        sigma = np.sqrt(2 * np.maximum(pooled, sigma) / len(noisy_values)) * scale / gain
    if is_inexact(value.dtype):
        # A constant that is rounded another way moves every element alike, by up to a roundoff.
        sigma = np.hypot(sigma, unit * np.add.reduceat(np.abs(ordered), starts, dtype=np.float64))
        peak = max(peak, unit * scale)
        squares += (unit * norm / scale) ** 2 / flat.size
    order = np.add.reduceat(
        flat * _random_signs(flat.size), starts[:: _BINS // _ORDER_BINS], dtype=np.float64
    )
    return Fingerprint((flat.size, *specials), bins, order, sigma, norm, peak, scale * math.sqrt(squares))


def finite_norm(value: np.ndarray) -> float:
    """Return a fingerprint's `norm`, in a fraction of the time that the whole takes."""
    flat = _finite_elements(value)[0].astype(np.float64, copy=False)
    return math.sqrt(flat @ flat)


def masks_as_infinite(value: np.ndarray) -> np.ndarray:
    """Replace a mask's fill, such as -1e9, by minus infinity. It would drown all else in a sum."""
    if value.dtype.kind not in "fV" or not is_inexact(value.dtype) or value.size < 2:
        return value
    if not float(value.min()) <= -LEAST_FILL:
        return value
    # Where two masks meet, their fills may have added up to minus infinity already.
    sizes = np.nan_to_num(np.abs(value).astype(float), posinf=0)
    return np.where(fills(sizes) & (value < 0), value.dtype.type(-math.inf), value)


def _random_signs(count: int) -> np.ndarray:
    """Return so many random signs, the same in every run."""
    table = _sign_table()
    return table[:count] if count <= table.size else np.resize(table, count)


@functools.cache
def _sign_table() -> np.ndarray:
    # The length is odd, so that the signs of a longer array do not repeat in step with its rows.
    return (np.random.default_rng(0).integers(0, 2, (1 << 18) + 3) * 2 - 1).astype(np.float32)


def _reals(value: np.ndarray) -> np.ndarray:
    flat = value.reshape(-1)
    if flat.dtype.kind == "c":
        flat = np.stack([flat.real, flat.imag], -1).reshape(-1)
    return flat if flat.dtype == np.float32 else flat.astype(np.float64)


def _finite_elements(value: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the elements as flat reals with zero for NaNs and infinities, and the counts of those."""
    flat = _reals(value)
    usable = np.isfinite(flat)
    if usable.all():
        return flat, ()
    counts = (np.count_nonzero(test(flat)) for test in (np.isnan, np.isposinf, np.isneginf))
    return np.where(usable, flat, 0), tuple(map(int, counts))


def _checksum(value: np.ndarray) -> Fingerprint:
    # One run may hold in float32 what the other holds in half precision.
    value = value.astype(np.float32) if is_inexact(value.dtype) and value.itemsize < 4 else value
    words = np.ascontiguousarray(value).reshape(-1).view(f"u{min(value.itemsize, 4)}")
    # Some 4000 elements tell the order. The count is a prime, to keep the stride out of step with the rows.
    sample = words[:: words.size // 4093 + 1]
    order = np.array([float(sample @ _random_signs(sample.size).astype(np.float64))])
    return Fingerprint(
        (-value.size,), np.array([float(words.sum(dtype=np.uint64))]), order, np.zeros(1), 0, 0, 0
    )
