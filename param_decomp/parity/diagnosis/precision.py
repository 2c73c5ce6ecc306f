"""Lost precision: which side of a mismatch is nearer the truth, and which line makes a candidate's error."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..accelerators import Accelerator
from ..comparison.host import rms_distance, to_host
from ..comparison.pairs import Pair
from ..comparison.trees import Path
from ..engine.arithmetic import wide
from ..engine.quirks import Quirk, obeys_accuracy
from ..engine.rules import rule
from ..noise.samples import Sampler
from ..noise.wide import cancellations, run_in_float64
from ..programs.program import Op, Program
from ..reports.divergence import Divergence, Place
from ..reports.findings import Finding, Kind
from .budget import Budget
from .overflow import Overflow, find_overflows
from .places import first_few_lines, place_at

Key = TypeVar("Key", bound=Hashable)

# A sum cancels if its terms are this many times its result, which costs it three bits.
_CANCELS = 8.0
# A sum that cancels magnifies the errors of its terms along with its own, and a long sum gives those up to 30
# times as much. So it is to blame if its own rounding is this share of the whole variance.
_SHARE_OF_CANCELLING = 1e-3
# A sum that stalls rounds one way at every step, and errs by tens of times its random noise. This ratio of
# the squared error to the magnified variance is 400 times that noise, which no rounding explains.
_BEYOND_ROUNDING = 1e4


class _Group(NamedTuple):
    """Some operations, and the variance that their noise alone gives one output."""

    ops: list[Op]
    variance: float


def where_precision_is_lost(candidate: Program, path: Path, actual: Any, budget: Budget) -> Divergence:
    """Find the line whose rounding moves one output most. `actual` is what the candidate gave for that."""
    factors = cancellations(candidate, 32, budget.spend)
    groups = _variance_by(
        lambda op: (op.source, factors.get(op, 0) > _CANCELS), Sampler(candidate), path, budget.spend
    )
    total, exact = (
        sum(group.variance for group in groups.values()),
        _in_float64(candidate, path, np.shape(actual)),
    )
    error = 0.0 if exact is None else rms_distance(to_host(actual), exact) ** 2 * exact.size
    is_beyond_rounding = error > _BEYOND_ROUNDING * total
    if is_beyond_rounding or not total > 0:
        nothing = np.zeros(np.shape(actual), bool)
        if overflow := find_overflows(candidate, path, nothing, budget).inverted:
            return describe_overflow(overflow, hints=("a later line divides by it, which gives zero",))
    if is_beyond_rounding:
        return Divergence(
            "No line can be named: the rounding of the candidate's traced operations is far too small to "
            "explain its output; try it without jit"
        )
    if not total > 0:
        return Divergence("No line can be named: no operation's rounding explains the lost precision")
    cancelling = [key for key in groups if key[1] and groups[key].variance >= _SHARE_OF_CANCELLING * total]
    source, cancels = key = max(cancelling or groups, key=lambda key: groups[key].variance)
    if cancels:
        op = max(groups[key].ops, key=factors.__getitem__)
        return Divergence(
            f"Precision is lost where terms cancel to 1/{factors[op]:.3g} of their size", place(op)
        )
    op = min(groups[key].ops, key=lambda op: (op.outputs[0].dtype.itemsize, -op.inputs[0].size))
    dtype = op.outputs[0].dtype
    share = sum(group.variance for (line, _), group in groups.items() if line == source) / total
    summary = f"Precision is lost in a line that rounds to {dtype}, and makes {share:.0%} of the error"
    return Divergence(summary, place(op))


def is_within_own_rounding(candidate: Program, pair: Pair) -> bool:
    """Return whether the reference is nearer the candidate's float64 run than the candidate itself is."""
    exact = _in_float64(candidate, pair.path, pair.expected.shape)
    return exact is not None and rms_distance(pair.expected, exact) < rms_distance(pair.actual, exact)


def describe_overflow(overflow: Overflow, hints: tuple[str, ...] = ()) -> Divergence:
    """Show the line that first makes an infinity or NaN."""
    if overflow.is_too_large:
        summary = f"The candidate first overflows {overflow.op.outputs[0].dtype} here"
    else:
        summary = "The candidate first makes an infinity or NaN here"
    first, *others = first_few_lines(
        place(op) for op in (overflow.op, *overflow.causes) if op.source or op is overflow.op
    )
    return Divergence(summary, first, hints=hints, other_suspects=tuple(others))


def with_overflow(parting: Divergence, overflow: Overflow) -> Divergence:
    """Add the line of an overflow to that where two programs part, or show it if that one is unknown."""
    if parting.candidate is None:
        return describe_overflow(overflow)
    if parting.confirmed or (own := place(overflow.op)).position == parting.candidate.position:
        return parting
    hint = f"the output's infinity or NaN is first made by {own.operation} at {own.position}"
    return dataclasses.replace(parting, hints=(*parting.hints, hint))


def where_device_loses_precision(candidate: Program, path: Path, device: Accelerator) -> Divergence | None:
    """Find the line at which a device moves one output most. None if ordinary rounding moves it more."""
    if path not in candidate.names or not (sampler := Sampler(candidate, device=device)).model.quirks:
        return None
    quirks = sampler.model.quirks
    groups = _variance_by(lambda op: (op.source, quirks[op]) if op in quirks else None, sampler, path)
    if device.is_simulated:  # Its ordinary rounding has passed on the CPU.
        groups.pop(None, None)
    if (worst := max(groups, key=lambda key: groups[key].variance, default=None)) is None:
        return None
    op = groups[worst].ops[0]
    cause, remedy = _cause_and_remedy(op, worst[1])
    return Divergence(f"Precision is lost where {device} {cause}", place(op), hints=(remedy,))


def place(op: Op) -> Place:
    """Give an operation's line, for a `Divergence`."""
    return place_at(None, op)


def nearer_the_truth(
    pair: Pair, candidate: Program | None, reference: Program | None, is_another: bool
) -> list[Finding]:
    """Measure both sides of one leaf against a float64 run. There is no finding if neither can be run so.

    `is_another` says that the leaf was found to have another formula.
    """
    path, name, actual, expected = pair
    if (truth := _in_float64(reference, path, expected.shape)) is not None:
        side = "reference"
    elif (truth := _in_float64(candidate, path, expected.shape)) is not None:
        side = "candidate"
    else:
        return []
    ours, theirs = rms_distance(actual, truth), rms_distance(expected, truth)
    if side == "candidate" and ours <= theirs:
        # A program is always near its own float64 run, so that run cannot speak for it.
        return [Finding(Kind.ROUNDING_DOES_NOT_EXPLAIN, name=name, moved=ours, left=theirs)]
    is_another = is_another and all(program and _can_widen(program) for program in (candidate, reference))
    return [
        Finding(
            Kind.NEARER_THE_TRUTH,
            name=name,
            truth=side,
            candidate=ours,
            reference=theirs,
            is_another=is_another,
        )
    ]


def _variance_by(
    key_of: Callable[[Op], Key], sampler: Sampler, path: Path, on_group: Callable[[], None] = lambda: None
) -> dict[Key, _Group]:
    """Group the operations that round, and give noise to one group at a time."""
    ops: dict[Key, list[Op]] = collections.defaultdict(list)
    for op in sampler.model.of_kind(rule.Kind.ROUNDING, rule.Kind.UNKNOWN):
        ops[key_of(op)].append(op)
    groups = {}
    for key, variance in zip(ops, sampler.variances_from(list(ops.values()), path), strict=True):
        on_group()
        groups[key] = _Group(ops[key], variance)
    return groups


def _cause_and_remedy(op: Op, quirk: Quirk) -> tuple[str, str]:
    if (product := quirk.product) and (product.unit or product.is_fast):
        return f"multiplies in {product}", 'give this product precision="highest"'
    if product:
        return (
            f"adds products of {product} with fewer bits than float32 has",
            'split the sum into shorter ones, or multiply in float32 with precision="highest"',
        )
    if not quirk.ulps:
        return "flushes subnormal float16 numbers to zero", "scale the values up, or compute in float32"
    remedy = f"call jax.lax.{op.name}(x, accuracy=jax.lax.AccuracyMode.HIGHEST)"
    return (
        f"computes {op.name} with an error of up to {quirk.ulps:,g} ulps",
        remedy if obeys_accuracy(op) else "write it with the functions that the reference uses",
    )


def _can_widen(program: Program) -> bool:
    """An operation without a rule keeps its rounding, and such a run is no truth to measure by."""
    return all(map(wide(64).can_widen, program.block.walk()))


def _in_float64(program: Program | None, path: Path, shape: tuple[int, ...]) -> Any:
    if not (program and path in program.names and _can_widen(program)):
        return None
    outputs = run_in_float64(program)
    return outputs[path] if outputs and outputs[path].shape == shape else None
