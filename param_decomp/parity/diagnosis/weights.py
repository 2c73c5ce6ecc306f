"""Which of a checkpoint's weights a port gets wrong.

Each run's operations say which weights they read, known by value. A wrong weight shows among the first of
them on the way to the failure, since all later ones are wrong whatever they read.
"""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .fingerprints import fingerprint_of
from .matches import Matcher
from .search import FirstDifference
from .trail import Node, Trail, walk_back
from .uses import WeightUse


class WrongWeight(NamedTuple):
    """A weight under the checkpoint's name, what is wrong with it, and each run's operation there."""

    name: str
    sentence: str
    candidate: Node
    reference: Node


def find_wrong_weight(
    trails: Sequence[Trail], walks: Sequence[list[Node]], difference: FirstDifference, matcher: Matcher
) -> WrongWeight | None:
    """Return the weight that the port gets wrong, if that explains the failure.

    `trails`, and the `walks` that `find_unmatched` gives for them, are the candidate's and then the
    reference's.
    """
    if not any(use.name for node in trails[0].nodes for use in node.uses):
        return None
    search = _WeightSearch(trails, walks, difference, matcher)
    return (
        search.find_wrong_axes()
        or search.find_replacement()
        or search.find_swap()
        or search.find_transposed_product()
    )


class _WeightSearch:
    """Looks for each kind of wrong weight. `walks` are each run's unmatched values before the failure."""

    def __init__(
        self,
        trails: Sequence[Trail],
        walks: Sequence[list[Node]],
        difference: FirstDifference,
        matcher: Matcher,
    ) -> None:
        self.trails, self.walks, self.difference, self.matcher = trails, walks, difference, matcher
        self.sizes = {name: hashes.size for name, hashes in trails[1].catalogue.hashes.items()}
        self.ours, self.theirs = (_first_uses(walk) for walk in walks)
        self.counts = [collections.Counter(use.name for _, use in _uses(trail.nodes)) for trail in trails]

    def find_wrong_axes(self) -> WrongWeight | None:
        """Find the right weight used with its axes in other roles than in the reference."""
        for name in (name for name in self.ours if name in self.theirs):
            if fault := self._describe_wrong_axes(name, self.ours[name][1]):
                later = {
                    use.name
                    for _, use in _uses(self.trails[0].nodes)
                    if self._describe_wrong_axes(use.name, use)
                }
                others = f", as are {len(later) - 1} more weights" if len(later) > 2 else ""
                return WrongWeight(
                    name, f"{name} is {fault}{others}", self.ours[name][0], self.theirs[name][0]
                )
        return None

    def _describe_wrong_axes(self, name: str, use: WeightUse) -> str | None:
        wanted = [other for _, other in _uses(self.trails[1].nodes) if other.name == name and other.roles]
        if use.is_broken_up and wanted:
            return "reshaped where it should be transposed: its rows and columns are broken up"
        agree = (
            all(other.roles.get(axis, role) == role for axis, role in use.roles.items()) for other in wanted
        )
        return "used transposed" if wanted and not any(agree) else None

    def find_replacement(self) -> WrongWeight | None:
        """Find a weight that has another array in its place, or none."""
        ours, theirs = self.counts
        overused = {use.name: (node, use) for node, use in reversed(list(_uses(self.trails[0].nodes)))}
        overused = {name: first for name, first in overused.items() if name and ours[name] > theirs[name] > 0}
        for name, (place, _) in self.theirs.items():
            if name in self.ours:
                continue
            alike = {other for other, size in self.sizes.items() if size == self.sizes[name]}
            for other in (x for x in self.ours if x in alike and x not in self.theirs):
                if _has_data(self.ours[other][0]) != _has_data(place):
                    continue  # It only prepares a weight, which may be for any layer.
                if ours[name] or other in overused or self._reads_alike(self.ours[other][0], place):
                    return WrongWeight(
                        name, self._describe_replacement(name, other), self.ours[other][0], place
                    )
            if ours[name]:
                continue
            if others := [
                x for x in overused if x in alike and overused[x][0].depth <= self.difference.candidate.depth
            ]:
                return WrongWeight(
                    name, self._describe_replacement(name, others[-1]), self.difference.candidate, place
                )
            if found := self._find_absence(name, place):
                return found
        return None

    def _reads_alike(self, ours: Node, theirs: Node) -> bool:
        """Return whether two operations are of one kind, and apply their weights to the same value."""
        operands = {match for x in ours.parents if not x.is_copied for match in self.matcher.matches(x)}
        return ours.name == theirs.name and not operands.isdisjoint(theirs.parents)

    def _describe_replacement(self, name: str, other: str) -> str:
        if _without_numbers(name) == _without_numbers(other):
            return f"{name} is taken from the wrong layer: the port uses {other} in its place"
        if self.counts[0][name]:
            return f"{name} and {other} are swapped"
        return f"{name} is never loaded, or never used: the port uses {other} in its place"

    def _find_absence(self, name: str, place: Node) -> WrongWeight | None:
        """Report a weight that the port never reads, if its absence does harm.

        A loader may fold or rescale weights on purpose, and then most are absent and many harmlessly.
        """
        missing = set(self.walks[1])
        is_usual = any(
            not self.counts[0][use.name] and node not in missing for node, use in _uses(self.trails[1].nodes)
        )
        if is_usual and not all(self.matcher.matches(x) or x.is_copied for x in place.parents):
            return None
        if is_usual and not any(use.name == "" for use in self.difference.candidate.uses):
            return None
        unknown_readers = [
            x for x in self.trails[0].nodes for use in x.uses if use == WeightUse("", self.sizes[name])
        ]
        if reader := next((x for x in unknown_readers if x.name == place.name and x in self.walks[0]), None):
            sentence = (
                f"{name} is never loaded, or is changed on the way: the port has other values in its place"
            )
            return WrongWeight(name, sentence, reader, place)
        sentence = f"{name} is never used by the port"
        if unknown_readers:
            sentence += ", or never loaded"
        return WrongWeight(name, sentence, self.difference.candidate, place)

    def find_swap(self) -> WrongWeight | None:
        """Find two swapped weights that read one value, as a gate and its input do.

        Both results then match something in the reference.
        """
        upstream = [_upstream_weights(trail) for trail in self.trails]
        firsts = []
        for side in (0, 1):
            others = {upstream[1 - side][node] for node in self.walks[1 - side] if not node.is_exact}
            own = (x for x in self.walks[side] if not x.is_exact and upstream[side][x] not in others)
            firsts.append(next(own, None))
        ours, theirs = firsts
        if ours is None or theirs is None or ours.position > self._first_use_position():
            return None
        return self._describe_swap(upstream[1][theirs], upstream[0][ours], "are swapped", ours, theirs)

    def _first_use_position(self) -> float:
        return min((node.position for node, _ in self.ours.values()), default=np.inf)

    def find_transposed_product(self) -> WrongWeight | None:
        """Find swapped queries and keys, which leave every score right but transposed."""
        roots = [x for x in self.walks[0] if x.position <= self._first_use_position()]
        node = next(
            (parent for root in roots for parent in root.parents if self._is_transposed(parent)), None
        )
        earlier = walk_back([node], lambda x: x.var.size == node.var.size) if node else []
        product = next((x for x in reversed(earlier) if x.name == "dot_general" and not x.uses), None)
        if node is None or product is None:
            return None
        upstream = _upstream_weights(self.trails[0])
        one, other = (upstream[x] for x in product.parents)
        how = "are swapped, or the product of their results is transposed"
        theirs = self.matcher.matches(node)[0]
        if one and one == other:  # Both come from one fused matrix.
            before = walk_back([product], lambda _: True)[::-1]
            if name := next((use.name for x, use in _uses(before) if x.name == "dot_general"), None):
                return WrongWeight(name, f"{name} has two parts that {how}", product, theirs)
        return self._describe_swap(one, other, how, product, theirs)

    def _is_transposed(self, node: Node) -> bool:
        matches = self.matcher.matches(node)
        if node.value is None or node.value.ndim < 2 or node.is_copied or not matches:
            return False
        transposed = fingerprint_of(node.value.swapaxes(-1, -2), 0.0, (), 1.0, False)
        like = [x for x in matches if x.var.shape[-2:] == node.var.shape[-2:] and not x.is_copied]
        is_square = node.var.shape[-1] == node.var.shape[-2]
        return (
            is_square
            and not self.matcher.in_place(node)
            and any(transposed.has_same_order(x.fingerprint) for x in like)
        )

    def _describe_swap(
        self, wanted: frozenset[str], found: frozenset[str], how: str, ours: Node, theirs: Node
    ) -> WrongWeight | None:
        sides = [
            sorted(x, key=lambda name: (-self.sizes[name], name)) for x in (wanted - found, found - wanted)
        ]
        if not all(sides) or self.sizes[sides[0][0]] != self.sizes[sides[1][0]]:
            return None
        return WrongWeight(sides[0][0], f"{sides[0][0]} and {sides[1][0]} {how}", ours, theirs)


def _uses(nodes: Sequence[Node]) -> Iterator[tuple[Node, WeightUse]]:
    return ((node, use) for node in nodes for use in node.uses if use.name)


def _has_data(node: Node) -> bool:
    return not all(parent.is_copied for parent in node.parents)


def _first_uses(walk: list[Node]) -> dict[str, tuple[Node, WeightUse]]:
    """Return the weights that these values read before any of them has read another."""
    later: set[Node] = set()
    found: dict[str, tuple[Node, WeightUse]] = {}
    for node in walk:
        is_first = later.isdisjoint(node.parents)
        if is_first:
            found = {use.name: (node, use) for _, use in _uses([node])} | found
        if not is_first or any(use.name for use in node.uses):
            later.add(node)
    return dict(sorted(found.items(), key=lambda item: item[1][0].position))


def _upstream_weights(trail: Trail) -> Mapping[Node, frozenset[str]]:
    """Return, for each value, all the weights that went into it."""
    upstream: dict[Node, frozenset[str]] = {}
    for node in trail.nodes:
        sets = sorted((upstream[parent] for parent in node.parents), key=len) or [frozenset()]
        more = {use.name for _, use in _uses([node])}.union(*sets[:-1])
        upstream[node] = sets[-1] if more <= sets[-1] else sets[-1] | more
    return upstream


def _without_numbers(name: str) -> str:
    return re.sub(r"\b\d+\b", "", name)
