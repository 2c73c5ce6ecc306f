"""The `Frontier`: how far two runs agree, and the values beyond that which lead to the failure.

A harmless rewrite rejoins the reference, and a fault does not. So the fault is among the values that the
failing outputs reach without passing a result that both runs compute.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.rules.table import rule_of
from ..programs import moves
from .matches import MATCH, Matcher, sigmas
from .nodes import Node, site_of, walk_back
from .trail import Trail

# A value within this relative error of one of the reference's is the same quantity, gone wrong. It is five
# bfloat16 roundoffs, and unrelated arrays come out near 1.
_NEAR = 0.02
# Among thousands of values with this few elements, one is always near by chance.
_FEW = 4
_MOVES = moves.LAYOUT_CHANGES | moves.LABELS | moves.SELECTS | moves.JOINS | {"pad", "rev", "stack", "tile"}


class Parting(NamedTuple):
    """A value of the candidate that is shown to stand for one of the reference's, and to differ from it."""

    ours: Node
    theirs: Node


class Frontier:
    """`wrong` has the candidate's values on the way to the failure, and `missing` the reference's."""

    def __init__(self, candidate: Trail, reference: Trail, failing: Sequence[Path]) -> None:
        self.candidate, self.reference, self.matcher = candidate, reference, Matcher(candidate, reference)
        self.wrong, self.missing = (self._walk(trail, failing) for trail in (candidate, reference))
        self.unmatched = [node for node in self.missing if not self.matcher.agrees(node)]

    def _walk(self, trail: Trail, failing: Sequence[Path]) -> list[Node]:
        if trail.outputs:
            ends = [trail.outputs[path] for path in failing]
        else:
            read = {parent for node in trail.nodes for parent in node.parents}
            ends = [node for node in trail.nodes if node not in read]
        return walk_back(ends, lambda node: not self.is_settled(node))

    def is_settled(self, node: Node) -> bool:
        """Return whether a value vouches for all that went into it.

        One that is only moved or chosen does not, since it matches in any layout, and nor does a constant.
        """
        return node.is_computed and node.fingerprint.is_varied and self.matcher.agrees(node)

    @functools.cached_property
    def settled(self) -> set[Node]:
        return set(filter(self.is_settled, self.candidate.nodes))

    def is_onset(self, node: Node) -> bool:
        """Return whether a value is wrong though all that it reads is right, or right but for a factor."""
        return node in self._onsets

    @functools.cached_property
    def _onsets(self) -> set[Node]:
        onsets, tainted = set[Node](), set[Node]()
        for node in (*self.wrong, *self.missing):
            is_new = self.is_wrong(node) and node.fingerprint.is_varied and not self.matcher.is_multiple(node)
            if not tainted.isdisjoint(node.parents) and not self.matcher.agrees(node):
                tainted.add(node)
            elif is_new:
                onsets.add(node)
                # A table or a mask may differ in form alone, so what it is applied to can be an onset too.
                tainted.update([node] if node in self.data else [])
        return onsets

    @functools.cached_property
    def data(self) -> set[Node]:
        """Return the values that come from floats which both runs are given. Others are masks and tables."""
        found = set[Node]()
        for node in (*self.candidate.nodes, *self.reference.nodes):
            is_given = (
                node.op is None
                and is_inexact(node.var.dtype)
                and node.var.size > 1
                and node.fingerprint.is_varied
            )
            if (is_given and self.matcher.agrees(node)) or not found.isdisjoint(node.parents):
                found.add(node)
        return found

    def is_wrong(self, node: Node) -> bool:
        """Return whether a value is new: the other run lacks it, and it is more than a part of an operand."""
        return node.op is not None and not self.matcher.agrees(node) and node not in self._only_moved

    @functools.cached_property
    def _only_moved(self) -> set[Node]:
        moved: set[Node] = set()
        for node in (*self.wrong, *self.missing):
            is_right = all(x in moved or x.op is None or self.matcher.agrees(x) for x in node.parents)
            if is_right and node.op and (node.op.bodies or node.name in _MOVES):
                moved.add(node)
        return moved

    def first_values(self, nodes: Sequence[Node], count: int) -> list[Node]:
        """Return the values of `wrong` or `missing` that lie the fewest wrong steps beyond agreement.

        Of those that lie as few, the deepest in the program come first: tables and masks are shallow, and
        often differ in form alone.
        """
        steps: dict[Node, int] = {}
        for node in nodes:
            steps[node] = self.is_wrong(node) + max((steps.get(x, 0) for x in node.parents), default=0)
        found = filter(self.is_wrong, nodes)
        return sorted(found, key=lambda x: (site_of(x) in self.cleared, steps[x], -x.depth))[:count]

    @functools.cached_property
    def cleared(self) -> set[object]:
        """Return the sources whose values match nothing and yet rejoin the other run, as in another layer."""
        beyond = {*self.wrong, *self.missing}
        nodes = (*self.candidate.nodes, *self.reference.nodes)
        rejoined = (x for node in nodes if node not in beyond and self.is_settled(node) for x in node.parents)
        return set(
            map(site_of, walk_back(rejoined, lambda x: x not in beyond and not self.matcher.agrees(x)))
        )

    def near_miss(self, node: Node) -> Parting | None:
        """Pair a wrong value with one that the candidate lacks, if the two are too alike for chance."""
        nearest = self.matcher.nearest(node) if self.is_wrong(node) else None
        if nearest is None or nearest.sigmas <= MATCH or self.matcher.agrees(nearest.node):
            return None
        is_few = node.var.size <= _FEW and nearest.node.name != node.name
        return Parting(node, nearest.node) if nearest.error < (_NEAR / 100 if is_few else _NEAR) else None

    def reads_new_table(self, node: Node) -> bool:
        """Return whether an operation is given an array of varied values that the other run does not have."""
        given = (x for x in node.parents if x.op is None and x.var.size > 1 and x.fingerprint.is_varied)
        return not all(map(self.matcher.agrees, given))

    def has_counterpart(self, node: Node) -> bool:
        """Return whether the reference does the same to a right operand, so that the other one differs."""
        same = {
            x
            for parent in _before_moves(node)
            if parent in self.settled
            for x in self.matcher.matches(parent)
        }
        readers = (x for x in self.unmatched if x.name == node.name and x.var.size == node.var.size)
        return any(not same.isdisjoint(_before_moves(x)) for x in readers)

    def step_back(self, parting: Parting) -> Parting:
        """Go back through both runs while they do the same operation, to the first operands that differ."""
        while True:
            ours, theirs = parting
            if ours.op is None or ours.name != theirs.name or len(ours.parents) != len(theirs.parents):
                return parting
            orders = [theirs.parents, theirs.parents[::-1]][: 1 + rule_of(ours.op).commutes]
            options = ([Parting(*pair) for pair in zip(ours.parents, x, strict=True)] for x in orders)
            pairs = min(([x for x in option if sigmas(*x) > MATCH] for option in options), key=len)
            pairs = [x for x in pairs if self.is_wrong(x.ours) and x.ours.var.size == x.theirs.var.size]
            if len(pairs) != 1:
                return parting
            parting = pairs[0]

    def stretch(self, last: Node) -> list[Node]:
        """Return a value and those beyond agreement that lead to it, nearest first."""
        beyond, found, queue = {*self.wrong, *self.missing}, {last: None}, collections.deque([last])
        while queue:
            for parent in queue.popleft().parents:
                if parent in beyond and parent not in found:
                    found[parent] = None
                    queue.append(parent)
        return list(found)

    def last_agreed(self, nodes: Iterable[Node]) -> list[Node]:
        """Return the settled values that these are made from, latest first."""
        settled = {x for node in nodes for x in node.parents if self.is_settled(x)}
        return sorted(settled, key=lambda node: -node.position)

    def readers(self, node: Node) -> list[Node]:
        """Return the candidate's values on the way to the failure that are made from this one."""
        return [other for other in self.wrong if node in other.parents]


def _before_moves(node: Node) -> list[Node]:
    """Return the operands of a value as they were before their layouts were changed."""
    moved = walk_back(node.parents, lambda x: x.name in moves.LAYOUT_CHANGES)
    return [parent for x in (node, *moved) for parent in x.parents]
