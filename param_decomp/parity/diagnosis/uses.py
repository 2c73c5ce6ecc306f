"""Which of a checkpoint's weights each operation of a run reads, and what it does with their axes."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.weight_hashes import Catalogue, WeightMatch
from ..programs.moves import LAYOUT_CHANGES
from ..programs.program import Op, Var
from .fingerprints import Fingerprint

# The axes of a weight whose layout is not known.
_UNKNOWN_AXES = {-1: -1}

_lookups: weakref.WeakKeyDictionary[Catalogue, dict[Hashable, list[WeightMatch]]] = (
    weakref.WeakKeyDictionary()
)


class WeightUse(msgspec.Struct, frozen=True, array_like=True):
    """An operation reads a weight, or with no `name` an array of this `size` that is in no checkpoint.

    `roles` says of some of the weight's axes whether a product sums along it, keeps it, or slides over it.
    """

    name: str
    size: int
    roles: dict[int, str] = {}
    is_broken_up: bool = False


class WeightTracker:
    """Follows the weights through the operations of one run that only move them."""

    def __init__(self, catalogue: Catalogue, operands: set[Var]) -> None:
        """Start a run, whose `operands` are the values that something computes with."""
        self._catalogue, self._operands = catalogue, operands
        self._matches: dict[Any, tuple[Var, list[WeightMatch]]] = {}

    def note_copy(
        self,
        node: Any,
        op: Op | None,
        var: Var,
        value: np.ndarray,
        parents: Sequence[Any],
        fingerprint: Fingerprint,
    ) -> None:
        """Record a value that is only moved from the inputs.

        `node` and `parents` serve only as keys.
        """
        if not is_inexact(var.dtype) or var.size < 2:
            return
        earlier = [
            match for parent in parents if parent in self._matches for match in self._matches[parent][1]
        ]
        has_known_axes = not any(-1 in match.axes.values() for match in earlier)
        if op is not None and op.name == "transpose" and has_known_axes:
            order = op.params["permutation"]
            matches = [x._replace(axes={own: order.index(at) for own, at in x.axes.items()}) for x in earlier]
        elif op is not None and op.name in LAYOUT_CHANGES and var not in self._operands:
            matches = [match._replace(axes=_UNKNOWN_AXES) for match in earlier]
        else:
            matches = self._look_up(value, fingerprint)
            # A few rows of a table are too few to be found. A row of a stack may be any array.
            size = sum(self._matches[parent][0].size for parent in parents if parent in self._matches)
            if not matches and len(earlier) == 1 and size < 2 * self._catalogue.hashes[earlier[0].name].size:
                matches = [earlier[0]._replace(axes=_UNKNOWN_AXES)]
        self._matches[node] = var, matches

    def _look_up(self, value: np.ndarray, fingerprint: Fingerprint) -> list[WeightMatch]:
        """Look an array up once for both runs, which hold the largest and slowest tables in one layout."""
        known = _lookups.setdefault(self._catalogue, {})
        key = value.shape, *fingerprint.bins, *fingerprint.order
        if key not in known:
            known[key] = self._catalogue.find(value)
        return known[key]

    def uses(self, op: Op, parents: Sequence[Any]) -> tuple[WeightUse, ...]:
        """Return the weights that a computing operation reads."""
        uses = []
        for i, (var, matches) in ((i, self._matches[x]) for i, x in enumerate(parents) if x in self._matches):
            roles = _roles(op, i)
            for match in matches:
                hashes = self._catalogue.hashes[match.name]
                is_matrix = bool(roles) and not hashes.is_vector
                own = {axis: roles[at] for axis, at in match.axes.items() if is_matrix and at in roles}
                uses.append(WeightUse(match.name, hashes.size, own, is_matrix and not match.axes))
            if not matches:
                uses.append(WeightUse("", var.size))
        return tuple(uses)


def _roles(op: Op, operand: int) -> dict[int, str]:
    """Return what a product or a convolution does with each axis of one operand."""
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][operand]
        return {axis: "summed" if axis in summed else "kept" for axis in range(len(op.inputs[operand].shape))}
    if op.name == "conv_general_dilated" and operand == 1:
        kept, summed, *window = op.params["dimension_numbers"].rhs_spec
        return {kept: "kept", summed: "summed"} | {axis: f"window {i}" for i, axis in enumerate(window)}
    return {}
