"""Values on a quantiser's boundary, which rounding may send either way.

Even in float64, w * (7 / a) and w / (a / 7) part at an exact tie. Nudging every quantiser's operand a little
settles a tie alike in both programs, while a bug stays. With only one program, flips can only be guessed.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..comparison.host import widened
from ..comparison.pairs import Pair
from ..engine.noise_model import NoiseModel
from ..engine.rules.rule import Kind
from ..programs.program import Block, Op, Primitive, Program
from .levels import LeafNoise

# Both are far above the 6e-8 by which float32's constants differ, and far below the step of any quantiser.
NUDGES = (2.0**-17, 2.0**-15)
# A flip moves a value by a whole step, and a reach is that of a few flips together. An error under this
# share of it is something else.
_LEAST_FLIP = 0.1
FLIPPED_SHARE = 0.25
"""Flips are rare. If they must excuse over this share of a leaf, they could be hiding something else."""


@dataclasses.dataclass(frozen=True)
class _Nudged:
    """A primitive whose operand is first made larger by a share of itself."""

    primitive: Primitive
    share: float

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        return self.primitive([operands[0] * (1 + self.share)], params)

    def context(self) -> AbstractContextManager[Any]:
        return self.primitive.context()


def fragile_quantisers(program: Program) -> set[Op]:
    """The quantisers whose operand has been rounded on its way."""
    model = NoiseModel(program.block)
    return {op for op in model.of_kind(Kind.QUANTISER) if op.inputs[0] in model.facts.noisy}


def nudged(program: Program, share: float) -> Program:
    """The program with the boundaries of its fragile quantisers moved by `share`, for a wide run."""
    fragile = fragile_quantisers(program)

    def changed(op: Op) -> Op:
        if op in fragile:
            return dataclasses.replace(op, primitive=_Nudged(op.primitive, share))
        return dataclasses.replace(op, bodies=tuple(map(rebuilt, op.bodies))) if op.bodies else op

    def rebuilt(block: Block) -> Block:
        return Block(block.inputs, list(map(changed, block.ops)), block.outputs)

    return dataclasses.replace(program, block=rebuilt(program.block), unroll=None)


def look_like_flips(pair: Pair, noise: LeafNoise, limit: float, is_coarse: bool) -> bool:
    """Whether errors that lie within the quantisers' reach are as large as flips, and as confined.

    Most of the leaf must be out of that reach, and so have been checked. Half precision can flip something
    in every element, so there it is the errors that must be few.
    """
    if noise.causes != ("quantiser",) or noise.reach is None:
        return False
    actual, expected, reach = widened(pair.actual), widened(pair.expected), noise.reach.flat()
    errors = np.abs(actual - expected)
    is_off = errors > (limit * noise.sigma.flat() if noise.sigma else 0)
    # Zeros on both sides, as under `where=`, must not make a share look small.
    count = np.count_nonzero((actual != 0) | (expected != 0))
    if is_coarse:
        return bool(is_off.sum() <= FLIPPED_SHARE * count)
    return bool(
        2 * np.count_nonzero(reach) < count and errors[is_off].sum() > _LEAST_FLIP * reach[is_off].sum()
    )
