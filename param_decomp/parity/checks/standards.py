"""Building the `Standard` of a reference: run it, measure it, and refuse it if it cannot be trusted."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.host import rms, rms_distance, to_host
from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaf, Leaves, Path
from ..comparison.where import apply_masks, require_fit
from ..engine.arithmetic import PLAIN
from ..engine.costs import costs_of
from ..engine.noise_model import NoiseModel
from ..engine.rules import rule
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..engine.stepwise import TooManySteps, run_stepwise
from ..errors import PreconditionFailed
from ..files.cache import measure_noise
from ..noise.levels import LeafNoise
from ..noise.samples import SAMPLES, distance
from ..noise.wide import Values, obstacles_to_widening
from ..programs.calls import output_leaves
from ..programs.edits import keep_outputs
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from ..verdict.decide import CERTAIN_FAILURE, cannot_judge
from ..verdict.judge import Judgement, judge
from ..verdict.scores import score_roughly
from ..verdict.standard import Standard, WideResult
from .alignment import narrow_like
from .justified import justified_noise
from .sides import Side, copy_to_host

# Two orders of 1,000 terms differ by about 0.43 √(2 · 1000 / 2) = 14 roundoffs of a typical total, and the
# worst element by four times that.
_ATOMIC_ROUNDOFFS = 56
# A result that half precision has moved by this share of its size says little about the formula.
_MOST_BIAS = 0.1
# A leaf whose relative noise is within ten times of being swamped is left to the full measurement.
_CALM = 2e-3
# With this many samples, the largest error among up to so many elements is seldom beyond its share by chance.
_ENOUGH = {8: 20_000, 16: 20_000_000}
# The full measurement excuses a few times the furthest move that it sees, and a few runs may see less.
_BEYOND_FLIPS = 30.0


def standard_of(reference: Side) -> Standard:
    """Run and measure a reference in full. Raises `PreconditionFailed` to refuse it.

    A real device adds its noise. Under a simulated one the standard is the CPU's.
    """
    __tracebackhide__ = True
    standard = Standard(reference.expected())
    if not reference.options.is_fixed:
        try:
            standard = with_wide_result(measure_reference(reference), reference)
        except Untraceable as error:
            _require_repeatable(reference)
            standard = standard.with_caveats(_untraceable(reference, error))
    return standard.with_caveats(*reference.notices.caveats)


def standard_of_values(values: Any, reference: Side) -> Standard:
    """Make the standard of outputs that were made elsewhere. The reference only lends its noise."""
    __tracebackhide__ = True
    options = reference.options
    if options.grad:
        raise ValueError("grad=True cannot go with expected=: put the gradients among the expected outputs.")
    require_fit(output_leaves(values), options.where)
    standard = Standard(copy_to_host(apply_masks(output_leaves(values), options.where)))
    if not options.is_fixed:
        standard = Standard(narrow_like(standard.expected, None))
        try:
            noise = justified_noise(reference.measurable_program(standard.expected), standard.expected)
            standard = Standard(standard.expected, noise, caveats=(Finding(Kind.MADE_ELSEWHERE),))
        except Untraceable as error:
            standard = standard.with_caveats(_untraceable(reference, error))
    return standard.with_caveats(*reference.notices.caveats)


def rough_standards(reference: Side, candidate: Side) -> Iterator[Standard]:
    """Yield standards from 8 or 16 samples and then from 32, which settle most checks at little cost.

    Their limits are those of the full measurement, and their sigma is as large or smaller, but for the luck
    of the draw. There are none where the reference needs a closer look, or nothing would be saved.
    """
    __tracebackhide__ = True
    if reference.options.is_fixed or reference.device:
        return
    expected, outputs = reference.expected(), candidate.outputs()
    try:
        program = reference.measurable_program(expected)
        model, costs = NoiseModel(program.block), costs_of(program.block, is_noisy=True, lanes=SAMPLES + 1)
        if model.of_kind(rule.Kind.UNKNOWN) or (costs.with_numpy > costs.compiled > 2 * costs.running):
            return
        # A test against an infinity is the only decision that no rounding can flip.
        can_flip = not all(
            any(x.literal is not None and np.isinf(x.literal) for x in op.inputs) for op in model.decisions
        )
        for samples in _sample_counts(program, expected, outputs):
            try:
                standard = with_wide_result(measure_reference(reference, samples), reference)
            except PreconditionFailed:  # A few samples can refuse a sound reference, so more are taken.
                continue
            if _is_calm(standard):
                standard = dataclasses.replace(standard, has_untried_decisions=can_flip)
                yield standard.with_caveats(*reference.notices.caveats)
    except (Untraceable, TooManySteps):
        return


def is_beyond_flips(failure: Judgement, moves: Callable[[], Mapping[Path, float] | None]) -> bool:
    """Return whether every failing leaf is off by far more than flipped decisions have moved it."""
    report = failure.report
    if report.verdict != "fail" or report.used <= CERTAIN_FAILURE or (furthest := moves()) is None:
        return False
    for path in (leaf.path for leaf in report.failed_leaves):
        sides = [to_host(x[path].value) for x in (failure.outputs, failure.standard.expected) if path in x]
        is_measured = path in furthest and [np.shape(x) for x in sides] == [np.shape(sides[0])] * 2
        if not (
            is_measured and distance(*map(np.asarray, sides)).max(initial=0) > _BEYOND_FLIPS * furthest[path]
        ):
            return False
    return True


def measure_reference(reference: Side, samples: int | None = None) -> Standard:
    """Measure a reference's noise, and hold the reference to its own operations.

    With a number of `samples` the measurement is rough. Raises `Untraceable` or `PreconditionFailed`.
    """
    __tracebackhide__ = True
    expected = reference.expected()
    program = reference.measurable_program(expected)
    for path, var in zip(program.names, program.block.outputs, strict=True):
        value = expected[path].value if path in expected else None
        if isinstance(value, np.ndarray) and (value.shape, value.dtype) != (var.shape, var.dtype):
            raise Untraceable(f"{var.dtype}{list(var.shape)} under JAX for {value.dtype}{list(value.shape)}")
    noise, clean = measure_noise(program, math.inf, reference.real_device, samples)
    standard = Standard(expected, noise, rough_samples=samples, device=reference.real_device)
    differing = _differences_from_operations(standard, clean)
    if differing and samples:
        _refuse(differing, Kind.DISAGREES_WITH_OPERATIONS)
    if differing:
        # That run was compiled as a whole and held half precision wider. This one is as plain as can be.
        plain = dict(zip(program.names, (x.value for x in run_stepwise(program, PLAIN)), strict=True))
        if differing := _differences_from_operations(standard, plain):
            standard = standard.with_caveats(_explain_or_refuse(reference, differing, clean))
    return standard.widen(_observed_bias(standard, clean))


def with_wide_result(standard: Standard, reference: Side) -> Standard:
    """Add what the reference gives in float32 for its half-precision leaves, and the noise of that."""
    program = reference.program(standard.expected)
    half = [p for p in program.names if (leaf := standard.leaf(p)) and leaf.is_half_precision]
    obstacles = obstacles_to_widening(program) if half else {}
    if reasons := [obstacles[path] for path in half if path in obstacles]:
        standard = standard.with_caveats(Finding(Kind.NO_WIDE_RUN, side="reference", reason=reasons[0]))
    if not (half := [path for path in half if path not in obstacles]):
        return standard
    noise, values = measure_noise(keep_outputs(program, half), FLOAT32, samples=standard.rough_samples)
    return dataclasses.replace(standard, wide=WideResult(values, noise))


def _untraceable(reference: Side, error: Untraceable) -> Finding:
    may_be_pytorch = "torch" in sys.modules and not reference.notices.is_pytorch
    return Finding(Kind.REFERENCE_UNTRACEABLE, reason=str(error), may_be_pytorch=may_be_pytorch)


def _sample_counts(program: Program, expected: Leaves, outputs: Leaves) -> list[int]:
    """Choose the numbers of samples. Equal bits need only two, to show that the reference is not chaotic."""
    elements = sum(var.size for var in program.block.outputs)
    counts = {next((samples for samples, most in _ENOUGH.items() if elements <= most), SAMPLES), SAMPLES}
    results = (var for op in program.block.walk() for var in op.outputs)
    is_narrow = any(var.dtype.itemsize < 4 for var in results if is_inexact(var.dtype))
    if (
        elements > _ENOUGH[8]
        and not is_narrow
        and compare_leaves(outputs, expected, rtol=0, atol=0, allow_nan=True)
    ):
        counts.add(2)
    return sorted(counts)


def _is_calm(standard: Standard) -> bool:
    noises = (leaf.truth_noise for leaf in map(standard.leaf, standard.expected) if leaf)
    return all(x.standing == "vanishing" or (x.standing == "healthy" and x.relative < _CALM) for x in noises)


def _differences_from_operations(standard: Standard, own: Values) -> list[LeafReport]:
    """List the leaves in which the reference did not give what the interpreter makes of its operations."""
    standard = standard.only(path for path in own if standard.leaf(path))
    with np.errstate(over="ignore"):
        outputs = {
            p: Leaf(name, to_host(own[p]).astype(x.dtype)) for p, (name, x) in standard.expected.items()
        }
    if standard.rough_samples is None:
        return judge(outputs, standard, Options(allow_nan=True)).report.failed_leaves
    return [
        cannot_judge(path=pair.path, name=pair.name)
        for pair in pairs(outputs, standard.expected)
        if isinstance(pair, Pair)
        and (leaf := standard.leaf(pair.path))
        and score_roughly(pair, leaf.noise, standard.rough_samples).used > 1
    ]


def _explain_or_refuse(reference: Side, differing: list[LeafReport], clean: Values) -> Finding:
    """Only PyTorch may differ from its operations, since its kernels may sum in half precision."""
    __tracebackhide__ = True
    _require_repeatable(reference)
    if not reference.notices.is_pytorch:
        _refuse(differing, Kind.DISAGREES_WITH_OPERATIONS)
    for leaf in differing:
        value, exact = reference.expected()[leaf.path].value, clean[leaf.path]
        is_near = rms_distance(exact, value) < _MOST_BIAS * rms(exact)
        if value.dtype == exact.dtype or not is_near or (np.isfinite(exact) != np.isfinite(value)).any():
            raise Untraceable(f"PyTorch's operations, replayed in JAX, do not give its {leaf.name}")
    errors = (
        rms_distance(clean[x.path], reference.expected()[x.path].value) / rms(clean[x.path])
        for x in differing
    )
    return Finding(Kind.PYTORCH_SUMS_COARSELY, name=differing[0].name, smallest=2 * max(errors))


def _observed_bias(standard: Standard, clean: Values) -> dict[Path, LeafNoise]:
    """Half precision can round the same way at every step. That error is rounding too, and it was seen."""
    floors = {}
    for path, exact in clean.items():
        leaf = standard.leaf(path)
        if leaf and leaf.noise.sigma and leaf.expected.dtype != exact.dtype:
            bias = np.nan_to_num(np.abs(exact - leaf.expected.astype(np.float64)), nan=0.0, posinf=0.0)
            floors[path] = leaf.noise.with_sigma(bias / 2)
            if (
                leaf.noise.standing == "healthy"
                and np.median(bias) > _MOST_BIAS * np.median(np.abs(exact)) > 0
            ):
                floors[path] = dataclasses.replace(floors[path], standing="swamped")
    return floors


def _require_repeatable(reference: Side) -> None:
    """Refuse a reference whose second call disagrees with its first."""
    __tracebackhide__ = True
    first, second = reference.expected(), reference.call_again()
    differing = compare_leaves(second, first, allow_nan=True).bad_leaves
    if reference.real_device:
        differing = [leaf for leaf in differing if not _is_reordered(leaf.path, second, first)]
    if differing:
        _refuse(differing, Kind.NOT_REPEATABLE)


def _is_reordered(path: Path, second: Leaves, first: Leaves) -> bool:
    """A GPU's atomics add in any order. Where terms cancel, that error goes by the size of the whole leaf."""
    if path not in second or path not in first or not is_inexact(getattr(first[path].value, "dtype", None)):
        return False
    atol = _ATOMIC_ROUNDOFFS * unit_roundoff(first[path].value.dtype) * rms(first[path].value)
    return compare_leaves({path: second[path]}, {path: first[path]}, atol=atol, allow_nan=True).ok


def _refuse(differing: list[LeafReport], kind: Kind) -> NoReturn:
    __tracebackhide__ = True
    reasons = [(Finding(kind),), *[()] * (len(differing) - 1)]
    leaves = (
        cannot_judge(*reason, *leaf.findings, path=leaf.path, name=leaf.name, used=leaf.used)
        for reason, leaf in zip(reasons, differing, strict=True)
    )
    raise PreconditionFailed(Report(tuple(leaves)))
