"""Faults that move the right values to the wrong places, as when heads are split or merged along other axes.

Fingerprints ignore layout, so such a fault shows only at the first operation that combines the values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..engine.rules.table import is_exact_or_cast
from ..programs.moves import CASTS
from .fingerprints import fingerprint_of, relative_error
from .matches import Matcher
from .search import NEAR
from .trail import Budget, Node

_Pairing = tuple[tuple[int, int, bool], ...]
"""Axes of two operands that go together in a product, and whether it sums along each."""


class LayoutFault(NamedTuple):
    """The `moves` that led to an operation's operands, and the one at fault if that can be told."""

    moves: list[Node]
    culprit: Node | None
    counterpart: Node  # The reference's operation.


def find_layout_fault(
    node: Node, missing: Sequence[Node], matcher: Matcher, budget: Budget
) -> LayoutFault | None:
    """Return the moves that may have misplaced a wrong value's operands.

    Return None unless the reference does the same to the same values, in some layout, with another result.
    """
    if node.op is None or node.is_exact:
        return None
    chains = [_chain_of_moves(parent) for parent in node.parents]
    known = [{match for step in chain for match in matcher.matches(step)} for chain in chains]
    counterparts = [other for other in missing if other.name == node.name and _reads(other, known)]
    if not counterparts or any(_is_like(node, other) for other in counterparts):
        return None
    # An einsum transposes its own operands, and a weight's axes are judged by their roles.
    chains = [
        [x for x in chain[:-1] if not x.is_copied and _is_from_another_expression(x, node)]
        for chain in chains
    ]
    moves = [x for chain in sorted(chains, key=len, reverse=True) for x in reversed(chain)]
    if not moves:
        return None
    no_axes_fit = node.name == "dot_general" and not _some_axes_fit(node, counterparts, budget)
    return LayoutFault(moves, next(filter(_regroups, moves), None) if no_axes_fit else None, counterparts[0])


def _chain_of_moves(node: Node) -> list[Node]:
    """Return a value and those from which it was only moved, cast or repeated, back to the computed one."""
    chain = [node]
    while len(set(node.parents)) == 1 and node.op and is_exact_or_cast(node.op):
        chain.append(node := node.parents[0])
    return chain


def _reads(theirs: Node, known: list[set[Node]]) -> bool:
    """Return whether an operation of the reference has these values as its operands, in either order."""
    chains = [_chain_of_moves(parent) for parent in theirs.parents]
    return len(chains) == len(known) and any(
        not any(map(set.isdisjoint, known, order)) for order in (chains, chains[::-1])
    )


def _is_like(ours: Node, theirs: Node) -> bool:
    is_comparable = ours.fingerprint.family == theirs.fingerprint.family
    return is_comparable and bool(relative_error(ours.fingerprint, theirs.fingerprint.bins) < NEAR)


def _is_from_another_expression(move: Node, reader: Node) -> bool:
    if move.name in CASTS or not (move.op and move.op.source and reader.op):
        return False
    own = reader.op.source
    return own is None or (move.op.source, move.op.source.offset) != (own, own.offset)


def _regroups(move: Node) -> bool:
    """Return whether a move splits, merges or repeats axes. The reader's axes can make up for any other."""
    before, after = (sorted(n for n in x.var.shape if n > 1) for x in (move.parents[0], move))
    return before != after


def _some_axes_fit(product: Node, counterparts: Sequence[Node], budget: Budget) -> bool:
    """Return whether the operands give the reference's result along some axes, or that cannot be tried."""
    a, b = (parent.value for parent in product.parents)
    if a is None or b is None:
        return True
    dtype = np.result_type(np.float32, *(x.dtype for x in (a, b) if x.dtype.kind in "fc"))
    a, b = a.squeeze().astype(dtype), b.squeeze().astype(dtype)
    sizes, is_reproduced = {x.var.size for x in (product, *counterparts)}, False
    for pairing in _pairings(a.shape, b.shape):
        if (
            a.size * b.size // math.prod(a.shape[i] ** (1 + is_summed) for i, _, is_summed in pairing)
            in sizes
        ):
            budget.spend()
            fingerprint = fingerprint_of(_product(a, b, pairing), 0.0, (), 1.0, False)
            near = [
                x.fingerprint for x in (product, *counterparts) if x.fingerprint.family == fingerprint.family
            ]
            near = [x for x in near if relative_error(fingerprint, x.bins) < NEAR]
            if any(x is not product.fingerprint for x in near):
                return True
            is_reproduced |= bool(near)
    return not is_reproduced  # A `where=` mask has changed the kept operands.


def _pairings(left: Sequence[int], right: Sequence[int], chosen: _Pairing = ()) -> Iterator[_Pairing]:
    """Yield every way to pair axes of equal length in two shapes."""
    yield chosen
    taken = {j for _, j, _ in chosen}
    for i in range(chosen[-1][0] + 1 if chosen else 0, len(left)):
        for j in (j for j, size in enumerate(right) if size == left[i] and j not in taken):
            for is_summed in (True, False):
                yield from _pairings(left, right, (*chosen, (i, j, is_summed)))


def _product(a: np.ndarray, b: np.ndarray, pairing: _Pairing) -> np.ndarray:
    left, shared = list(range(a.ndim)), {j: i for i, j, _ in pairing}
    right = [shared.get(j, a.ndim + j) for j in range(b.ndim)]
    kept = sorted({*left, *right} - {i for i, _, is_summed in pairing if is_summed})
    return np.asarray(np.einsum(a, left, b, right, kept, optimize=True))
