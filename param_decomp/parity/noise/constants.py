"""Constants that were rounded to half precision before the program ran, and on one side only.

In bfloat16 a jaxpr holds `x * 0.1` as `x * 0.10009765625`, while `x / 10` is exact. No wide run undoes that,
and counting it as noise would hide every bug of its size. So each such constant is restored: to a value that
the other program has, or else to whatever value within its rounding makes the two agree best.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from ..comparison.host import widened
from ..comparison.trees import Leaves
from ..engine.arithmetic import wide
from ..engine.rules.rule import ROUNDING, Kind
from ..engine.rules.table import kind_of
from ..engine.rules.widths import HALF, unit_roundoff
from ..engine.stepwise import Sighting, run_stepwise
from ..programs.program import Block, Op, Program, Var
from .baseline import Baseline
from .levels import Constant, Levels, Noise
from .samples import place_of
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
# Runs with a table's rounding drawn anew. They give its effect to within a quarter.
_TABLE_SAMPLES = 8


Tables = list[tuple[Var, Any]]
"""Arrays that a program closes over, each with its variable."""


class Scalar(NamedTuple):
    """A constant's magnitude, and the name of its dtype. With a `place`, only its use there is meant."""

    size: float
    dtype: str
    place: str = ""

    def rounds(self, value: float) -> bool:
        """Whether it is what `value` rounds to."""
        with np.errstate(over="ignore"):
            return float(np.asarray(value).astype(self.dtype)) == self.size

    @property
    def roundoff(self) -> float:
        return unit_roundoff(self.dtype)

    @property
    def significand(self) -> int:
        """Its bits as an odd number. Of 0.1 and 10, the one with more bits is the one that was rounded."""
        numerator = self.size.as_integer_ratio()[0]
        return numerator // (numerator & -numerator)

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
    def placed(self) -> Scalar:
        return self.scalar._replace(place=place_of(self.reader) if self.reader else "an output")

    @property
    def role(self) -> tuple[Scalar, str]:
        return self.scalar, self.reader.name if self.reader else ""


@dataclasses.dataclass
class Restored:
    """New values for some of one side's constants. Tables are known by the `id` of the stored array."""

    role: str
    program: Program
    scalars: dict[Scalar, float] = dataclasses.field(default_factory=dict)
    tables: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def applied(self, unrolled: bool = False) -> Program:
        """The program with the new values. Scalars become inputs, so one compilation serves every value."""
        program = self.program.unrolled if unrolled else self.program
        if not self.scalars and not self.tables:
            return program
        values = dict(zip(program.block.inputs, program.inputs, strict=True))
        values |= {var: self.tables[id(x)] for var, x in values.items() if id(x) in self.tables}
        for use in _uses(program):
            if size := self.scalars.get(use.scalar) or self.scalars.get(use.placed):
                values[use.var] = np.full(use.var.shape, math.copysign(size, use.value), np.float32)
        block = Block(list(values), program.block.ops, program.block.outputs)
        return dataclasses.replace(program, block=block, inputs=list(values.values()), unroll=None)

    def notes(self) -> list[str]:
        """A sentence on each constant that had to change."""
        places = {use.scalar: use.placed.place for use in _uses(self.program)}
        return [
            *(
                f"only the {self.role} rounds a constant: it has {scalar.size:.6g} in {scalar.dtype} for "
                f"{value:.5g} ({scalar.place or places[scalar]})"
                for scalar, value in self.scalars.items()
                if scalar.is_half and abs(value / scalar.size - 1) > scalar.roundoff / 64
            ),
            *(
                f"only the {self.role} stores an array rounded: {described(var, self.program)}"
                for var, table in _tables(self.program)
                if id(table) in self.tables
            ),
        ]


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
    sizes = [abs(x.value.item()) for x in run_stepwise(scalars, wide(32))] if outputs else []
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


def _tables(program: Program) -> Tables:
    """The arrays in half precision that a program closes over."""
    constants = list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :]
    return [(var, value) for var, value in constants if var.size > 1 and var.dtype in HALF]


def described(var: Var, program: Program) -> str:
    reader = next((op for op in program.block.walk() if var in op.inputs), None)
    return f"{var.dtype}{list(var.shape)}" + (f", read by {place_of(reader)}" if reader else "")


def restore_scalars(sides: Sequence[Restored], own: set[Scalar], others: set[Scalar]) -> None:
    """Give each side its lone constants, as a power of one of the other side's wherever that rounds to it."""
    sets = own, others
    lone = [(scalar, i) for i in range(len(sides)) for scalar in _lone_scalars(sets[i], sets[1 - i])]
    values = [{scalar: scalar.size for scalar in sorted(scalars)} for scalars in sets]
    for scalar, i in sorted(lone, key=lambda pair: -pair[0].significand):
        forms = (value**power for power in _POWERS for value in values[1 - i].values())
        value = next(filter(scalar.rounds, forms), scalar.size)
        if value != scalar.size or scalar.significand > _PLAIN:
            sides[i].scalars[scalar] = values[i][scalar] = value
    for i, side in enumerate(sides):
        other = sides[1 - i].program if len(sides) == 2 else None
        side.scalars |= _shared_uses(side.program, other, own & others, sets[1 - i] - sets[i])


def _shared_uses(
    program: Program, other: Program | None, shared: set[Scalar], unrounded: set[Scalar]
) -> dict[Scalar, float]:
    """The uses of each constant that the other side holds both rounded and not. Each may stand for either.

    Adam multiplies by 0.1, and divides by 1 - 0.9, which one side may compute. An operation that the other
    side never applies the constant to is taken to mean the unrounded number.
    """
    numbers = {s: x.size for s in shared for x in sorted(unrounded) if s.is_half and s.rounds(x.size)}
    roles = {use.role for use in _uses(other or program)}
    return {
        use.placed: use.scalar.size if use.role in roles else numbers[use.scalar]
        for use in _uses(program)
        if numbers.get(use.scalar, use.scalar.size) != use.scalar.size
    }


def _lone_scalars(own: set[Scalar], others: set[Scalar]) -> list[Scalar]:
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
            r.dtype == scalar.dtype and abs(r.size / scalar.size - 1) <= 2 * r.roundoff for r in rivals
        )
    )


def fit(sides: Sequence[Restored], expected: Leaves, noise: Noise, bits: int) -> int:
    """Move the sides' scalars, each within its rounding, so that the candidate agrees best.

    It is held to the second side if there is one, and else to `expected`. Returns how many elements
    the scalars can move.
    """
    unknowns = [(side, scalar) for side in sides for scalar in side.scalars]
    bound = np.array([scalar.roundoff for _, scalar in unknowns])
    # Where two constants could do the same, the one with more bits is the one to move.
    prior = np.array([scalar.significand for _, scalar in unknowns]) * bound**2

    def misfit(moves: np.ndarray) -> np.ndarray:
        for (side, scalar), move in zip(unknowns, moves, strict=True):
            side.scalars[scalar] = scalar.size * (1 + move)
        actual, *theirs = (wide_outputs(side.applied(), bits) for side in sides)
        return sigmas_between(actual, theirs[0] if theirs else expected, noise)

    moves = np.array([side.scalars[scalar] / scalar.size - 1 for side, scalar in unknowns]).clip(
        -bound, bound
    )
    errors = misfit(moves)
    slopes = np.stack([(misfit(moves + step) - errors) / step.sum() for step in np.diag(bound / 16)], 1)
    for _ in range(_ROUNDS):
        system = np.vstack([slopes, np.diag(1 / prior)]), -np.concatenate([errors, moves / prior])
        moves = moves + optimize.lsq_linear(*system, bounds=(-bound - moves, bound - moves), method="bvls").x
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


def lone_tables(own: Program, other: Program | None) -> Tables:
    """The half-precision arrays that hold fractions, and that the other side does not hold in any layout."""
    tables = [(var, table, np.asarray(table)) for var, table in _tables(own)]
    held = [np.asarray(table) for _, table in _tables(other)] if other else []
    known = np.concatenate([np.zeros(0, np.uint64), *(sums for table in held for sums in _line_sums(table))])
    return [
        (var, table)
        for var, table, array in tables
        if not any(np.isin(sums, known).all() for sums in _line_sums(array))
        and (array != np.round(array)).any()
    ]


def _line_sums(table: np.ndarray) -> list[np.ndarray]:
    """For each axis, a hash of each line along it. Stacking, transposing or joining leaves one whole."""
    bits = _hashed(table)
    return [bits.sum(axis, np.uint64).reshape(-1) for axis in range(table.ndim) if table.shape[axis] > 1]


def _hashed(table: Any) -> Any:
    bits = np.asarray(table).view(np.uint16).astype(np.uint32) * np.uint32(0x9E3779B1)  # The golden ratio.
    return np.square(bits ^ (bits >> np.uint32(15)))


def unrounded_tables(tables: Tables, other: Program) -> dict[int, np.ndarray]:
    """For each table that rounds a value of the other program, that value."""
    found: dict[int, tuple[float, np.ndarray]] = {}

    def look(seen: Sighting) -> None:
        for var, table in tables:
            if seen.value.size != var.size or seen.value.dtype != np.float32:
                continue
            stored = np.asarray(table).astype(np.float32)
            # The other side's float32 arithmetic leaves errors of up to about 1e-5 in a table of angles.
            allowed = unit_roundoff(var.dtype) * np.abs(stored) + 1e-5 * np.abs(stored).max()
            for value in (seen.value.reshape(var.shape), seen.value.T.reshape(var.shape)):
                off = np.abs(value - stored)
                if (off <= allowed).all() and off.sum() < found.get(id(table), (np.inf,))[0]:
                    found[id(table)] = float(off.sum()), value

    if tables:
        run_stepwise(other, wide(32), watch=look)
    return {key: value for key, (_, value) in found.items()}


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


def digest(program: Program) -> int:
    """Equal for programs that hold the same half-precision arrays, in any layout."""
    return sum(int(_hashed(table).sum(dtype=np.uint64)) for _, table in lone_tables(program, None)) % 2**52


def with_constants(truth: Baseline, program: Program) -> Baseline:
    """A wide result with what a pin must keep of its reference's constants."""
    assert truth.noise is not None
    noise, scalars = truth.noise, sorted(constants_of(program))
    side = Restored("reference", program, {scalar: scalar.size for scalar in scalars if scalar.is_half})

    def reach(**changes: Any) -> float:
        start, moved = (
            wide_outputs(each.applied(), 32) for each in (side, dataclasses.replace(side, **changes))
        )
        return float(f"{np.abs(sigmas_between(moved, start, noise)).max(initial=0):.2g}")

    reaches = {s: reach(scalars=side.scalars | {s: s.size * (1 + s.roundoff)}) for s in side.scalars}
    tables = lone_tables(program, None)
    return dataclasses.replace(
        truth,
        constants=tuple(Constant(*scalar[:2], reaches.get(scalar, 0.0)) for scalar in scalars),
        tables=(digest(program), reach(tables=_shaken(tables, 0)) if tables else 0.0),
    )
