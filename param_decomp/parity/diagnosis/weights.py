"""Weights that are loaded wrongly: the edits that would mend one, and what their hashes show.

A loader has run before the check, so its slips are in the values of the program's inputs.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs.program import Program, Var
from .changes import Change, Edit, Rank
from .frontier import Frontier
from .nodes import Node
from .trail import Trail
from .uses import WeightUse

# A weight is exchanged with this many others of its shape, the nearest in the tree.
_OTHERS = 12

Layout = Callable[[np.ndarray], np.ndarray]
Part = tuple[Var, int | None]
"""An input, or one row of an input in which layers are stacked."""


class WeightFact(NamedTuple):
    """What the hashes show of one of the checkpoint's weights, and the candidate's value that it is about."""

    name: str
    sentence: str
    node: Node | None
    is_unread: bool = False


def weight_slips(
    reader: Node, program: Program, trail: Trail, name: Callable[[Var], str], unread: Mapping[str, np.ndarray]
) -> Iterator[Change]:
    """Yield other values for the inputs that an operation reads: transposed, or exchanged with another.

    The other may be one of the checkpoint's weights that are `unread`.
    """
    values = dict(zip(program.block.inputs, program.inputs, strict=True))

    def value_of(part: Part) -> np.ndarray:
        return np.asarray(values[part[0]])[... if part[1] is None else part[1]]

    def checkpoints_name(part: Part) -> str | None:
        return next((match.name for match in trail.catalogue.find(value_of(part))), None)

    def change(
        words: str, sources: dict[Part, Part], function: Layout = np.asarray, weight: str | None = None
    ) -> Change:
        """Give each part the value of its source, passed through a function."""

        def make(_: object) -> Edit:
            inputs = {var: np.array(values[var]) for var, _ in sources}
            for (var, row), source in sources.items():
                inputs[var][... if row is None else row] = function(value_of(source))
            return Edit({}, inputs)

        def describe() -> tuple[str, str | None]:
            parts = next(iter(sources.items()))
            names = [checkpoints_name(x) or name(x[0]) + ("" if x[1] is None else f"[{x[1]}]") for x in parts]
            return words.format(*names, weight=weight), weight or checkpoints_name(parts[0])

        assert reader.op is not None
        rank = Rank.OPERAND if function is np.asarray else Rank.LAYOUT
        return Change("", rank, reader.op, make, describe=describe)

    for var, row in (part for x in reader.parents if x.is_copied for part in _parts_behind(x, values)):
        for part in dict.fromkeys([(var, row), (var, None)]):
            is_stack = part[1] is None and row is not None
            for how, function in _layouts(var.shape[row is not None :]):
                yield change(
                    "{} " + how, {part: part}, functools.partial(_by_row, function) if is_stack else function
                )
            for other in _others_like(part, list(values)):
                yield change("{} and {} swapped", {part: other, other: part})
                yield change("{1} for {0}", {part: other})
            for weight, value in unread.items():
                for layout in (value, value.T)[: value.ndim] if value.size == value_of(part).size else ():
                    words = "the checkpoint's {weight} loaded in the place of {0}"
                    yield change(words, {part: part}, functools.partial(_replaced, layout), weight)


def _replaced(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return new.reshape(old.shape)


def _by_row(function: Layout, stack: np.ndarray) -> np.ndarray:
    return np.stack([function(row) for row in stack])


def _parts_behind(node: Node, values: dict[Var, Any]) -> list[Part]:
    """Follow a value back through moves to an input, and to the rows of it that may have been taken."""
    chain = [node]
    while chain[-1].parents:
        chain.append(chain[-1].parents[0])
    var = chain[-1].var
    if var not in values or not is_inexact(var.dtype) or var.size < 2:
        return []
    taken = next((x.value for x in reversed(chain) if x.var.size != var.size), None)
    if taken is None or taken.size * var.shape[0] != var.size:
        return [(var, None)]
    rows = np.asarray(values[var]).reshape(var.shape[0], -1)
    equal = [(var, i) for i, row in enumerate(rows) if np.array_equal(row, taken.reshape(-1))]
    return [*equal[:_OTHERS]] or [(var, None)]


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[str, Layout]]:
    """Yield the ways in which a loader may have laid out a weight otherwise, in the same shape."""
    for i, j in itertools.combinations(range(len(shape)), 2) if len(shape) > 2 else ():
        if shape[i] == shape[j] > 1:
            yield f"transposed on axes {i} and {j}", functools.partial(np.swapaxes, axis1=i, axis2=j)
    size = math.prod(shape)
    for rows in sorted({math.prod(shape[:split]) for split in range(1, len(shape))} - {1, size}):
        if rows * rows == size:
            yield "transposed", functools.partial(_transposed, rows)
        else:
            yield "transposed and not reshaped", functools.partial(_transposed, size // rows)
            yield "reshaped and not transposed", functools.partial(_transposed, rows)


def _transposed(rows: int, weight: np.ndarray) -> np.ndarray:
    return weight.reshape(rows, -1).T.reshape(weight.shape)


def _others_like(part: Part, inputs: list[Var]) -> list[Part]:
    var, row = part
    alike = [x for x in inputs if (x.shape, x.dtype) == (var.shape, var.dtype)]
    place = alike.index(var)
    others: list[Part] = [(x, row) for x in sorted(alike, key=lambda x: abs(alike.index(x) - place))[1:]]
    rows = (
        []
        if row is None
        else sorted(range(var.shape[0]), key=lambda i: (i != var.shape[0] - 1 - row, abs(i - row)))
    )
    return [*others[:_OTHERS], *[(var, i) for i in rows if i != row][:_OTHERS]]


def weight_fact(ours: Sequence[Node], theirs: Sequence[Node], frontier: Frontier) -> WeightFact | None:
    """Compare the weights that the two runs read between their last agreement and their first difference."""
    trails = frontier.candidate, frontier.reference
    counts = [collections.Counter(use.name for _, use in _uses(trail.nodes)) for trail in trails]
    if not counts[0]:
        return None
    read = {use.name: (node, use) for node, use in _uses(ours)}
    wanted = {use.name: (node, use) for node, use in _uses(theirs)}
    sizes = {name: hashes.size for name, hashes in trails[1].catalogue.hashes.items()}
    for name, (reader, use) in wanted.items():
        if name in read:
            node, own = read[name]
            if own.is_broken_up and use.roles:
                return WeightFact(
                    name, f"the candidate has the values of {name}, but none of its rows or columns", node
                )
            if any(use.roles.get(axis, role) != role for axis, role in own.roles.items()):
                return WeightFact(name, f"the weight {name} is used transposed", node)
        elif not counts[0][name]:
            # A weight that stands in for it is unknown, or is read more often than the reference reads it.
            spare = (
                x
                for x, other in ((x, u) for x in ours for u in x.uses)
                if other.size == sizes[name]
                and (not other.name or counts[0][other.name] > counts[1][other.name])
            )
            stand_in = next(spare, None)
            before = (
                x
                for parent in reader.parents
                if not parent.is_copied
                for x in frontier.matcher.matches(parent)
            )
            sentence = f"the reference reads {name} there, and the candidate never reads its values"
            if other := stand_in and next((x.name for x in stand_in.uses if x.name), None):
                sentence += f", but those of {other}"
            return WeightFact(name, sentence, stand_in or next(before, None), is_unread=True)
    return None


def _uses(nodes: Sequence[Node]) -> Iterator[tuple[Node, WeightUse]]:
    return ((node, use) for node in nodes for use in node.uses if use.name)
