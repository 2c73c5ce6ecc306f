"""Running a program under noise, and reducing the runs to a spread and a reach for each output."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ..comparison.host import Keys, blocks, to_host, widened
from ..comparison.tolerances import is_inexact
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.lanes import Lane, Mode, seeds
from ..engine.noise_model import NoiseModel
from ..programs.program import Op, Program

# A standard deviation from this many samples is within 13%, and Student's t adds about half to the limits.
SAMPLES = 32
# Noise of under half a unit in the last place would be rounded away, so float32 and float64 noise is
# magnified. Four is enough for that, and a response that saturates is then underrated at most fourfold,
# which the limits absorb. Narrower dtypes are held in float32 and need no magnifying.
FINE_GAIN, COARSE_GAIN = 4.0, 1.0
# A lane that looks for flips has more noise still, to flip whatever a real program plausibly could.
_FLIP_GAINS = 8.0, 4.0
# Lanes share one pass over the weights, but each has its own activations. Together they may take this
# many bytes, or 60% of what the inputs take.
_LANE_MEMORY = 1 << 27


@dataclasses.dataclass
class Spread:
    """One output over the noisy runs."""

    clean: np.ndarray
    sigma: np.ndarray  # Infinite where most runs were not finite. For exact dtypes, where any run differed.
    freedom: float  # About how many independent errors the elements share.
    coarse: bool


class Sampler:
    """A program, compiled once with its noise."""

    def __init__(self, program: Program, coarsest: float = math.inf) -> None:
        self.program = program
        self.model = NoiseModel(program.block, coarsest)
        self.width = self._width()
        self._run = CompiledRun(program, Arithmetic(32, noise=self.model))

    def spreads(self) -> list[Spread]:
        """Each output's spread, with every decision replayed."""
        sums: list[_Sums] = []
        gains = np.array([0] + [1] * self.width, np.float32)
        for first in range(0, SAMPLES, self.width):
            outputs = self._lanes(first, gains * FINE_GAIN, gains * COARSE_GAIN, [])
            sums = sums or [_Sums(np.array(lanes[0])) for lanes in outputs]
            for total, lanes in zip(sums, outputs, strict=True):
                total.add(lanes[1:])
        coarse = [var in self.model.facts.coarse for var in self.program.block.outputs]
        return [total.spread(flag) for total, flag in zip(sums, coarse, strict=True)]

    def reaches(self, decisions: Sequence[Op], trials: int = SAMPLES) -> list[np.ndarray | None]:
        """How far flips of these decisions move each output element; None where they move none.

        Odd lanes are noisy, and each is followed by a lane without noise that takes over its flips.
        """
        leads = (np.arange(self.width + 1) % 2).astype(np.float32)
        found: list[np.ndarray | None] = [None] * len(self.program.names)
        for first in range(SAMPLES, SAMPLES + 2 * trials, self.width):
            outputs = self._lanes(first, leads * _FLIP_GAINS[0], leads * _FLIP_GAINS[1], decisions)
            for i, lanes in enumerate(outputs):
                for follower in lanes[2::2]:
                    if (
                        not np.array_equal(follower, lanes[0])
                        and (moved := _distance(follower, lanes[0])).any()
                    ):
                        known = found[i]
                        found[i] = moved if known is None else np.maximum(known, moved)
        return found

    def _lanes(
        self, first: int, fine: np.ndarray, coarse: np.ndarray, flipped: Sequence[Op]
    ) -> list[np.ndarray]:
        modes = np.full((self.width + 1, len(self.model.decisions)), Mode.OWN, np.int8)
        modes[2::2, [self.model.decisions[op] for op in flipped]] = Mode.FOLLOW
        modes[fine > 0] = Mode.REPLAY
        outputs = self._run(Lane(seeds(first, self.width + 1), fine, coarse, modes))
        return [host.data if isinstance(host := to_host(lanes), Keys) else host for lanes in outputs]

    def _width(self) -> int:
        """How many noisy lanes run at once."""
        block = self.program.block
        noisy = [var for op in block.walk() for var in op.outputs if var in self.model.facts.noisy]
        # Outputs are all held at the end, and a backward pass keeps a fair part of the forward's results.
        sizes = [var.size for var in noisy]
        each = 4 * (2 * max(sizes, default=0) + sum(sizes) // 32 + sum(var.size for var in block.outputs))
        memory = max(_LANE_MEMORY, 0.6 * sum(4 * var.size for var in block.inputs))
        return next((width for width in (32, 16, 8, 4) if width * each <= memory), 2)


def _distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """|one - other|: 0 for equal infinities and NaNs, and infinite for any other special value."""
    if not is_inexact(one.dtype):
        return np.asarray(np.maximum(np.abs(one.astype(float) - other.astype(float)), one != other))
    with np.errstate(all="ignore"):
        distance = np.abs(one - other)
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))


class _Sums:
    """Running sums of one output's squared deviations from lane 0."""

    def __init__(self, clean: np.ndarray) -> None:
        self.clean = clean
        self.squares = np.zeros(clean.shape)
        self.lost = np.zeros(clean.shape, np.uint8)
        self.energies: list[float] = []

    @functools.cached_property
    def scale(self) -> float:
        """Squares of float32 fit a float64, and those of float64 do once they are rescaled."""
        if self.clean.dtype not in (np.float64, np.complex128):
            return 1.0
        sizes = np.abs(self.clean[np.isfinite(self.clean) & (self.clean != 0)])
        return float(np.median(sizes)) if sizes.size else 1.0

    def add(self, lanes: np.ndarray) -> None:
        if not is_inexact(self.clean.dtype):
            self.lost[(lanes != self.clean).any(0)] = SAMPLES
            return
        energies = np.zeros(len(lanes))
        for _, index in blocks(self.clean.shape, 1 << 13):
            clean = self.clean[index]
            with np.errstate(all="ignore"):
                moved = widened(lanes[(slice(None), *index)] - clean).reshape(len(lanes), -1) / self.scale
                squares = np.square(np.abs(moved) if moved.dtype.kind == "c" else moved)
            if not (usable := np.isfinite(squares)).all():
                squares[~usable] = 0
                self.lost[index] += (~usable).sum(0, np.uint8).reshape(clean.shape) * np.isfinite(clean)
            self.squares[index] += squares.sum(0).reshape(clean.shape)
            energies += squares.sum(1)
        self.energies.extend(energies)

    def spread(self, coarse: bool) -> Spread:
        sigma = self.squares
        sigma /= np.maximum(SAMPLES - self.lost, 1)
        np.sqrt(sigma, out=sigma)
        sigma *= self.scale / (COARSE_GAIN if coarse else FINE_GAIN)
        sigma[self.lost > SAMPLES // 2] = np.inf
        freedom = float(self.clean.size)
        if any(self.energies):
            # A chi-squared variable with n degrees of freedom has a squared relative spread of 2 / n.
            freedom = min(freedom, 2 / max(np.var(np.array(self.energies) / np.mean(self.energies)), 1e-9))
        return Spread(self.clean, sigma, max(freedom, 1.0), coarse)
