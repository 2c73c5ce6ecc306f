"""Which values of one run stand, within rounding, somewhere in the other."""

import collections
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import rms
from ..comparison.tolerances import is_inexact
from .fingerprints import Fingerprint, in_sigmas, relative_error
from .nodes import Node, site_of
from .trail import Trail

# Values match within this many sigmas of the fingerprint's noise. Rounding alone gives about 1, and the
# rest is room for a sigma that is estimated from four samples.
MATCH = 3.0
# No element of a match is off by more than this many times the worst noise in any element. A correct
# value is off by about that worst noise, and the room is wide since one element decides.
_OUTLIER = 8.0
# A value with fewer distinct elements would be found in any large array.
_FEWEST_IN_A_PART = 4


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
        self.norms = np.array([node.fingerprint.norm for node in nodes])


class _Pool:
    """All the elements that one piece of source computes, over its trips and layers."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes, self.sizes = nodes, {node.var.size for node in nodes}
        self.peak_noise = max(node.fingerprint.peak_noise for node in nodes)

    @functools.cached_property
    def _elements(self) -> np.ndarray:
        return np.concatenate([[-np.inf], _distinct_elements([x.elements for x in self._nodes]), [np.inf]])

    def holds(self, elements: np.ndarray, peak_noise: float) -> bool:
        """Return whether it has all these sorted elements, where it lacks most numbers like them."""

        def has(some: np.ndarray) -> np.ndarray:
            above = np.searchsorted(self._elements, some)
            gaps = np.minimum(self._elements[above] - some, some - self._elements[above - 1])
            return np.asarray(gaps <= MATCH * peak_noise)

        few = elements[:: len(elements) // 16 + 1]
        return bool(has(few).all() and has(few * 1.01).mean() < 0.75 and has(elements).all())


class Matcher:
    """Finds each run's values in the other run. The noise is always the reference's."""

    def __init__(self, candidate: Trail, reference: Trail) -> None:
        self._candidates, self._references = _families(candidate), _families(reference)
        self._is_candidate = set(candidate.nodes)
        self._pools = _pools(candidate), _pools(reference)
        self.matches = functools.cache(self._matches)
        self.agrees = functools.cache(self._agrees)
        self.in_place = functools.cache(self._in_place)

    def _agrees(self, node: Node) -> bool:
        """Return whether the other run has a value, or computes all its elements in arrays of other sizes.

        That is so of one micro-batch among the whole, one step of decoding, and a table that is repeated.
        """
        return bool(self.matches(node)) or self.has_as_part(node, node.elements)

    def has_as_part(self, node: Node, elements: np.ndarray | None) -> bool:
        """Return whether the other run computes these elements of a node in arrays of other sizes."""
        if not node.is_computed or elements is None or elements.dtype.kind == "c":
            return False
        is_ours = node in self._is_candidate
        pools = [x for x in self._pools[is_ours].get(node.name, ()) if x.sizes != {node.var.size}]
        if not pools or len(distinct := _distinct_elements([elements])) < _FEWEST_IN_A_PART:
            return False
        return any(x.holds(distinct, x.peak_noise if is_ours else node.fingerprint.peak_noise) for x in pools)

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
        distances = (_by_element(*((node, other) if ours else (other, node))) for other in others)
        known = (size for size in distances if size is not None)
        first = next(known, 0.0)
        return others if first <= MATCH or any(size <= MATCH for size in known) else []

    def is_multiple(self, node: Node) -> bool:
        """Return whether the other run has a value but for a factor, as when a scale is applied earlier."""
        is_ours, own = node in self._is_candidate, node.fingerprint
        family = (self._references if is_ours else self._candidates).get(own.family)
        if family is None or len(own.bins) < _FEWEST_IN_A_PART or not own.norm:
            return False
        with np.errstate(all="ignore"):
            factors = (family.norms / own.norm)[:, None]
            sigma = family.sigma if is_ours else own.sigma * factors
            return bool((in_sigmas(own.bins * factors, family.bins, 2 * sigma) <= MATCH).any())

    def _in_place(self, node: Node) -> bool:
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


def is_multiple(ours: Fingerprint, theirs: Fingerprint) -> bool:
    """Return whether a value is one of the reference's times a positive number."""
    if ours.family != theirs.family or not (ours.norm and theirs.norm) or len(ours.bins) < _FEWEST_IN_A_PART:
        return False
    return bool(in_sigmas(ours.bins * theirs.norm / ours.norm, theirs.bins, 2 * theirs.sigma) <= MATCH)


def sigmas(candidate: Node, reference: Node) -> float:
    """Return how many times the noise two values differ by."""
    return max(
        candidate.fingerprint.sigmas_from(reference.fingerprint), _by_element(candidate, reference) or 0.0
    )


def _by_element(candidate: Node, reference: Node) -> float | None:
    """Return how many sigmas two values differ by element by element, if both are kept and in one order.

    The sums of a fingerprint would drown one bad element or a faint drift.
    """
    ours, theirs, fingerprint = candidate.elements, reference.elements, reference.fingerprint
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
    peak = float(off.max()) / fingerprint.peak_noise if fingerprint.peak_noise else 0.0
    return max(
        rms(off) / fingerprint.mean_noise if fingerprint.mean_noise else 0.0, peak if peak > _OUTLIER else 0.0
    )


def _distinct_elements(arrays: list[Any]) -> np.ndarray:
    """Return the values' elements in order, without the zeros and infinities that pad and mask."""
    flat = np.concatenate([np.ravel(x).astype(float) for x in arrays])
    return np.unique(flat[np.isfinite(flat) & (flat != 0)])


def _pools(trail: Trail) -> dict[str, list[_Pool]]:
    """Group a run's computed values by their source, and those groups by their operation."""
    sites, pools = collections.defaultdict(list), collections.defaultdict(list)
    for node in trail.nodes:
        if node.is_computed and node.elements is not None and node.elements.dtype.kind != "c":
            sites[site_of(node)].append(node)
    for nodes in sites.values():
        pools[nodes[0].name].append(_Pool(nodes))
    return pools


def _families(trail: Trail) -> dict[tuple[int, ...], _Family]:
    groups = collections.defaultdict(list)
    for node in trail.nodes:
        groups[node.fingerprint.family].append(node)
    return {family: _Family(nodes) for family, nodes in groups.items()}
