"""A `Node`: one value of a run, with the values that it was made from."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..comparison.tolerances import is_inexact
from ..engine.rules.table import is_exact_or_cast
from ..engine.stepwise import Trip
from ..programs.program import Op, Var
from .fingerprints import Fingerprint
from .uses import WeightUse


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a run. Inputs and constants have no `op`."""

    op: Op | None
    var: Var
    parents: list["Node"]
    trips: tuple[Trip, ...]
    fingerprint: Fingerprint
    is_copied: bool  # It only moves inputs and constants, as a slice of the weights does.
    position: int  # In the order of the run.
    depth: int  # The length of the longest path to it from an input.
    uses: tuple[WeightUse, ...] = ()  # The weights that its operation reads.
    # While the budget has room: the value, and its elements as they are compared, without what masks hide.
    value: Any = None
    elements: np.ndarray | None = None

    @property
    def name(self) -> str:
        return self.op.name if self.op else "input"

    @property
    def is_computed(self) -> bool:
        """Whether arithmetic on floats made it. Any other value is given, moved, chosen or counted."""
        return self.op is not None and is_inexact(self.var.dtype) and not is_exact_or_cast(self.op)

    @property
    def is_backward(self) -> bool:
        return self.op is not None and self.op.is_backward


def walk_back(starts: Iterable[Node], through: Callable[[Node], bool]) -> list[Node]:
    """Return the results that `starts` reach by walking back while `through` holds, in run order."""
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        node = stack.pop()
        if node.op is not None and node not in found and through(node):
            found.add(node)
            stack += node.parents
    return sorted(found, key=lambda node: node.position)


def descendants(node: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return a value, and those of `nodes` that are computed from it."""
    reached = {node: None}
    for other in nodes:
        if any(parent in reached for parent in other.parents):
            reached[other] = None
    return list(reached)


def site_of(node: Node) -> tuple[object, ...]:
    """Return a key that is equal for the values that one piece of source makes, on any trip or layer."""
    source = node.op and node.op.source
    return source, source and source.offset, node.name, node.is_backward
