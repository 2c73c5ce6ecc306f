"""Which of a checkpoint's weights each operation of a run reads, and what it does with their axes."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from ..comparison.marks import Catalogue, Find
from ..comparison.tolerances import is_inexact
from ..programs.moves import LAYOUT_CHANGES
from ..programs.program import Op, Var
from .fingerprints import Fingerprint

# The axes of a weight whose layout is not known.
_UNPLACED = {-1: -1}

_known: weakref.WeakKeyDictionary[Catalogue, dict[Hashable, list[Find]]] = weakref.WeakKeyDictionary()


class WeightUse(msgspec.Struct, frozen=True, array_like=True):
    """An operation reads a weight, or with no `name` an array of this `size` that is in no checkpoint.

    `roles` says of some of the weight's axes whether a product sums along it, keeps it, or slides over it.
    """

    name: str
    size: int
    roles: dict[int, str] = {}
    is_broken_up: bool = False


class Weighing:
    """Follows the weights through the operations of one run that only move them."""

    def __init__(self, catalogue: Catalogue, operands: set[Var]) -> None:
        """`operands` are the values that something computes with."""
        self._catalogue, self._operands = catalogue, operands
        self._finds: dict[Any, tuple[Var, list[Find]]] = {}

    def note_copy(
        self, node: Any, op: Op | None, var: Var, value: np.ndarray, parents: Sequence[Any], mark: Fingerprint
    ) -> bool:
        """Whether a value that is only moved from the inputs holds weights. The nodes serve as keys."""
        if not is_inexact(var.dtype) or var.size < 2:
            return False
        earlier = [find for parent in parents if parent in self._finds for find in self._finds[parent][1]]
        is_placed = not any(-1 in find.axes.values() for find in earlier)
        if op is not None and op.name == "transpose" and is_placed:
            order = op.params["permutation"]
            finds = [x._replace(axes={own: order.index(at) for own, at in x.axes.items()}) for x in earlier]
        elif op is not None and op.name in LAYOUT_CHANGES and var not in self._operands:
            finds = [find._replace(axes=_UNPLACED) for find in earlier]
        else:
            finds = self._looked_up(value, mark)
            # A few rows of a table are too few to be found. A row of a stack may be any array.
            size = sum(self._finds[parent][0].size for parent in parents if parent in self._finds)
            if not finds and len(earlier) == 1 and size < 2 * self._catalogue.marks[earlier[0].name].size:
                finds = [earlier[0]._replace(axes=_UNPLACED)]
        self._finds[node] = var, finds
        return bool(finds)

    def _looked_up(self, value: np.ndarray, mark: Fingerprint) -> list[Find]:
        """Both runs hold the largest tables in one layout, and those take longest to look up."""
        known, key = _known.setdefault(self._catalogue, {}), (value.shape, *mark.bins, *mark.order)
        if key not in known:
            known[key] = self._catalogue.find(value)
        return known[key]

    def uses(self, op: Op, parents: Sequence[Any]) -> tuple[WeightUse, ...]:
        """What an operation that computes reads."""
        uses = []
        for i, (var, finds) in ((i, self._finds[x]) for i, x in enumerate(parents) if x in self._finds):
            roles = _roles(op, i)
            for find in finds:
                marks = self._catalogue.marks[find.name]
                is_matrix = bool(roles) and not marks.is_vector
                own = {axis: roles[at] for axis, at in find.axes.items() if is_matrix and at in roles}
                uses.append(WeightUse(find.name, marks.size, own, is_matrix and not find.axes))
            uses += [] if finds else [WeightUse("", var.size)]
        return tuple(uses)


def _roles(op: Op, operand: int) -> dict[int, str]:
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][operand]
        return {axis: "summed" if axis in summed else "kept" for axis in range(len(op.inputs[operand].shape))}
    if op.name == "conv_general_dilated" and operand == 1:
        kept, summed, *window = op.params["dimension_numbers"].rhs_spec
        return {kept: "kept", summed: "summed"} | {axis: f"window {i}" for i, axis in enumerate(window)}
    return {}
