"""What rounding left open: is there a reading of the two programs under which they agree?

A scalar constant, a table or a quantiser's boundary may each stand for any value within an interval. A
`Reading` picks one value for each, alike on both sides, and `search` tries the likeliest readings first.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ..comparison.host import flat_float64
from ..comparison.trees import Path
from ..engine.noise_model import NoiseModel
from ..engine.rules import rule
from ..noise.levels import LeafNoise
from ..noise.wide import Values, run_wide
from ..programs.edits import set_constants, snap_operands
from ..programs.program import Op, Program
from ..reports.findings import Finding, Kind
from . import constants, tables
from .constants import Constants, Interval, Number
from .decide import ELEMENTS_PER_FITTED_CONSTANT
from .standard import WideResult

# Even in float64, w * (7 / a) and w / (a / 7) part at a tie. With every quantiser's operand rounded to so
# many bits, both programs meet the same exact tie, and each breaks it by its own rule. Both grids are far
# coarser than the 6e-8 by which float32's constants differ, and far finer than the step of any quantiser.
SNAPS = (19, 16)
# The fit reads this many elements of each leaf, which is hundreds for each unknown.
_FITTED_ELEMENTS = 4096
# Each step of the fit gains two digits or more, from the 1e-3 of a rounding to float32's 1e-7.
_FIT_RUNS = 6
# Runs with a table's rounding drawn anew. They give its effect to within a quarter.
_TABLE_SAMPLES = 8
_TO_WHOLE = ("round", "floor", "ceil")
_SIDES = ("candidate", "reference")


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """Values for a program's open sites. Tables are known by the `id` of the array that the program holds."""

    numbers: Mapping[Number, float] = dataclasses.field(default_factory=dict)
    tables: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    snap_bits: int | None = None

    def apply(self, program: Program, bits: int) -> Program:
        """Edit a program to have these values, for a run in so many bits."""
        dtype = np.dtype(f"float{bits}")
        values = {var: self.tables[id(x)] for var, x in tables.tables_of(program) if id(x) in self.tables}
        for use in constants.uses_of(program) if self.numbers else ():
            if size := self.numbers.get(use.number):
                size = min(size, float(np.finfo(np.float32).max))  # A mask's fill may be the largest float.
                values[use.var] = np.full(use.var.shape, math.copysign(size, use.value), dtype)
        program = set_constants(program, values)
        return (
            snap_operands(program, fragile_quantisers(program), self.snap_bits) if self.snap_bits else program
        )


class Attempt(NamedTuple):
    """A reading to try, with the noise to hold it to, and what to say if the programs agree under it.

    With `doubts`, their agreeing shows nothing, since the reading could have absorbed a bug.
    """

    reading: Reading
    noise: Mapping[Path, LeafNoise]
    notes: Sequence[Finding]
    doubts: tuple[Finding, ...] = ()


def fragile_quantisers(program: Program) -> set[Op]:
    """Find the quantisers whose operand has been rounded on its way."""
    model = NoiseModel(program.block)
    return {op for op in model.of_kind(rule.Kind.QUANTISER) if op.inputs[0] in model.facts.noisy}


def break_ties_alike(one: Program, other: Program) -> bool:
    """Whether two programs have the same kinds of quantiser. `round` and `floor(x + 0.5)` differ at ties."""
    ours, theirs = (
        {(op.name, op.params.get("rounding_method")) for op in fragile_quantisers(x) if op.name in _TO_WHOLE}
        for x in (one, other)
    )
    return ours == theirs


class OpenSites:
    """What rounding left open in a candidate and its reference, or in a candidate beside a `pinned` result.

    `truths` is what the reference gave, and `noise` is that of each leaf that is in question.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        truths: Values,
        noise: Mapping[Path, LeafNoise],
        pinned: WideResult | None,
        bits: int,
    ) -> None:
        self.programs, self.bits, self._truths, self._noise = programs, bits, truths, noise
        self.constants = [Constants.of(program) for program in programs]
        self._unrounded: dict[int, np.ndarray] = {}
        self._imitations: dict[Number, Interval] = {}
        if len(programs) == 2:
            self.intervals = constants.open_numbers(*self.constants)
            self._lone_tables = tables.lone_on_each_side(*programs)
            for lone, other in zip(self._lone_tables, programs[::-1], strict=True):
                self._unrounded |= (
                    tables.unrounded_tables(lone, self._guess().apply(other, 32)) if lone else {}
                )
        else:
            self.constants.append(Constants.from_pin(pinned.constants if pinned else ()))
            # The reference's constants stay as it held them, and so must those that the candidate shares.
            ours, theirs = self.constants
            own = {n: x for n, x in constants.open_numbers(ours, theirs).items() if not theirs.holds(n)}
            self._imitations = constants.imitations(ours, theirs, own)
            self.intervals = own | self._imitations
            may_differ = pinned is None or tables.may_differ(programs[0], pinned.tables)
            self._lone_tables = [tables.lone_tables(programs[0], None) if may_differ else []]

    def run(self, reading: Reading) -> tuple[Values, Values]:
        """Run the candidate and the reference wide. A reference that is gone gives what it gave."""
        runs = [run_wide(reading.apply(program, self.bits), self.bits) for program in self.programs]
        return runs[0], runs[1] if runs[1:] else self._truths

    def search(self) -> Iterator[Attempt]:
        """Yield readings, each with more freedom than the last, and so with less to show by agreeing."""
        guess = self._guess()
        yield Attempt(guess, self._noise, self._notes(guess))

        noise, doubts = self._noise, []
        for side, program, lone in zip(_SIDES, self.programs, self._lone_tables, strict=False):
            if left := [(var, table) for var, table in lone if id(table) not in self._unrounded]:
                noise = self._with_table_noise(noise, guess, left)
                doubts.append(
                    Finding(Kind.TABLE_AS_NOISE, side=side, table=tables.describe(left[0][0], program))
                )
        # Numbers that both sides use alike move both alike, so no fit of them could change anything.
        ours, theirs = self.constants
        are_alike = len(self.programs) == 2 and ours.roles == theirs.roles
        free = {n: x for n, x in self.intervals.items() if not x.is_point and (n.is_plain or not are_alike)}
        if free or doubts:
            yield self._fit(guess, free, noise, doubts)
        if ones := constants.factors_of_one(ours, theirs):
            for side, use in self._first_uses(ones):
                doubts.append(Finding(Kind.FACTOR_OF_ONE, side=side, place=use.place))
            yield self._fit(guess, free | ones, noise, doubts)

    def _guess(self) -> Reading:
        return Reading(
            {number: interval.guess for number, interval in self.intervals.items()}, self._unrounded
        )

    def _fit(
        self,
        start: Reading,
        free: Mapping[Number, Interval],
        noise: Mapping[Path, LeafNoise],
        doubts: Sequence[Finding],
    ) -> Attempt:
        """Move the free numbers, each within its interval, to where the two programs agree best."""
        if not free:
            return Attempt(start, noise, self._notes(start), tuple(doubts))
        low, high, guess = np.array([*free.values()]).T
        # Each unknown runs from 1 to 2, since the solver's first step is no longer than its starting point.
        first = np.clip(1 + (guess - low) / (high - low), 1, 2)

        def reading_at(point: np.ndarray) -> Reading:
            values = dict(zip(free, (low + (point - 1) * (high - low)).tolist(), strict=True))
            return dataclasses.replace(start, numbers={**start.numbers, **values})

        def misfit(point: np.ndarray) -> np.ndarray:
            # The last terms keep a number at its guess where another could do the same.
            return np.concatenate([sigmas_between(*self.run(reading_at(point)), noise), point - first])

        # Within a rounding the outputs are all but linear in the constants, so the slopes are taken once.
        slopes = optimize.approx_fprime(first, misfit, 1 / 8).reshape(-1, len(free))
        best = optimize.least_squares(
            misfit, first, lambda _: slopes, bounds=(1, 2), method="dogbox", ftol=0.1, max_nfev=_FIT_RUNS
        )
        reading, moved = reading_at(best.x), np.count_nonzero(slopes[: -len(free)].any(1))
        if moved < ELEMENTS_PER_FITTED_CONSTANT * len(free):
            doubts = [*doubts, Finding(Kind.FIT_TO_FEW_OUTPUTS)]
        return Attempt(reading, noise, self._notes(reading), tuple(doubts))

    def _with_table_noise(
        self, noise: Mapping[Path, LeafNoise], reading: Reading, lone: tables.Tables
    ) -> dict[Path, LeafNoise]:
        """Add to the noise what the rounding of some tables does to the difference between the programs."""
        start = self.run(reading)
        variances = {path: np.square(leaf.sigma.flat()) for path, leaf in noise.items() if leaf.sigma}
        for seed in range(_TABLE_SAMPLES):
            drawn = self.run(
                dataclasses.replace(reading, tables={**reading.tables, **tables.draw_roundings(lone, seed)})
            )
            for path, variance in variances.items():
                with np.errstate(all="ignore"):
                    moves = [
                        flat_float64(new[path]) - flat_float64(old[path])
                        for new, old in zip(drawn, start, strict=True)
                    ]
                    variance += (
                        np.square(np.nan_to_num(np.abs(moves[0] - moves[1]), posinf=0.0)) / _TABLE_SAMPLES
                    )
        return {**noise, **{path: noise[path].with_sigma(np.sqrt(x)) for path, x in variances.items()}}

    def _first_uses(self, numbers: Mapping[Number, object]) -> Iterator[tuple[str, constants.Use]]:
        for side, own in zip(_SIDES, self.constants, strict=True):
            uses = {use.number: use for use in reversed(own.uses)}
            yield from ((side, uses[number]) for number in numbers if number in uses)

    def _notes(self, reading: Reading) -> list[Finding]:
        """Name each constant and table that had to be read otherwise than it is held."""
        ours, theirs = self.constants
        lone = {number for number, _ in ours.roles ^ theirs.roles}
        notes = []
        for side, use in self._first_uses(reading.numbers):
            number, value = use.number, reading.numbers[use.number]
            is_used_alike = ours.holds(number) and theirs.holds(number) and number not in lone
            if is_used_alike or not constants.has_moved(number, value):
                continue
            if number in self._imitations:
                notes.append(Finding(Kind.CONSTANT_AS_PINNED, held=number.size, read=value, place=use.place))
            else:
                notes.append(
                    Finding(
                        Kind.ROUNDED_CONSTANT,
                        side=side,
                        held=number.size,
                        dtype=number.dtype,
                        meant=value,
                        place=use.place,
                    )
                )
        for side, program in zip(_SIDES, self.programs, strict=False):
            rounded = (var for var, table in tables.tables_of(program) if id(table) in reading.tables)
            notes += [
                Finding(Kind.ROUNDED_TABLE, side=side, table=tables.describe(var, program)) for var in rounded
            ]
        return notes


def sigmas_between(actual: Values, expected: Values, noise: Mapping[Path, LeafNoise]) -> np.ndarray:
    """Give signed differences in sigmas, for a sample of each leaf. Any that is not finite counts as 0."""
    parts = [np.zeros(0)]
    for path, leaf in noise.items():
        if leaf.sigma is not None and path in actual and path in expected:
            sample = slice(None, None, (leaf.sigma.codes.size // _FITTED_ELEMENTS) | 1)
            ours, theirs = (flat_float64(side[path].reshape(-1)[sample]) for side in (actual, expected))
            with np.errstate(all="ignore"):
                sigma = leaf.sigma.table[leaf.sigma.codes.reshape(-1)[sample]]
                parts.append(((ours - theirs) / sigma).view(float))
    return np.nan_to_num(np.concatenate(parts), nan=0.0, posinf=0.0, neginf=0.0)


def with_open_sites(wide: WideResult, reference: Program) -> WideResult:
    """Add to a wide result what a pin must keep of its reference's constants."""
    reach = 0.0
    if lone := tables.lone_tables(reference, None):
        moved = run_wide(Reading(tables=tables.draw_roundings(lone, 0)).apply(reference, 32), 32)
        reach = float(
            f"{np.abs(sigmas_between(moved, dict(wide.values), wide.noise.leaves)).max(initial=0):.2g}"
        )
    scalars = tuple(sorted({number[:2] for number in Constants.of(reference).numbers}))
    return dataclasses.replace(
        wide, constants=scalars, tables=tables.summarise(reference)._replace(reach=reach)
    )
