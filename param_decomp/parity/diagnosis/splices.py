"""Finding the first value that is wrong, and not merely written another way.

Put one of the reference's values in the place of one of the candidate's. If the candidate then goes on to
compute what the reference does, the two stand for each other, and the fault lies before that place.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs import moves
from .experiments import Laboratory, Stop
from .frontier import Frontier, Parting
from .nodes import Node, descendants, walk_back

# This many values on each side are tried. A harmless rewrite rejoins the reference in fewer.
_FIRST_VALUES = 40
# Each is tried in this many layouts at most.
_LAYOUTS = 4
# A splice is given up if it changes this many values, and none becomes the reference's.
_PATIENCE = 12
# Splices may take this share of what a diagnosis is allowed.
_SHARE = 0.3


def find_parting(laboratory: Laboratory, frontier: Frontier) -> Parting | None:
    """Return the candidate's earliest value that a near miss or a splice shows to be wrong."""
    ours, theirs = (_with_operands(frontier, nodes) for nodes in (frontier.wrong, frontier.missing))
    limit = laboratory.budget.work + _SHARE * laboratory.budget.allowance
    near = next(filter(None, map(frontier.near_miss, frontier.wrong)), None)
    proofs: dict[Node, frozenset[Node]] = {}
    for node in ours:
        if (near and node.position >= near.ours.position) or laboratory.budget.work > limit:
            break
        for other in (x for x in theirs if _could_stand_for(node, x, frontier)):
            proofs[other] = proofs.get(other) or _mixtures_of(other, frontier)
            if _rejoins(laboratory, frontier, node, other, proofs[other]):
                return Parting(node, other)
    return near and frontier.step_back(near)


def _with_operands(frontier: Frontier, nodes: list[Node]) -> list[Node]:
    """List a run's first wrong values and their operands, which may be right values in the wrong place."""
    first = frontier.first_values(nodes, _FIRST_VALUES)
    operands = [x for node in first for x in node.parents]
    # An operand is tried in each of its layouts, since the other run may have only one of them.
    laid_out = walk_back(operands, lambda x: x.name in moves.LAYOUT_CHANGES)
    found = {x for x in (*first, *operands, *laid_out) if x.var.size > 1}
    return sorted((x for x in found if isinstance(x.value, np.ndarray)), key=lambda node: node.position)


def _could_stand_for(ours: Node, theirs: Node, frontier: Frontier) -> bool:
    if ours.value.size != theirs.value.size or is_inexact(ours.var.dtype) != is_inexact(theirs.var.dtype):
        return False
    return ours.is_copied == theirs.is_copied or not is_inexact(ours.var.dtype) or frontier.is_wrong(theirs)


def _mixtures_of(node: Node, frontier: Frontier) -> frozenset[Node]:
    """Return the reference's missing values that combine this one with another array, and its outputs.

    Any array at all goes through a square or a sum as it does in the reference. Only the right one meets
    the right weights.
    """
    later, mixed = set(descendants(node, frontier.missing)), set[Node]()
    for x in (x for x in frontier.missing if x in later and x is not node):
        is_mixing = x.is_computed and any(
            p not in later and p.fingerprint.is_varied and p.var.size > 1 for p in x.parents
        )
        if is_mixing or not mixed.isdisjoint(x.parents):
            mixed.add(x)
    worked = set[Node]()
    for x in (x for x in frontier.missing if x in later and x is not node):
        worked.update([x] if x.is_computed or not worked.isdisjoint(x.parents) else [])
    return frozenset(mixed | (worked & {*frontier.reference.outputs.values()}))


def _rejoins(
    laboratory: Laboratory, frontier: Frontier, ours: Node, theirs: Node, proofs: frozenset[Node]
) -> bool:
    for layout in itertools.islice(_layouts(theirs.value, ours.value.shape), _LAYOUTS) if proofs else ():
        value = layout.astype(ours.value.dtype)
        if not np.allclose(value, ours.value, rtol=1e-6, atol=theirs.fingerprint.peak_noise, equal_nan=True):
            stop = Stop(patience=_PATIENCE, enough=proofs)
            outcome = laboratory.run(laboratory.program, stop, {ours: value})
            # The next trip's value would rejoin the reference too, but spoil what agreed in this one.
            if not proofs.isdisjoint(outcome.gained) and outcome.disturbed <= (ours in frontier.settled):
                return True
    return False


def _layouts(value: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield an array in another shape: by moving its axes where that gives the shape, or else as it lies."""
    value, wanted = value.squeeze(), tuple(n for n in shape if n > 1)
    if sorted(value.shape) != sorted(wanted):
        yield value.reshape(shape)
        return
    for order in itertools.permutations(range(value.ndim)):
        if tuple(value.shape[axis] for axis in order) == wanted:
            yield value.transpose(order).reshape(shape)
