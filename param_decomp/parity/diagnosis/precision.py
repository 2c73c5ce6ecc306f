"""Lost precision: which side of a mismatch is nearer the truth, and which line makes a candidate's error."""

import collections
from typing import Any

import numpy as np

from ..comparison.host import to_host, widened
from ..comparison.pairs import Pair
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import wide
from ..engine.rules.rule import Kind
from ..engine.rules.table import rule_of
from ..engine.stepwise import SeenValue, run_stepwise
from ..noise.estimate import rms
from ..noise.samples import Sampler
from ..noise.wide import in_float64
from ..programs.program import Op, Program
from ..programs.source import Source
from ..reports.divergence import Divergence, Place
from .trail import Budget

# A sum cancels if its terms are this many times its result, which costs it three bits.
_CANCELS = 8.0
# A sum that cancels magnifies the errors of its terms along with its own, and a long sum gives those up to 30
# times as much. So it is to blame if its own rounding is this share of the whole variance.
_SHARE_OF_CANCELLING = 1e-3
# A sum that stalls rounds one way at every step, and errs by tens of times its random noise. This ratio of
# the squared error to the magnified variance is 400 times that noise, which no rounding explains.
_BEYOND_ROUNDING = 1e4


def where_precision_is_lost(candidate: Program, path: Path, actual: Any, budget: Budget) -> Divergence:
    """The line whose rounding moves one output most, found by giving noise to one line at a time.

    `actual` is what the candidate gave for that output.
    """
    sampler, factors = Sampler(candidate), _cancellations(candidate, budget)
    groups: dict[tuple[Source | None, bool], list[Op]] = collections.defaultdict(list)
    for op in sampler.model.of_kind(Kind.ROUNDING, Kind.UNKNOWN):
        groups[op.source, factors.get(op, 0) > _CANCELS].append(op)
    variances = {}
    for key, variance in zip(groups, sampler.variances_from(list(groups.values()), path), strict=True):
        budget.spend()
        variances[key] = variance
    total, exact = sum(variances.values()), _exact(candidate, path, np.shape(actual))
    if exact is not None and _distance(to_host(actual), exact) ** 2 * exact.size > _BEYOND_ROUNDING * total:
        return Divergence(
            "The line cannot be told: the candidate's own operations do not give its output. Either the "
            "compiler miscompiled it, it depends on hidden state, or a kernel differs from its rule"
        )
    if not total > 0:
        return Divergence(
            "The line that loses the precision cannot be told: no operation's rounding explains it"
        )
    cancelling = [key for key in groups if key[1] and variances[key] >= _SHARE_OF_CANCELLING * total]
    source, cancels = key = max(cancelling or groups, key=variances.__getitem__)
    if cancels:
        op = max(groups[key], key=factors.__getitem__)
        summary = f"Precision is lost where terms cancel to 1/{factors[op]:.3g} of their size"
    else:
        op = min(groups[key], key=lambda op: (op.outputs[0].dtype.itemsize, -op.inputs[0].size))
        share = sum(variance for (line, _), variance in variances.items() if line == source) / total
        dtype = op.outputs[0].dtype
        summary = f"Precision is lost in a line that rounds to {dtype}, and makes {share:.0%} of the error"
    line = (source.file, source.line, source.text) if source else ("", 0, "")
    return Divergence(
        summary,
        Place(
            *line, op.name, None, op.scope, tuple(str(caller) for caller in op.stack[1:2] if caller != source)
        ),
    )


def _cancellations(program: Program, budget: Budget) -> dict[Op, float]:
    """For each addition or subtraction, how many times larger than its result its smaller term is."""
    terms: dict[Op, float] = collections.defaultdict(float)
    results: dict[Op, float] = collections.defaultdict(float)

    def size(seen: SeenValue) -> float:
        budget.spend()
        own = rms(seen.value) if is_inexact(seen.var.dtype) and seen.op and not seen.op.bodies else np.inf
        if seen.op and rule_of(seen.op).neutral == 0 and np.isfinite(min(own, *seen.parents)):
            terms[seen.op] += min(seen.parents)
            results[seen.op] += own
        return own

    run_stepwise(program, wide(32), watch=size, use_numpy=True)
    return {op: terms[op] / result for op, result in results.items() if 0 < result < np.inf > terms[op]}


def nearer_the_truth(pair: Pair, candidate: Program | None, reference: Program | None) -> str | None:
    """A sentence on one leaf; None where neither program can run in float64."""
    path, _, actual, expected = pair
    ours, theirs = (_exact(program, path, expected.shape) for program in (candidate, reference))
    truth, program = (theirs, reference) if theirs is not None else (ours, candidate)
    if truth is None or program is None:
        return None
    off = {"candidate": _distance(actual, truth), "reference": _distance(expected, truth)}
    nearer = min(off, key=off.__getitem__)
    verdict = (
        f"the {nearer} is nearer the truth" if max(off.values()) > 2 * off[nearer] else "neither is nearer"
    )
    sentence = (
        f"against the {'reference' if program is reference else 'candidate'} run in float64, "
        f"{program.names[path]} is off by {off['candidate']:.2g} in the candidate and {off['reference']:.2g} "
        "in the reference (root mean square)"
    )
    if theirs is None and nearer == "candidate":
        # A program is always near its own float64 run, so that run cannot speak for it.
        return (
            f"in float64 the candidate's {program.names[path]} moves by {off['candidate']:.2g} and is still "
            f"{off['reference']:.2g} from the reference's (root mean square): its own rounding does not "
            "explain the gap"
        )
    if ours is None or theirs is None:
        return f"{sentence}: {verdict}"
    if _distance(ours, theirs) < 0.1 * _distance(actual, expected):
        return (
            f"{sentence}: {verdict}. In float64 the two agree, so the formula is right and precision is lost"
        )
    return f"{sentence}: {verdict}. They differ in float64 too, so they compute different things"


def _exact(program: Program | None, path: Path, shape: tuple[int, ...]) -> Any:
    # An operation without a rule keeps its rounding, and such a run is no truth to measure by.
    can_run = program and path in program.names and all(map(wide(64).can_widen, program.block.walk()))
    outputs = in_float64(program) if program and can_run else None
    return outputs[path].value if outputs and outputs[path].value.shape == shape else None


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return rms(widened(one) - widened(other))
