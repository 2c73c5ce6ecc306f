"""Relations between the given arguments, such as a lower bound and an upper one, which a search must keep."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..comparison.trees import Path
from .arguments import Argument, Arguments, Role

# Fewer entries than this are often all in order by chance. Then only names tell that they are bounds.
_FEWEST_ORDERED = 6
_BOUND_NAME = re.compile(r"(\b|_)(lo|low|lower|min|hi|high|upper|max|start|starts|end|ends)(\b|_)")


class Relation(NamedTuple):
    """`test` takes the arguments' values in float64."""

    arguments: tuple[Argument, ...]
    test: Callable[..., bool]

    def holds(self, changed: Mapping[Path, np.ndarray]) -> bool:
        return self.test(*(changed.get(x.path, x.values).astype(np.float64) for x in self.arguments))


def relations_of(arguments: Arguments) -> list[Relation]:
    """Find the relations between arguments that are single leaves. A tree of weights has too many pairs."""
    whole = [x for x in arguments.values() if len(x.path) == 1 and x.role is not Role.MASK]
    return [x for x in _possible_relations(whole) if x.holds({})]


def _possible_relations(arguments: list[Argument]) -> Iterator[Relation]:
    for a, b in itertools.permutations(arguments, 2):
        are_many = a.values.size >= _FEWEST_ORDERED and not (a.is_constant or b.is_constant)
        are_bounds = _BOUND_NAME.search(a.name) and _BOUND_NAME.search(b.name)
        if a.values.shape == b.values.shape and a.role is b.role and (are_many or are_bounds):
            yield Relation((a, b), _is_below)
    floats = [x for x in arguments if x.role is Role.FLOATS]
    for diagonal in floats:
        *batch, length = diagonal.values.shape
        if bands := [x for x in floats if x.values.shape == (*batch, length - 1)]:
            yield Relation((diagonal, *bands), _dominates)


def _is_below(low: np.ndarray, high: np.ndarray) -> bool:
    return low.shape != high.shape or bool((low < high).all())


def _dominates(diagonal: np.ndarray, *bands: np.ndarray) -> bool:
    """Whether the main diagonal of a banded matrix outweighs the others, as a solver without pivots needs."""
    return bool(np.abs(diagonal).min() >= sum(np.abs(x).max() for x in bands))
