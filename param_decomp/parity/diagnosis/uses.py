"""Which of a checkpoint's weights each operation of a run reads, and what it does with their axes."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ..comparison.marks import Catalogue, Find
from ..comparison.tolerances import is_inexact
from ..programs.program import Op, Var

_REORDERING = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy")


class Use(msgspec.Struct, frozen=True, array_like=True):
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
        self, node: Any, op: Op | None, var: Var, value: np.ndarray, parents: Sequence[Any]
    ) -> bool:
        """Whether a value that is only moved from the inputs holds weights. The nodes serve as keys."""
        if not is_inexact(var.dtype) or var.size < 2:
            return False
        earlier = [find for parent in parents if parent in self._finds for find in self._finds[parent][1]]
        is_passing = op is not None and op.name in _REORDERING and var not in self._operands
        finds = [] if is_passing else self._catalogue.find(value)
        if not finds and (is_passing or len(earlier) == 1):
            # A few rows of a table are too few to be found, and their axes are no longer known.
            finds = [find._replace(axes={-1: -1}) for find in earlier]
        self._finds[node] = var, finds
        return bool(finds)

    def uses(self, op: Op, parents: Sequence[Any]) -> tuple[Use, ...]:
        """What an operation that computes reads."""
        uses = []
        for i, (var, finds) in ((i, self._finds[x]) for i, x in enumerate(parents) if x in self._finds):
            roles = _roles(op, i)
            for find in finds:
                marks = self._catalogue.marks[find.name]
                is_matrix = bool(roles) and max(marks.shape) < marks.size
                own = {axis: roles[at] for axis, at in find.axes.items() if is_matrix and at in roles}
                uses.append(Use(find.name, marks.size, own, is_matrix and not find.axes))
            uses += [] if finds else [Use("", var.size)]
        return tuple(uses)


def _roles(op: Op, operand: int) -> dict[int, str]:
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][operand]
        return {axis: "summed" if axis in summed else "kept" for axis in range(len(op.inputs[operand].shape))}
    if op.name == "conv_general_dilated" and operand == 1:
        kept, summed, *window = op.params["dimension_numbers"].rhs_spec
        return {kept: "kept", summed: "summed"} | {axis: f"window {i}" for i, axis in enumerate(window)}
    return {}
