"""A `Goal`: the outputs that an edited candidate should give, and how far some outputs are from them."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..comparison.host import Keys, flat_float64, rms, to_host
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Path
from ..verdict.judge import judge
from ..verdict.standard import Standard

# Of each leaf, the misfit reads this many of the worst elements, and as many others.
_SAMPLED = 1024
_MOST_PASSING = 8
# An element that is wrong in kind, such as a NaN or another integer, counts as this many sigmas off.
_UNLIKE = 1e7
# Rounding alone moves an element by up to about this many sigmas.
_ROUNDING = 3.0

Outputs = Mapping[Path, Any]


class Goal:
    """The leaves of a standard, some of which are `failing` in the candidate's own `outputs`."""

    def __init__(
        self, standard: Standard, options: Options, failing: Sequence[Path], outputs: Outputs
    ) -> None:
        self.standard, self.failing, self._options = standard, failing, options
        self._samples: dict[Path, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        # An edit that spoils a leaf which was right is no nearer the goal.
        for path in [*failing, *[x for x in standard.expected if x not in failing][:_MOST_PASSING]]:
            expected, sigma = _flat(standard.expected[path].value), _sigma_of(standard, path)
            off = np.abs(_in_sigmas(_flat(outputs[path]), expected, sigma))
            spread = np.arange(0, off.size, (off.size // _SAMPLED) | 1)
            chosen = np.union1d(np.argsort(off)[-_SAMPLED:], spread)
            self._samples[path] = chosen, expected[chosen], sigma[chosen]
        # The digits by which the candidate is off. An edit that gets them all right by chance is that rare.
        off = np.unique(np.abs(self.residual(outputs)))
        self.wrong_digits = float(np.log10(np.maximum(off / _ROUNDING, 1)).sum())

    def residual(self, outputs: Outputs) -> np.ndarray:
        """Return the signed errors of a sample of the leaves, in sigmas."""
        parts = (_in_sigmas(_flat(outputs[p])[chosen], *rest) for p, (chosen, *rest) in self._samples.items())
        return np.concatenate(list(parts))

    def with_expected(self, outputs: Outputs) -> "Goal":
        """Return a goal that is met by other outputs, within the same noise."""
        other, leaves = copy.copy(self), self.standard.expected.items()
        expected = {path: Leaf(leaf.name, to_host(outputs[path])) for path, leaf in leaves}
        other.standard = dataclasses.replace(self.standard, expected=expected)
        return other

    def is_met(self, outputs: Outputs) -> bool:
        """Return whether no leaf fails any more."""
        leaves = {path: Leaf(leaf.name, outputs[path]) for path, leaf in self.standard.expected.items()}
        return not judge(leaves, self.standard, self._options).report.failed_leaves


def distance(outputs: Outputs, wanted: Outputs) -> float:
    """Return the largest relative error of any leaf, in root mean square. It is NaN if one is not finite."""
    with np.errstate(all="ignore"):
        pairs = ((_flat(outputs[path]), _flat(value)) for path, value in wanted.items())
        return float(np.max([rms(ours - theirs) / (rms(theirs) or 1.0) for ours, theirs in pairs]))


def squared_cosine(one: np.ndarray, other: np.ndarray) -> float:
    """Return the share of one vector's square that a multiple of the other explains."""
    scale = float(one @ one) * float(other @ other)
    return min(float(one @ other) ** 2 / scale, 1.0) if 0 < scale < math.inf else 0.0


def likeness_of(effect: np.ndarray, errors: np.ndarray) -> float:
    """Return how much an edit's effect looks like the errors, both in sigmas, from 0 to 1.

    Roots keep a few large elements from deciding. An edit at the faulty line may move an element the wrong
    way, but it moves the same ones, so half of the likeness ignores signs.
    """
    sizes = [np.sqrt(np.where(np.abs(x) > _ROUNDING, np.abs(x), 0)) for x in (effect, errors)]
    return (
        squared_cosine(*sizes) + squared_cosine(sizes[0] * np.sign(effect), sizes[1] * np.sign(errors))
    ) / 2


def _flat(value: Any) -> np.ndarray:
    host = to_host(value)
    flat = flat_float64(np.asarray(host.data if isinstance(host, Keys) else host))
    return flat.real + flat.imag if flat.dtype.kind == "c" else flat


def _sigma_of(standard: Standard, path: Path) -> np.ndarray:
    """Give a leaf's noise, or that of one float32 rounding if it has none. No element's is near zero."""
    expected, leaf = _flat(standard.expected[path].value), standard.leaf(path)
    sigma = leaf.noise.sigma.flat() if leaf and leaf.noise.sigma else np.zeros(expected.size)
    typical = rms(sigma[np.isfinite(sigma)]) or 1e-7 * (rms(expected[np.isfinite(expected)]) or 1.0)
    return np.maximum(sigma, typical / 8)


def _in_sigmas(actual: np.ndarray, expected: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        off = np.nan_to_num((actual - expected) / sigma, nan=_UNLIKE, posinf=_UNLIKE, neginf=-_UNLIKE)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected)) | (sigma == math.inf)
    return np.where(is_same, 0.0, off.clip(-1e30, 1e30))
