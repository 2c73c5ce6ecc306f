"""Running a program under noise, and reducing the runs to a spread and a reach for each output."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path as File
from typing import Any

import numpy as np

from ..accelerators import Accelerator
from ..comparison.host import BLOCK, Keys, blocks, flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of, is_too_large_to_widen, max_steps
from ..engine.lanes import Lane, Mode, seeds
from ..engine.noise_model import NoiseModel
from ..engine.rules.rule import Kind
from ..engine.stepwise import run_stepwise
from ..programs.program import Op, Program
from ..progress import advance
from ..settings import settings
from .levels import Cause

# A standard deviation from this many samples is within 13%, and Student's t adds about half to the limits.
SAMPLES = 32
# Noise of under half a unit in the last place would be rounded away, so float32 and float64 noise is
# magnified. Four is enough for that, and a response that saturates is then underrated at most fourfold,
# which the limits absorb. Narrower dtypes are held in float32 and need no magnifying.
FINE_GAIN, COARSE_GAIN = 4.0, 1.0
# A lane that looks for flips has more noise still, to flip whatever a real program plausibly could.
FLIP_GAINS = 8.0, 4.0
# A solver that stops a trip sooner or later ends about its own tolerance away. One whose line search fails
# ends anywhere. On BFGS the second kind moved by more than the solution's own size, and nearly all of the
# first lay within 30 times their lower quartile.
_FAR, _BROKEN = 0.1, 30.0
_PICKING = ("argmax", "argmin", "top_k", "approx_top_k")


@dataclasses.dataclass
class Spread:
    """One output over the noisy runs."""

    clean: np.ndarray
    sigma: np.ndarray  # Infinite where most runs were not finite. For exact dtypes, where any run differed.
    freedom: float  # About how many independent errors the elements share.
    coarse: bool


class Sampler:
    """Runs a program with noise. Given a number of `samples`, it estimates roughly and may use NumPy."""

    def __init__(
        self,
        program: Program,
        coarsest: float = math.inf,
        device: Accelerator | None = None,
        samples: int | None = None,
    ) -> None:
        self.program = program
        self.model = NoiseModel(program.block, coarsest, device)
        self.is_rough, self.samples = samples is not None, samples or SAMPLES
        self.width = self._width()
        self.solvers = [op for op in program.block.walk() if self._is_solver(op)]
        looped = {op for loop in self.solvers for body in loop.bodies for op in body.walk()}
        self.causes: dict[Op, Cause] = {
            op: "solver"
            if op in looped
            else "quantiser"
            if self.model.kinds[op] is Kind.QUANTISER
            else "branch"
            for op in self.model.decisions
        }
        self._run = self._cheapest_runner()

    def spreads(self) -> list[Spread]:
        """Measure each output's spread, with every decision replayed."""
        sums: list[_Sums] = []
        gains = np.array([0] + [1] * self.width, np.float32)
        for first in range(0, self.samples, self.width):
            advance(first, self.samples)
            outputs = self._lanes(first, gains * FINE_GAIN, gains * COARSE_GAIN)
            sums = sums or [_Sums(np.array(lanes[0]), self.is_rough) for lanes in outputs]
            for total in sums:
                total.add(outputs.pop(0)[1:])
        coarse = [var in self.model.facts.coarse for var in self.program.block.outputs]
        return [sums.pop(0).spread(flag) for flag in coarse]

    def reaches(self, decisions: Sequence[Op], trials: int = SAMPLES) -> list[np.ndarray | None]:
        """Measure how far flips of these decisions move each output element; None where they move none.

        Lanes work in pairs. The first is noisy, and the second has no noise but takes over its flips.
        A solver's later decisions depend on its earlier ones, so its flips cannot be handed over. There
        both lanes have the same noise, and the second makes the solver's decisions by itself.
        """
        is_solver = all(self.causes[op] == "solver" for op in decisions)
        numbers = np.arange(self.width + 1)
        is_noisy = (numbers > 0 if is_solver else numbers % 2).astype(np.float32)
        fine, coarse = (FINE_GAIN, COARSE_GAIN) if is_solver else FLIP_GAINS
        modes = np.full((self.width + 1, len(self.causes)), Mode.OWN, np.int8)
        modes[is_noisy > 0] = Mode.REPLAY
        modes[2::2, [self.model.decisions[op] for op in decisions]] = Mode.OWN if is_solver else Mode.FOLLOW
        found: list[list[np.ndarray]] = [[] for _ in self.program.names]
        for first in range(SAMPLES, SAMPLES + 2 * trials, self.width):
            advance(first - SAMPLES, 2 * trials)
            seed = seeds(first, self.width + 1)[np.maximum(numbers - (numbers + 1) % 2, 0)]
            outputs = self._outputs(Lane(seed, is_noisy * fine, is_noisy * coarse, modes))
            for i, lanes in enumerate(outputs):
                for number in numbers[2::2]:
                    own, other = lanes[number], lanes[number - 1 if is_solver else 0]
                    if not np.array_equal(own, other) and (moved := distance(own, other)).any():
                        found[i] = [*found[i], moved] if is_solver else [np.max([*found[i], moved], 0)]
        pairs = zip(found, outputs, strict=True)
        return [np.max(_converged_moves(moves, lanes[0]), 0) if moves else None for moves, lanes in pairs]

    def variances_from(self, groups: Sequence[Sequence[Op]], path: Path) -> Iterator[float]:
        """Measure the variance that each group of operations alone gives one output, magnified."""
        index = list(self.program.names).index(path)
        # The elements of a large leaf are samples enough.
        repeats = min(1 if self.program.block.outputs[index].size >= 256 else 8, self.width)
        gains, together = np.array([0] + [FINE_GAIN] * self.width, np.float32), self.width // repeats
        for first in range(0, len(groups), together):
            enabled_ops = np.zeros((self.width + 1, len(self.model.numbers)), bool)
            for i, group in enumerate(some := groups[first : first + together]):
                enabled_ops[
                    1 + i * repeats : 1 + (i + 1) * repeats, [self.model.numbers[op] for op in group]
                ] = True
            clean, *lanes = self._lanes(first * repeats, gains, gains, enabled_ops)[index]
            moved = [np.nan_to_num(distance(lane, clean), posinf=0).astype(float) for lane in lanes]
            yield from np.reshape([np.square(x).sum() for x in moved], (-1, repeats)).mean(1)[: len(some)]

    def _lanes(
        self, first: int, fine: np.ndarray, coarse: np.ndarray, enabled_ops: Any = None
    ) -> list[np.ndarray]:
        """Compute the outputs of lane 0, and of noisy lanes that replay its decisions."""
        modes = np.outer(fine > 0, np.full(len(self.causes), Mode.REPLAY)).astype(np.int8)
        return self._outputs(Lane(seeds(first, self.width + 1), fine, coarse, modes, enabled_ops))

    def _outputs(self, lane: Lane) -> list[np.ndarray]:
        return [host.data if isinstance(host := to_host(lanes), Keys) else host for lanes in self._run(lane)]

    def _cheapest_runner(self) -> Callable[[Lane], list[Any]]:
        program, arithmetic = self.program, Arithmetic(32, noise=self.model)
        costs = costs_of(program.block, True, self.width + 1, math.ceil(self.samples / self.width))
        # Only a compiled lane can take another branch than lane 0, or make another number of trips.
        may_step = self.is_rough or all(op.name == "scan" for op in program.block.walk() if op.bodies)
        is_large = is_too_large_to_widen(program.block, arithmetic)
        if not may_step or not (
            is_large or (costs.with_numpy if self.is_rough else costs.stepwise) < costs.compiled
        ):
            return CompiledRun(program, arithmetic)
        if self.is_rough:
            self.width = min(self.width, self.samples)
        most = max_steps(program.block, is_noisy=True)

        def run(lane: Lane) -> list[Any]:
            outputs = run_stepwise(program, arithmetic, lane, use_numpy=self.is_rough, max_steps=most)
            hosts = (host.data if isinstance(host := to_host(x.lanes), Keys) else host for x in outputs)
            return [np.broadcast_to(x, (self.width + 1, *x.shape[1:])) for x in hosts]

        return run

    def _is_solver(self, op: Op) -> bool:
        """Tell whether this loop stops by a test on noisy values, and does not pick as decoding does."""
        if op.name != "while" or op.bodies[0].outputs[0] not in self.model.facts.noisy:
            return False
        return not any(inner.name in _PICKING for inner in op.bodies[1].walk())

    def _width(self) -> int:
        """Choose how many noisy lanes run at once. They share weights, and may take 60% as much memory."""
        block = self.program.block
        noisy = [var for op in block.walk() for var in op.outputs if var in self.model.facts.noisy]
        # Outputs are all held at the end, and a backward pass keeps a fair part of the forward's results.
        sizes = [var.size for var in noisy]
        each = 4 * (2 * max(sizes, default=0) + sum(sizes) // 32 + sum(var.size for var in block.outputs))
        memory = max(
            settings().measure_megabytes * 1e6,
            0.6 * sum(getattr(x, "nbytes", 0) for x in self.program.inputs),
        )
        return next((width for width in (32, 16, 8, 4) if width * each <= memory), 2)


def place_of(op: Op) -> str:
    """Name an operation and its line. This goes into pins, so it names the file and not its folder."""
    if op.source is None:
        return op.name
    return f"{op.name} at {File(op.source.file).name}:{op.source.line}: {op.source.text}"


def _converged_moves(moves: list[np.ndarray], clean: np.ndarray) -> list[np.ndarray]:
    """Keep the moves of the runs that still found the solution, and drop those where the solver broke."""
    sizes = np.array([move.max() for move in moves])
    near = sizes[sizes < _FAR * np.abs(flat_float64(clean)).max()]
    limit = _BROKEN * np.quantile(near if near.size else sizes, 0.25, method="lower")
    return [move for move, size in zip(moves, sizes, strict=True) if size <= limit]


def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return |one - other|: 0 for equal infinities and NaNs, and infinite for other special values."""
    if not is_inexact(one.dtype):
        return np.asarray(np.maximum(np.abs(one.astype(float) - other.astype(float)), one != other))
    with np.errstate(all="ignore"):
        distance = np.abs(one - other)
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))


class _Sums:
    """Running sums of one output's squared deviations from lane 0."""

    def __init__(self, clean: np.ndarray, is_rough: bool) -> None:
        self.clean = clean
        # Squares in float32 take half the memory and time. Any that leave its range make a rough sigma too
        # small or infinite, and either way the full measurement decides.
        self.is_short = is_rough and clean.dtype == np.float32 and clean.size > BLOCK
        self.is_double = clean.dtype in (np.float64, np.complex128)
        # A leaf of doubles may span so many decades that no one scale keeps all its squares in range.
        self.squares = np.zeros(
            clean.shape, np.longdouble if self.is_double else np.float32 if self.is_short else float
        )
        self.lost = np.zeros(clean.shape, np.uint8)
        self.energies: list[float] = []
        self.count = 0

    @functools.cached_property
    def scale(self) -> float:
        """Choose a scale at which squares fit a float64. Those of float32 fit without one."""
        if not self.is_double:
            return 1.0
        sizes = np.abs(self.clean[np.isfinite(self.clean) & (self.clean != 0)])
        return float(np.median(sizes)) if sizes.size else 1.0

    def add(self, lanes: np.ndarray) -> None:
        self.count += len(lanes)
        if not is_inexact(self.clean.dtype):
            self.lost[(lanes != self.clean).any(0)] = SAMPLES
            return
        energies = np.zeros(len(lanes))
        for _, index in blocks(self.clean.shape, (1 << 16) // len(lanes)):
            clean = self.clean[index]
            with np.errstate(all="ignore"):
                moved = lanes[(slice(None), *index)] - clean
                moved = (moved if self.is_short else flat_float64(moved)).reshape(len(lanes), -1)
                moved = moved / self.scale if self.is_double else moved
                squares = np.square(
                    np.abs(moved) if moved.dtype.kind == "c" else moved, dtype=self.squares.dtype
                )
                totals = squares.sum(1)
            if not np.isfinite(totals).all():
                usable = np.isfinite(squares)
                squares[~usable] = 0
                totals = squares.sum(1)
                self.lost[index] += (~usable).sum(0, np.uint8).reshape(clean.shape) * np.isfinite(clean)
            self.squares[index] += squares.sum(0).reshape(clean.shape)
            energies += totals.astype(np.float64).clip(max=1e150)
        self.energies.extend(energies)

    def spread(self, coarse: bool) -> Spread:
        sigma = self.squares
        sigma /= np.maximum(self.count - self.lost.astype(np.int8), 1)
        np.sqrt(sigma, out=sigma)
        sigma *= self.scale / (COARSE_GAIN if coarse else FINE_GAIN)
        sigma[self.lost > self.count // 2] = np.inf
        freedom = float(self.clean.size)
        if any(self.energies):
            # A chi-squared variable with n degrees of freedom has a squared relative spread of 2 / n.
            freedom = min(freedom, 2 / max(np.var(np.array(self.energies) / np.mean(self.energies)), 1e-9))
        return Spread(
            self.clean, sigma if self.is_short else sigma.astype(float, copy=False), max(freedom, 1.0), coarse
        )
