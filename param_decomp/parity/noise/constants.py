"""Constants that were rounded to half precision before the program ran, and on one side only.

In bfloat16 a jaxpr holds `x * 0.1` as `x * 0.10009765625`, while `x / 10` is exact. No wide run undoes that,
and counting it as noise would hide every bug of its size. So each such constant is restored: to a value that
the other program has, or else to whatever value within its rounding makes the two agree best.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ..comparison.host import widened
from ..comparison.trees import Leaves
from ..engine.arithmetic import wide
from ..engine.rules.rule import ROUNDING, Kind
from ..engine.rules.table import kind_of
from ..engine.rules.widths import HALF, unit_roundoff
from ..engine.stepwise import run_stepwise
from ..programs.program import Block, Op, Program, Var
from .baseline import Baseline
from .boundaries import nudged
from .levels import Levels, Noise
from .samples import place_of
from .tables import Tables, described, lone_tables, summary, tables_of
from .wide import wide_outputs

# The ways in which one program may write a number that the other has: x / 10 for x * 0.1, and so on.
_POWERS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
# A constant of three bits or fewer, such as 0.5 or 10, is exact unless the other side shows otherwise. Only
# one rounded number in 32 comes out so short, and moving each of them would hide a small wrong factor.
_PLAIN = 7
# The fit reads this many elements of each leaf, which is hundreds for each unknown.
_FITTED_ELEMENTS = 4096
# Each round of the fit gains two digits or more, from the 1e-3 of a rounding to float32's 1e-7.
_ROUNDS = 4
# Numbers closer than this are one number, as float32 computes it in two ways.
_UNMOVED = 1e-5
# Runs with a table's rounding drawn anew. They give its effect to within a quarter.
_TABLE_SAMPLES = 8


class Scalar(NamedTuple):
    """A constant's magnitude, and the name of its dtype. With a `site`, only its use there is meant."""

    size: float
    dtype: str
    site: tuple[tuple[str, int, int], ...] = ()

    @property
    def interval(self) -> tuple[float, float]:
        """The least and the largest number that round to it."""
        own, ends = np.asarray(self.size, self.dtype), np.asarray([0, np.inf], self.dtype)
        below, above = np.nextafter(own, ends).astype(float)
        return (below + self.size) / 2, (self.size + min(above, 2 * self.size)) / 2

    def rounds(self, value: float) -> bool:
        """Whether it is what `value` rounds to."""
        with np.errstate(over="ignore"):
            return float(np.asarray(value).astype(self.dtype)) == self.size

    @property
    def significand(self) -> int:
        """Its bits as an odd number. Of 0.1 and 10, the one with more bits is the one that was rounded."""
        numerator = self.size.as_integer_ratio()[0]
        return numerator // (numerator & -numerator)

    @property
    def is_plain(self) -> bool:
        return self.significand <= _PLAIN

    @property
    def is_half(self) -> bool:
        return np.dtype(self.dtype) in HALF


class _Use(NamedTuple):
    """One constant of a program, and the first operation that reads it."""

    scalar: Scalar
    var: Var
    value: float
    reader: Op | None

    @property
    def sited(self) -> Scalar:
        stack = self.reader.stack if self.reader else ()
        return self.scalar._replace(site=(("", 0, 0), *((s.file, s.line, s.offset) for s in stack)))

    @property
    def place(self) -> str:
        return place_of(self.reader) if self.reader else "an output"

    @property
    def role(self) -> tuple[Scalar, str]:
        return self.scalar, self.reader.name if self.reader else ""


@dataclasses.dataclass
class Restored:
    """New values for some of one side's constants. Tables are known by the `id` of the stored array."""

    role: str
    program: Program
    scalars: dict[Scalar, float] = dataclasses.field(default_factory=dict)
    # The scalars whose value is only a first guess, each with the least and the largest that it may be.
    free: dict[Scalar, tuple[float, float]] = dataclasses.field(default_factory=dict)
    # The scalars that imitate the rounding of a reference that is gone, each with a sentence on it.
    imitations: dict[Scalar, str] = dataclasses.field(default_factory=dict)
    tables: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    nudge: float = 0.0

    def applied(self, unrolled: bool = False) -> Program:
        """The program with the new values. Scalars become inputs, so one compilation serves every value."""
        program = self.program.unrolled if unrolled else self.program
        if self.scalars or self.tables:
            values = dict(zip(program.block.inputs, program.inputs, strict=True))
            values |= {var: self.tables[id(x)] for var, x in values.items() if id(x) in self.tables}
            for use in _uses(program):
                if size := self.scalars.get(use.sited) or self.scalars.get(use.scalar):
                    size = min(size, float(np.finfo(np.float32).max))  # A fill may be the largest float.
                    values[use.var] = np.full(use.var.shape, math.copysign(size, use.value), np.float32)
            block = Block(list(values), program.block.ops, program.block.outputs)
            program = dataclasses.replace(program, block=block, inputs=list(values.values()), unroll=None)
        return nudged(program, self.nudge) if self.nudge else program

    def notes(self, with_guesses: bool) -> list[str]:
        """A sentence on each constant that had to change. Only a pass bears out the guesses."""
        places = {key: use.place for use in _uses(self.program) for key in (use.scalar, use.sited)}
        return [
            *(
                self.imitations.get(scalar) or _rounded(self.role, scalar, value, places[scalar])
                for scalar, value in self.scalars.items()
                if abs(value / scalar.size - 1) > _UNMOVED and (with_guesses or scalar not in self.free)
            ),
            *(
                f"only the {self.role} stores an array rounded: {described(var, self.program)}"
                for var, table in tables_of(self.program)
                if id(table) in self.tables
            ),
        ]


def _rounded(role: str, scalar: Scalar, value: float, place: str) -> str:
    both = f"it has {scalar.size:.6g} in {scalar.dtype} for {value:.5g}"
    return f"only the {role} rounds a constant: {both} ({place})"


def holds_half(program: Program) -> bool:
    return any(use.scalar.is_half for use in _uses(program))


def constants_of(program: Program) -> set[Scalar]:
    """Its constants, and in float32 the numbers that it computes from single numbers alone."""
    inputs = {var: x for var, x in zip(program.block.inputs, program.inputs, strict=True) if var.size == 1}
    known, ops = set(inputs), []
    for op in program.block.ops:
        is_known = all(var in known or var.literal is not None for var in op.inputs)
        is_small = all(var.size == 1 for var in op.outputs)
        if is_known and is_small and not op.bodies and kind_of(op) is not Kind.UNKNOWN:
            known.update(op.outputs)
            ops.append(op)
    outputs = [var for op in ops for var in op.outputs if var.dtype in HALF]
    scalars = dataclasses.replace(program, block=Block(list(inputs), ops, outputs), inputs=[*inputs.values()])
    sizes = [abs(x.value.item()) for x in run_stepwise(scalars, wide(32), use_numpy=True)] if outputs else []
    return {use.scalar for use in _uses(program)} | {Scalar(x, "float32") for x in sizes if 0 < x < math.inf}


def _uses(program: Program) -> Iterator[_Use]:
    """Each real constant of one element, whether it is written into the program or closed over."""
    readers = {var: op for op in reversed(list(program.block.walk())) for var in op.inputs}
    values = dict(list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :])
    values |= {var: var.literal for var in readers if var.literal is not None}
    for var, value in values.items():
        if var.size == 1 and var.dtype in (*HALF, np.float32):
            number = float(np.asarray(value, var.dtype).item())
            if 0 < abs(number) < math.inf:
                yield _Use(Scalar(abs(number), var.dtype.name), var, number, readers.get(var))


def restore_scalars(sides: Sequence[Restored], own: set[Scalar], others: set[Scalar]) -> None:
    """Give each side its lone constants, as a power of one of the other side's wherever that rounds to it."""
    sets = own, others
    lone = [(scalar, i) for i in range(len(sides)) for scalar in lone_scalars(sets[i], sets[1 - i])]
    values = [{scalar: scalar.size for scalar in sorted(scalars)} for scalars in sets]
    for scalar, i in sorted(lone, key=lambda pair: -pair[0].significand):
        forms = [(x**power, power) for power in _POWERS for x in values[1 - i].values()]
        found = [(x, power) for x, power in forms if scalar.rounds(x)] or [(scalar.size, 0.0)]
        if found[0][0] == scalar.size and scalar.is_plain:
            continue
        sides[i].scalars[scalar] = values[i][scalar] = found[0][0]
        # A root or a square may match by chance, and so may one of several numbers.
        if abs(found[0][1]) != 1 or any(abs(x / found[0][0] - 1) > _UNMOVED for x, _ in found):
            sides[i].free[scalar] = scalar.interval
    for i, side in enumerate(sides):
        _free_shared(side, sides[1 - i] if len(sides) == 2 else side, own & others, sets[1 - i] - sets[i])
    if len(sides) == 1:
        _imitate(sides[0], own - others, others)


def _free_shared(side: Restored, other: Restored, shared: set[Scalar], unrounded: set[Scalar]) -> None:
    """Free each use of a constant that the other side holds both rounded and not. It may stand for either.

    Adam multiplies by 0.1, and divides by 1 - 0.9, which one side may compute. An operation that the other
    side never applies the constant to is first taken to mean the unrounded number.
    """
    numbers = {s: x.size for s in shared for x in sorted(unrounded) if s.is_half and s.rounds(x.size)}
    roles = {use.role for use in _uses(other.program)}
    for use in _uses(side.program):
        size = use.scalar.size
        if (number := numbers.get(use.scalar, size)) != size:
            side.scalars[use.sited] = size if use.role in roles else number
            side.free[use.sited] = min(size, number), max(size, number)


def free_factors_of_one(side: Restored, other: Restored) -> list[str]:
    """Free each factor of 1, which is what bfloat16 makes of a decay such as 0.999. Returns their places."""
    roles = {use.role for use in _uses(other.program)} if other is not side else set()
    ones = [use for use in _uses(side.program) if use.scalar.is_half and use.value == 1]
    lone = [
        use for use in ones if use.role[1] == "mul" and use.role not in roles and use.sited not in side.free
    ]
    for use in lone:
        side.scalars[use.sited], side.free[use.sited] = 1.0, use.scalar.interval
    return [use.place for use in lone]


def _imitate(side: Restored, lone: set[Scalar], others: set[Scalar]) -> None:
    """A reference that is gone cannot be restored, so let the candidate round the numbers that it rounded."""
    forms = [(other, power) for power in _POWERS for other in sorted(others) if other.is_half]
    for use in _uses(side.program):
        size = side.scalars.get(use.scalar, use.scalar.size)
        for other, power in forms if use.scalar in lone else ():
            if other.rounds(size**power):
                if abs((value := other.size ** (1 / power)) / size - 1) > _UNMOVED:
                    side.scalars[use.sited] = value
                    side.free[use.sited] = min(size, value), max(size, value)
                    side.imitations[use.sited] = _rounded("reference", other, size**power, use.place)
                break


def lone_scalars(own: set[Scalar], others: set[Scalar]) -> list[Scalar]:
    """The half-precision constants of one side that may stand for a number which the other has unrounded.

    One number is rounded alike on both sides. So a constant is left out if the other side has it, and also
    if the other side has its neighbour, as with 1/127 for 1/128: those were two numbers.
    """
    rivals = others - own
    return sorted(
        scalar
        for scalar in own - others
        if scalar.is_half
        and not any(
            r.dtype == scalar.dtype and abs(r.size / scalar.size - 1) <= 2 * unit_roundoff(r.dtype)
            for r in rivals
        )
    )


def fit(sides: Sequence[Restored], expected: Leaves, noise: Noise, bits: int) -> int:
    """Move the sides' free scalars, each within its bounds, so that the candidate agrees best.

    It is held to the second side if there is one, and else to `expected`. Returns how many elements
    the scalars can move.
    """
    unknowns = [(side, scalar) for side in sides for scalar in side.free]
    low, high = np.array([np.divide(side.free[scalar], scalar.size) - 1 for side, scalar in unknowns]).T
    # Where two constants could do the same, the one with more bits is the one to move.
    prior = np.array([scalar.significand for _, scalar in unknowns]) * (high - low)

    def misfit(moves: np.ndarray) -> np.ndarray:
        for (side, scalar), move in zip(unknowns, moves, strict=True):
            side.scalars[scalar] = scalar.size * (1 + move)
        actual, *theirs = (wide_outputs(side.applied(), bits) for side in sides)
        return sigmas_between(actual, theirs[0] if theirs else expected, noise)

    moves = np.array([side.scalars[scalar] / scalar.size - 1 for side, scalar in unknowns])
    errors = misfit(moves)
    slopes = np.stack([(misfit(moves + step) - errors) / step.sum() for step in np.diag((high - low) / 8)], 1)
    for _ in range(_ROUNDS):
        system = np.vstack([slopes, np.diag(1 / prior)]), -np.concatenate([errors, moves / prior])
        moves = moves + optimize.lsq_linear(*system, bounds=(low - moves, high - moves), method="bvls").x
        before, errors = errors, misfit(moves)
        if np.linalg.norm(errors) > np.linalg.norm(before) / 2:
            break
    return int(np.count_nonzero(slopes.any(1)))


def sigmas_between(actual: Leaves, expected: Leaves, noise: Noise) -> np.ndarray:
    """Signed differences in sigmas, for a sample of each leaf. Those that are not finite count as 0."""
    parts = [np.zeros(0)]
    for path, leaf in noise.leaves.items():
        if leaf.sigma is not None and path in actual and path in expected:
            sample = slice(None, None, (leaf.sigma.codes.size // _FITTED_ELEMENTS) | 1)
            ours, theirs = (widened(side[path].value.reshape(-1)[sample]) for side in (actual, expected))
            with np.errstate(all="ignore"):
                parts.append(
                    ((ours - theirs) / leaf.sigma.table[leaf.sigma.codes.reshape(-1)[sample]]).view(float)
                )
    return np.nan_to_num(np.concatenate(parts), nan=0.0, posinf=0.0, neginf=0.0)


def with_table_noise(noise: Noise, side: Restored, tables: Tables, bits: int) -> Noise:
    """`noise`, and what the rounding of some tables adds to it."""
    start = wide_outputs(side.applied(), bits)
    variances = {
        path: np.square(leaf.sigma.flat())
        for path, leaf in noise.leaves.items()
        if leaf.sigma and path in start
    }
    for seed in range(_TABLE_SAMPLES):
        moved = wide_outputs(
            dataclasses.replace(side, tables=side.tables | _shaken(tables, seed)).applied(), bits
        )
        for path, variance in variances.items():
            with np.errstate(all="ignore"):
                off = np.abs(widened(moved[path].value) - widened(start[path].value))
            variance += np.square(np.nan_to_num(off, posinf=0.0)) / _TABLE_SAMPLES
    leaves = {
        path: dataclasses.replace(
            noise.leaves[path], sigma=Levels.of(np.sqrt(variance).reshape(start[path].value.shape))
        )
        for path, variance in variances.items()
    }
    return dataclasses.replace(noise, leaves={**noise.leaves, **leaves})


def _shaken(tables: Tables, seed: int) -> dict[int, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        id(table): np.asarray(table, np.float32)
        * (1 + rng.standard_normal(var.shape, np.float32) * np.float32(ROUNDING * unit_roundoff(var.dtype)))
        for var, table in tables
    }


def with_constants(truth: Baseline, program: Program) -> Baseline:
    """A wide result with what a pin must keep of its reference's constants."""
    assert truth.noise is not None
    reach = 0.0
    if tables := lone_tables(program, None):
        moved = wide_outputs(Restored("reference", program, tables=_shaken(tables, 0)).applied(), 32)
        reach = float(f"{np.abs(sigmas_between(moved, truth.expected, truth.noise)).max(initial=0):.2g}")
    scalars = tuple(scalar[:2] for scalar in sorted(constants_of(program)))
    return dataclasses.replace(truth, constants=scalars, tables=summary(program)._replace(reach=reach))
