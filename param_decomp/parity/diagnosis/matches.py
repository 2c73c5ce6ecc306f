"""Which values of one run stand, within rounding, somewhere in the other."""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from ..comparison.host import rms
from ..comparison.tolerances import is_inexact
from .fingerprints import in_sigmas, relative_error
from .trail import Node, Trail

# Values match within this many sigmas of the fingerprint's noise. Rounding alone gives about 1, and the
# rest is room for a sigma that is estimated from four samples.
MATCH = 3.0
# No element of a match is off by more than this many times the worst noise in any element. A correct
# value is off by about that worst noise, and the room is wide since one element decides.
_OUTLIER = 8.0
# Averaging takes out most of the rounding, which leaves some ten float32 roundoffs.
_SAME_MOMENT = 1e-6


class Nearest(NamedTuple):
    """The reference's value that a candidate's is most like."""

    node: Node
    sigmas: float
    error: float


class _Family:
    """Values that could match one another, with their fingerprints stacked to be compared at once."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.bins = np.stack([node.fingerprint.bins for node in nodes])
        self.sigma = np.stack([node.fingerprint.sigma for node in nodes])


class Matcher:
    """Finds each run's values in the other run. The noise is always the reference's."""

    def __init__(self, candidate: Trail, reference: Trail) -> None:
        self._candidates, self._references = _families(candidate), _families(reference)
        self._is_candidate = set(candidate.nodes)
        self.matches = functools.cache(self._matches)
        self.readers: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in candidate.nodes:
            for parent in node.parents:
                self.readers[parent].append(node)

    def _matches(self, node: Node) -> list[Node]:
        """Return the other run's values that equal this one, in any layout."""
        ours = node in self._is_candidate
        family = (self._references if ours else self._candidates).get(node.fingerprint.family)
        if family is None:
            return []
        close = (
            in_sigmas(node.fingerprint.bins, family.bins, family.sigma if ours else node.fingerprint.sigma)
            <= MATCH
        )
        # A loop may hold one value thousands of times, and a few of them tell all there is to tell.
        others = [family.nodes[i] for i in np.flatnonzero(close)[:64]]
        distances = [_by_element(*((node, other) if ours else (other, node))) for other in others]
        known = [size for size in distances if size is not None]
        return [] if known and min(known) > MATCH else others

    def is_repeated(self, node: Node) -> bool:
        """Return whether the reference has a candidate's value several times over, or a part that repeats.

        Examples are a table of angles that is doubled, a mask that is broadcast, and keys for several heads.
        """
        sizes, moments = self._moments
        size, own = node.fingerprint.family[0], _moments_of(node)
        are_multiples = (sizes != size) & (np.maximum(sizes, size) % np.minimum(sizes, max(size, 1)) == 0)
        return size > 1 and bool(
            (are_multiples & (np.abs(moments - own).max(1) < _SAME_MOMENT * own[1])).any()
        )

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        nodes = [node for key, family in self._references.items() if key[0] > 1 for node in family.nodes]
        return np.array([x.fingerprint.family[0] for x in nodes], int), np.reshape(
            list(map(_moments_of, nodes)), (-1, 2)
        )

    def in_place(self, node: Node) -> bool:
        """Return whether a candidate's value has a match with its elements in the same order."""
        return any(node.fingerprint.has_same_order(other.fingerprint) for other in self.matches(node))

    def nearest(self, node: Node) -> Nearest | None:
        """Return the reference's nearest value. Ties go to the same kind of operation, then to the first."""
        family = self._references.get(node.fingerprint.family)
        if family is None:
            return None
        errors = relative_error(node.fingerprint, family.bins)
        if not math.isfinite(errors.min()):
            return None
        # Sums of the same numbers in another order differ a little, so a thousandth counts as a tie.
        ties = np.flatnonzero(errors <= errors.min() * 1.001)
        best = next((i for i in ties if family.nodes[i].name == node.name), ties[0])
        return Nearest(family.nodes[best], sigmas(node, family.nodes[best]), float(errors[best]))


def _moments_of(node: Node) -> np.ndarray:
    """Return the mean and the root mean square, which do not change when an array is repeated."""
    size = max(node.fingerprint.family[0], 1)
    return np.array([node.fingerprint.bins.sum() / size, node.fingerprint.norm / math.sqrt(size)])


def sigmas(candidate: Node, reference: Node) -> float:
    """Return how many times the noise two values differ by."""
    return max(
        candidate.fingerprint.sigmas_from(reference.fingerprint), _by_element(candidate, reference) or 0.0
    )


def _by_element(candidate: Node, reference: Node) -> float | None:
    """Return how many sigmas two values differ by element by element, if both are kept and in one order.

    The sums of a fingerprint would drown one bad element or a faint drift.
    """
    ours, theirs, fingerprint = candidate.value, reference.value, reference.fingerprint
    if (
        ours is None
        or theirs is None
        or ours.size != theirs.size
        or not candidate.fingerprint.has_same_order(fingerprint)
    ):
        return None
    if ours.size < 2 or not (is_inexact(ours.dtype) and is_inexact(theirs.dtype)):
        return None
    with np.errstate(all="ignore"):
        wide = np.result_type(np.float32, *(x.dtype for x in (ours, theirs) if x.dtype.kind in "fc"))
        off = np.abs(ours.reshape(-1).astype(wide) - theirs.reshape(-1).astype(wide))
    off = np.where(np.isfinite(off), off, 0)
    peak = float(off.max()) / fingerprint.peak_noise
    return max(
        rms(off) / fingerprint.mean_noise if fingerprint.mean_noise else 0.0, peak if peak > _OUTLIER else 0.0
    )


def _families(trail: Trail) -> dict[tuple[int, ...], _Family]:
    groups = collections.defaultdict(list)
    for node in trail.nodes:
        groups[node.fingerprint.family].append(node)
    return {family: _Family(nodes) for family, nodes in groups.items()}
