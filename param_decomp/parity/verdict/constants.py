"""A program's scalar constants, and the numbers that each may stand for.

In bfloat16 a jaxpr holds `x * 0.1` as `x * 0.10009765625`, while `x / 10` is exact. In float32,
1 - 0.999 ** n is off by 1e-5, since 0.999 is rounded before it cancels. No wide run undoes either, and to
count them as noise would hide every bug of their size. So each is left open, within an interval.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..engine.arithmetic import wide
from ..engine.facts import is_decimal
from ..engine.rules.rule import Kind
from ..engine.rules.table import kind_of
from ..engine.rules.widths import HALF, unit_roundoff
from ..engine.stepwise import run_stepwise
from ..noise.samples import place_of
from ..programs.dataflow import downstream
from ..programs.program import Block, Op, Program, Var

# The ways in which one program may write a number that the other has: x / 10 for x * 0.1, and so on.
_POWERS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
# A number of three bits or fewer, such as 0.5 or 10, is exact unless the other side shows otherwise. Only one
# rounded number in 32 comes out so short, and moving each of them would hide a small wrong factor.
_MOST_PLAIN = 7
# Numbers closer than this are one number, as float32 computes it in two ways.
_SAME = 1e-5
# The rounding of a float32 constant this near 1 is magnified ten times or more by 1 - c, or by c ** n.
_NEAR_ONE = 0.1


class Number(NamedTuple):
    """A constant's magnitude, and the name of its dtype. All its uses, on both sides, stand for one number.

    That holds less for a plain number, which a program has for many purposes. So there the name of the
    operation that reads it, the `reader`, tells numbers apart too.
    """

    size: float
    dtype: str
    reader: str = ""

    @property
    def is_half(self) -> bool:
        return np.dtype(self.dtype) in HALF

    @property
    def significand(self) -> int:
        """Its bits as an odd number. Of 0.1 and 10, the one with more bits is the one that was rounded."""
        numerator = self.size.as_integer_ratio()[0]
        return numerator // (numerator & -numerator)

    @property
    def is_plain(self) -> bool:
        return self.significand <= _MOST_PLAIN

    @property
    def interval(self) -> tuple[float, float]:
        """The least and the largest number that round to it."""
        own, ends = np.asarray(self.size, self.dtype), np.asarray([0, np.inf], self.dtype)
        below, above = np.nextafter(own, ends).astype(float)
        return (below + self.size) / 2, (self.size + min(above, 2 * self.size)) / 2

    @property
    def as_typed(self) -> float:
        """The shortest decimal that rounds to it, which is most likely what the user wrote."""
        decimals = (float(f"{self.size:.{digits}g}") for digits in range(1, 10))
        return next(decimal for decimal in decimals if self.is_rounding_of(decimal))

    def is_rounding_of(self, value: float) -> bool:
        with np.errstate(over="ignore"):
            return float(np.asarray(value).astype(self.dtype)) == self.size


class Use(NamedTuple):
    """One constant of a program, and the first operation that reads it."""

    number: Number
    var: Var
    value: float
    reader: Op | None

    @property
    def place(self) -> str:
        return place_of(self.reader) if self.reader else "an output"


class Interval(NamedTuple):
    """The values that a number may stand for, and the likeliest of them."""

    low: float
    high: float
    guess: float

    @classmethod
    def around(cls, guess: float, *others: float) -> "Interval":
        return cls(min([guess, *others]), max([guess, *others]), guess)

    @property
    def is_point(self) -> bool:
        return self.high <= self.low * (1 + _SAME)


@dataclasses.dataclass(frozen=True)
class Constants:
    """The constants of one side. Of a pinned reference that is gone only the `numbers` are known."""

    numbers: frozenset[Number]
    uses: tuple[Use, ...] = ()
    magnified: frozenset[Number] = frozenset()  # The float32 decimals whose rounding can show in an output.

    @classmethod
    def of(cls, program: Program) -> "Constants":
        uses, arithmetic = tuple(uses_of(program)), constant_arithmetic(program)
        magnified = (
            number
            for number, var, value, reader in uses
            if number.dtype == "float32"
            and is_decimal(dataclasses.replace(var, literal=value))
            and (abs(number.size - 1) <= _NEAR_ONE or reader in arithmetic)
        )
        numbers = frozenset({use.number for use in uses} | _computed_numbers(program))
        return cls(numbers, uses, frozenset(magnified))

    @classmethod
    def from_pin(cls, constants: Iterable[tuple[float, str]]) -> "Constants":
        return cls(frozenset(Number(*constant) for constant in constants))

    def holds(self, number: Number) -> bool:
        return number in self.numbers or Number(number.size, number.dtype) in self.numbers

    @property
    def roles(self) -> set[tuple[Number, str]]:
        """Each rounded number in half precision, with each kind of operation that reads it."""
        rounded = (use for use in self.uses if use.number.is_half and not use.number.is_plain)
        return {(use.number, use.reader.name if use.reader else "") for use in rounded}


def uses_of(program: Program) -> Iterator[Use]:
    """Yield each real constant of one element, whether it is written into the program or closed over."""
    readers = {var: op for op in reversed(list(program.block.walk())) for var in op.inputs}
    values = dict(list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :])
    values |= {var: var.literal for var in readers if var.literal is not None}
    for var, value in values.items():
        if var.size == 1 and var.dtype in (*HALF, np.float32):
            signed, reader = float(np.asarray(value, var.dtype).item()), readers.get(var)
            if 0 < abs(signed) < math.inf:
                number = Number(abs(signed), var.dtype.name)
                if number.is_plain and number.is_half and reader:
                    number = number._replace(reader=reader.name)
                yield Use(number, var, signed, reader)


def constant_arithmetic(program: Program) -> set[Op]:
    """Find the float32 operations on single numbers that come from constants and integers alone."""
    known = {var for var in program.block.inputs[program.arguments :] if var.size == 1}
    ops = set()
    for op in program.block.walk():
        if op.bodies or [(var.dtype, var.size) for var in op.outputs] != [(np.float32, 1)]:
            continue
        floats = [var for var in op.inputs if is_inexact(var.dtype)]
        is_constant = all(x.dtype == np.float32 and (x.literal is not None or x in known) for x in floats)
        if is_constant and all(x.size == 1 for x in op.inputs) and kind_of(op) in (Kind.EXACT, Kind.ROUNDING):
            known.update(op.outputs)
            ops.add(op)
    return ops


def open_numbers(ours: Constants, theirs: Constants) -> dict[Number, Interval]:
    """Give each constant of two programs that may have been rounded the values that it may stand for."""
    intervals = {number: Interval.around(number.as_typed) for number in ours.magnified | theirs.magnified}
    rounded = {use.number for use in (*ours.uses, *theirs.uses) if use.number.is_half}
    # A number with many bits was surely rounded, so it is read first, and the others by it.
    # One that is still open on one side is read again, by what has been learnt of the later ones.
    ordered = sorted(rounded, key=lambda number: (-number.significand, number))
    for position, number in enumerate(2 * ordered):
        is_open = number in intervals and not (number.is_plain or intervals[number].is_point)
        if position >= len(ordered) and not (is_open and ours.holds(number) != theirs.holds(number)):
            continue
        others = [other for side, other in ((ours, theirs), (theirs, ours)) if side.holds(number)]
        if interval := _interval_of(number, others, intervals, ours.numbers & theirs.numbers):
            intervals[number] = interval
    return intervals


def imitations(
    ours: Constants, pinned: Constants, known: Mapping[Number, Interval]
) -> dict[Number, Interval]:
    """Let the candidate round a number as the reference did, which is gone and cannot be read otherwise."""
    lost, intervals = sorted(number for number in pinned.numbers if number.is_half), {}
    for number in sorted({use.number for use in ours.uses if not pinned.holds(use.number)}):
        own = known.get(number, Interval.around(number.size))
        forms = (
            x.size ** (1 / power) for power in _POWERS for x in lost if x.is_rounding_of(own.guess**power)
        )
        if abs((imitation := next(forms, own.guess)) / own.guess - 1) > _SAME:
            intervals[number] = Interval.around(imitation, own.low, own.high)
    return intervals


def factors_of_one(ours: Constants, theirs: Constants) -> dict[Number, Interval]:
    """Open each factor of 1 that only one side has, since that is what bfloat16 makes of a decay of 0.999."""
    ones = {use.number for use in (*ours.uses, *theirs.uses) if use.number[::2] == (1, "mul")}
    return {
        one: Interval(*one.interval, 1.0) for one in ones if (one in ours.numbers) != (one in theirs.numbers)
    }


def has_moved(number: Number, value: float) -> bool:
    return abs(value / number.size - 1) > _SAME


def _interval_of(
    number: Number, others: list[Constants], known: Mapping[Number, Interval], shared: frozenset[Number]
) -> Interval | None:
    """Read a half-precision number by the constants of the `others`. None if it is to be taken as it is."""
    is_shared = len(others) == 2
    rivals = sorted({x for side in others for x in side.numbers if x[:2] != number[:2]})
    # One number is rounded alike on both sides, so neighbours such as 1/127 and 1/128 were two numbers.
    if not is_shared and any(_are_neighbours(number, x) for x in rivals if x not in shared):
        return None
    sources = [(x, known[x].guess if x in known else x.size) for x in rivals]
    forms = [(x, value**power, power) for power in _POWERS for x, value in sources]
    matches = [(x, value, power) for x, value, power in forms if number.is_rounding_of(value)]
    values = [value for _, value, _ in matches]
    if number.is_plain:
        if is_shared or not any(has_moved(number, value) for value in values):
            return None
        is_clear = abs(matches[0][2]) == 1 and all(has_moved(number, value) for value in values)
        return Interval.around(values[0] if is_clear else number.size, number.size, *values)
    if not matches:
        return Interval(*number.interval, number.as_typed)
    # A root or a square may match by chance, and so may one of several numbers. A number that both sides
    # hold is best known by one that was not rounded itself.
    source, guess, power = matches[0]
    is_sure = abs(power) == 1 and Interval.around(*values).is_point
    if is_shared and source.is_half and not source.is_plain:
        return Interval(*number.interval, number.as_typed)
    return Interval.around(guess) if is_sure else Interval(*number.interval, guess)


def _are_neighbours(one: Number, other: Number) -> bool:
    return one.dtype == other.dtype and abs(other.size / one.size - 1) <= 2 * unit_roundoff(one.dtype)


def _computed_numbers(program: Program) -> set[Number]:
    """Compute in float32 the half-precision numbers that a program makes of single numbers alone."""
    inputs = {var: x for var, x in zip(program.block.inputs, program.inputs, strict=True) if var.size == 1}
    known, ops = set(inputs), []
    for op in program.block.ops:
        is_known = all(var in known or var.literal is not None for var in op.inputs)
        is_small = all(var.size == 1 for var in op.outputs)
        if is_known and is_small and not op.bodies and kind_of(op) is not Kind.UNKNOWN:
            known.update(op.outputs)
            ops.append(op)
    # A copy of a constant is no other number than that constant.
    computed = downstream(Block([], ops, []), (var for op in ops if _computes(op) for var in op.outputs))
    outputs = [var for op in ops for var in op.outputs if var.dtype in HALF and var in computed]
    if not outputs:
        return set()
    scalars = dataclasses.replace(program, block=Block([*inputs], ops, outputs), inputs=[*inputs.values()])
    sizes = (abs(x.value.item()) for x in run_stepwise(scalars, wide(32), use_numpy=True))
    return {Number(size, "float32") for size in sizes if 0 < size < math.inf}


def _computes(op: Op) -> bool:
    return kind_of(op) is not Kind.EXACT or any(var.dtype not in HALF for var in op.inputs)
