"""A layer that is called in the place of another, as when keys are projected with the weights for values."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.weight_hashes import Catalogue
from ..programs.program import Program, Var
from .changes import Change, Edit, Rank, reading
from .expressions import Expression, Expressions


class Layers:
    """Knows a program's inputs by their names in a PyTorch reference's `checkpoint`."""

    def __init__(self, program: Program, checkpoint: Mapping[str, np.ndarray], catalogue: Catalogue) -> None:
        self._values = dict(zip(program.block.inputs, program.inputs, strict=True))
        self._checkpoint, self._catalogue = checkpoint, catalogue
        self._name_of = functools.cache(self._look_up)

    def slips_in(self, call: Expression, expressions: Expressions, unread: Sequence[str]) -> Iterator[Change]:
        """Yield a call with the weights of a layer that is `unread`, if another call reads its own too."""
        own = set(call.ops)
        shared = (x for x in self._weights(call) if not own.issuperset(expressions.readers[x]))
        names = filter(None, map(self._name_of, shared if unread else ()))
        for renaming in dict.fromkeys(
            filter(None, itertools.starmap(_renaming, itertools.product(names, unread)))
        ):
            _, old, new = renaming
            make = functools.partial(self._renamed, *renaming)
            yield Change(f"the weights of `{new}` for those of `{old}`", Rank.OPERATION, call.ops[0], make)

    def _weights(self, call: Expression) -> list[Var]:
        return [x for x in call.operands if x in self._values and is_inexact(x.dtype)]

    def _look_up(self, var: Var) -> str | None:
        matches = self._catalogue.find(np.asarray(self._values[var]))
        return next((x.name for x in matches if self._checkpoint[x.name].size == var.size), None)

    def _renamed(self, place: int, old: str, new: str, call: Expression) -> Edit:
        """Give a call the weights whose names have another part at one place, each laid out like its own."""
        names, inputs = {}, {}
        for var in self._weights(call):
            parts = (self._name_of(var) or "").split(".")
            if parts[place : place + 1] != [old]:
                continue
            own = self._checkpoint[".".join(parts)]
            other = self._checkpoint[".".join([*parts[:place], new, *parts[place + 1 :]])]
            orders = itertools.permutations(range(own.ndim))
            value = np.asarray(self._values[var])
            order = next(x for x in orders if np.array_equal(own.transpose(x).reshape(var.shape), value))
            names[var] = Var(var.dtype, var.shape, var.type)
            inputs[names[var]] = other.transpose(order).reshape(var.shape).astype(value.dtype)
        return Edit({op: [reading(op, names)] for op in call.ops if names.keys() & op.inputs}, inputs)


def _renaming(old: str, new: str) -> tuple[int, str, str] | None:
    """Return the one part in which the paths of two layers' weights differ, if there is only one."""
    ours, theirs = old.split("."), new.split(".")
    if len(ours) != len(theirs) or ours[-1] != theirs[-1]:
        return None
    differing = [(i, x, y) for i, (x, y) in enumerate(zip(ours, theirs, strict=True)) if x != y]
    return differing[0] if len(differing) == 1 else None
