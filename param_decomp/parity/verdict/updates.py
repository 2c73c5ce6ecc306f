"""Training steps that move the weights by so little that the weights' own rounding hides a wrong update."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import flat_float64, rms, rms_distance, to_host
from ..comparison.likeness import is_update_of, plain_path, sample_of
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path, is_array
from ..engine.rules.widths import unit_roundoff
from ..programs import moves
from ..programs.program import Block, Program, Var
from ..reports.findings import Finding, Kind
from .standard import LeafStandard, Standard

# AdamW's decay of 0.1 on weights of 0.02 is 0.2% of its update, so a check must resolve half of that.
_COARSEST_SHARE = 1e-3
# A few steps round a weight by this many roundoffs. Noise beyond that is the update's own.
_ROUNDOFFS = 4
# Arguments whose paths end alike are told apart by their values: weights, two moments and an average.
_MOST_TRIED = 4
_SUMS = frozenset({"add", "add_any", "sub"})
_PASSING = moves.LAYOUT_CHANGES | moves.LABELS | {"select_n", "sharding_constraint"}


class _Update(NamedTuple):
    """`hidden` is the largest error that the weights' rounding lets pass, as a share of the update."""

    path: Path
    name: str
    size: int
    hidden: float


def lost_updates(
    standard: Standard, arguments: Leaves, find_program: Callable[[], Program | None]
) -> Iterator[Finding]:
    """Yield a caveat if most of the weights that the reference returns or mutates hide their update."""
    updates = list(_updates(standard, arguments))
    if not any(x.hidden > _COARSEST_SHARE for x in updates):
        return
    if program := find_program():
        outputs = dict(zip(program.names, program.block.outputs, strict=True))
        sums = _sums(program.block)
        updates = [x for x in updates if outputs.get(x.path) in sums]
    else:  # Only its name and a change tell a weight from an array that is handed back.
        updates = [x for x in updates if len(x.path) > 1 and math.isfinite(x.hidden)]
    # Beside weights that move, those that stay are frozen on purpose.
    updates = [x for x in updates if math.isfinite(x.hidden)] or updates
    lost = [x for x in updates if x.hidden > _COARSEST_SHARE]
    if 2 * sum(x.size for x in lost) > sum(x.size for x in updates):
        yield Finding(Kind.UPDATE_LOST, names=[x.name for x in lost], share=min(x.hidden for x in lost))


def _updates(standard: Standard, arguments: Leaves) -> Iterator[_Update]:
    """Pair each result with an argument that is near it, among those whose paths end most like its own."""
    by_ending = collections.defaultdict[tuple[tuple[int, ...], Path], list[Any]](list)
    for path, (_, value) in arguments.items():
        if is_array(value) and is_inexact(value.dtype):
            keys = plain_path(path)
            for start in range(len(keys) + 1):
                by_ending[value.shape, keys[start:]].append(value)
    for path in standard.expected:
        leaf, keys = standard.leaf(path), plain_path(path)
        if path[0] != "grad" and leaf and leaf.truth_noise.sigma and leaf.expected.size:
            endings = (by_ending.get((leaf.expected.shape, keys[start:])) for start in range(len(keys) + 1))
            alike = next(filter(None, endings), [])[:_MOST_TRIED]
            if shares := [_hidden_share(leaf, x) for x in alike if is_update_of(leaf.truth, x)]:
                yield _Update(path, leaf.name, leaf.expected.size, shares[0])


def _hidden_share(leaf: LeafStandard, argument: Any) -> float:
    noise = leaf.truth_noise
    assert noise.sigma is not None
    after, before = flat_float64(sample_of(leaf.truth)), flat_float64(sample_of(to_host(argument)))
    sigma = noise.sigma.table.take(sample_of(noise.sigma.codes))
    rounding = np.minimum(sigma, _ROUNDOFFS * unit_roundoff(leaf.truth.dtype) * np.abs(after))
    moved = rms_distance(after, before)
    return noise.rms_limit * rms(rounding) / moved if moved else math.inf


def _sums(block: Block) -> set[Var]:
    """Return the values whose last arithmetic is a sum, as that of a weight and its update is."""
    sums: set[Var] = set()
    for op in block.ops:
        if op.name in _SUMS or (op.name in _PASSING and not sums.isdisjoint(op.inputs)):
            sums.update(op.outputs)
        for body in op.bodies[1:] if op.name == "while" else op.bodies:
            inner = _sums(body)
            sums.update(var for var, own in zip(op.outputs, body.outputs, strict=True) if own in inner)
    return sums
