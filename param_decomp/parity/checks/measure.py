"""`measure`: run a reference, measure its noise, and refuse it if it cannot be trusted."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import msgspec
import numpy as np

from ..accelerators import Accelerator
from ..comparison.close import compare_leaves
from ..comparison.host import to_host
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaf, Leaves, Path, is_array
from ..engine.arithmetic import PLAIN
from ..engine.host import real_device
from ..engine.quirks import noisy_quirks
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..engine.stepwise import run_stepwise
from ..errors import Inconclusive
from ..noise.baseline import Baseline, judge_leaves, only_coarsely
from ..noise.estimate import estimate, rms
from ..noise.levels import Levels, Noise
from ..noise.samples import Sampler
from ..noise.wide import NoWideRun, require_widenable
from ..programs.calls import Function, argument_leaves
from ..programs.program import Program
from ..programs.trace import Untraceable, first_line
from ..progress import OutOfTime, clocked, stage
from ..reports.ledger import conclude
from ..reports.report import LeafReport, Report
from ..settings import settings
from .cache import Measurement, remembered
from .omissions import with_notices
from .sides import Side

# Two orders of 1,000 terms differ by about 0.43 √(2 · 1000 / 2) = 14 roundoffs of a typical total, and the
# worst element by four times that.
_ATOMIC_ROUNDOFFS = 56
# A result that has drifted by this share of its size says little about the formula.
_MOST_DRIFT = 0.1
_TO_SPEED_UP = (
    "check fewer layers, steps or rows; measure once in a pin; give rtol and atol, which need no measuring; "
    "or raise measure_seconds in [tool.parity]"
)


def measure(reference: Function, *args: Any) -> Baseline:
    """Run `reference` on copies of `args`, and measure how far rounding alone could move each output.

    Raises `Inconclusive` if the reference disagrees with its own operations, and TypeError if JAX cannot
    trace it.
    """
    __tracebackhide__ = True
    side, device = Side(reference, args, Options()), real_device()
    expected = side.expected()
    try:
        with in_time():
            noise = reference_noise(side, expected, device)
        return with_notices(Baseline(expected, noise, device=device), side)
    except Untraceable as error:
        raise TypeError(
            f"measure needs a function that JAX can trace, and this one gave {error}. Measure the JAX "
            "side, or use assert_parity(candidate, reference, *args), which does so by itself. PyTorch code "
            "can be measured through parity.from_torch."
        ) from None


@contextlib.contextmanager
def in_time() -> Iterator[None]:
    """A context that shows a check's progress, and makes it inconclusive if measuring takes too long."""
    __tracebackhide__ = True
    try:
        with clocked():
            yield
        return
    except OutOfTime as error:
        findings = str(error), _TO_SPEED_UP
    conclude(Report((LeafReport((), "the check", "inconclusive", math.inf, findings=findings),)))


def reference_noise(reference: Side, expected: Leaves, device: Accelerator | None = None) -> Noise:
    """The noise of a reference that gave `expected`. Raises `Untraceable`, or `Inconclusive` to refuse."""
    __tracebackhide__ = True
    program = computing(reference, expected)
    for path, var in zip(program.names, program.block.outputs, strict=True):
        value = expected[path].value if path in expected else None
        if isinstance(value, np.ndarray) and (value.shape, value.dtype) != (var.shape, var.dtype):
            raise Untraceable(f"{var.dtype}{list(var.shape)} under JAX for {value.dtype}{list(value.shape)}")
    noise, clean = estimated(program, math.inf, device)
    if disagreement(clean, expected, noise).verdict != "fail":
        return with_drift(noise, clean, expected)
    # That run was compiled as a whole and held half precision wider. This one is as plain as can be.
    plain = {
        path: output.value for path, output in zip(program.names, run_stepwise(program, PLAIN), strict=True)
    }
    report = disagreement(plain, expected, noise)
    if report.verdict != "fail":
        return with_drift(noise, clean, expected)
    require_repeatable(reference, expected, device)
    if reference.notices.is_pytorch:
        name = report.bad_leaves[0].name
        if not all(_may_have_drifted(clean[x.path], expected[x.path].value) for x in report.bad_leaves):
            raise Untraceable(f"PyTorch's operations, replayed in JAX, do not give its {name}")
        reference.notices.weakened.append(
            f"PyTorch's {name} is further from its operations, replayed in JAX, than their noise explains. "
            "That was taken for a kernel that sums in half precision; a check in float32 would confirm it"
        )
        return with_drift(noise, clean, expected)
    raise _refusal(
        report,
        "it disagrees with its own operations, evaluated one by one (shown as actual). Either the compiler "
        "miscompiled it, or it depends on hidden state such as np.random. Try it without jit or on another "
        "jax version, and pass any randomness in as an argument",
    )


def with_wide_result(baseline: Baseline, reference: Side) -> Baseline:
    """The baseline, and for a reference in half precision also what it gives in float32, with that noise."""
    if baseline.noise is None or not baseline.noise.is_coarse:
        return baseline
    program = reference.program(baseline.expected)
    try:
        require_widenable(program)
    except NoWideRun as error:
        return dataclasses.replace(
            baseline, weakened=(only_coarsely(f"the reference cannot be run wider ({error})"),)
        )
    noise, clean = estimated(program, FLOAT32)
    arrays = {path: leaf for path, leaf in baseline.expected.items() if isinstance(leaf.value, np.ndarray)}
    wide = Baseline(
        {path: Leaf(leaf.name, clean[path]) for path, leaf in arrays.items() if path in clean}, noise
    )
    # What half precision's noise swamps or flips is still checked by the wide run, so it is no cause to warn.
    coarse = dataclasses.replace(baseline.noise, notes=noise.notes, warnings=noise.warnings)
    return dataclasses.replace(baseline, noise=coarse, wide=wide)


def borrowed_noise(jax_side: Side, expected: Leaves, device: Accelerator | None = None) -> Noise:
    """The noise of a JAX function that stands in for the maker of `expected`. Raises `Untraceable`.

    No rounding counts as coarser than the expected leaf's own dtype, so a cast down cannot widen the
    tolerance that is there to catch it. Nor can a product that asks for less than `matmul_precision`.
    """
    device = device and device.at_least(settings().matmul_precision)
    program = computing(jax_side, expected)
    units: dict[float, list[Path]] = {}
    for path, var in zip(program.names, program.block.outputs, strict=True):
        dtype = getattr(expected[path].value, "dtype", var.dtype) if path in expected else var.dtype
        units.setdefault(unit_roundoff(dtype) if is_inexact(dtype) else 0.0, []).append(path)
    exact = units.pop(0.0, [])
    units.setdefault(min(units, default=unit_roundoff(np.float32)), []).extend(exact)
    parts = [(estimated(program, unit, device)[0], paths) for unit, paths in sorted(units.items())]
    leaves = {path: noise.leaves[path] for noise, paths in parts for path in paths}
    is_coarse = any(noise.is_coarse for noise, _ in parts)
    return dataclasses.replace(parts[0][0], leaves=leaves, is_coarse=is_coarse)


def require_repeatable(reference: Side, expected: Leaves, device: Accelerator | None = None) -> None:
    """Refuse a reference whose second call disagrees with its first."""
    __tracebackhide__ = True
    again = reference.run()
    report = compare_leaves(again, expected, allow_nan=True)
    if device:
        report = Report(tuple(x for x in report.bad_leaves if not _is_reordered(x.path, again, expected)))
    if report.bad_leaves:
        raise _refusal(
            report,
            "two calls on the same arguments gave different results, so it has hidden randomness or state. "
            "Pass the key, the seed or the state in as an argument",
        )


def _is_reordered(path: Path, again: Leaves, expected: Leaves) -> bool:
    """A GPU's atomics add in any order. Where terms cancel, that error goes by the size of the whole leaf."""
    if (
        path not in again
        or path not in expected
        or not is_inexact(getattr(expected[path].value, "dtype", None))
    ):
        return False
    first = expected[path].value
    atol = _ATOMIC_ROUNDOFFS * unit_roundoff(first.dtype) * rms(first)
    return compare_leaves({path: again[path]}, {path: expected[path]}, atol=atol, allow_nan=True).ok


def computing(side: Side, expected: Leaves) -> Program:
    """The side's program. NumPy or PyTorch code runs under a trace too if it reads only concrete integers."""
    program = side.program(expected)
    is_partial = program.arguments < sum(
        is_array(leaf.value) for leaf in argument_leaves(side.call.args).values()
    )
    floats = [
        p for p, (_, x) in expected.items() if p[0] == "output" and is_inexact(getattr(x, "dtype", None))
    ]
    if (
        floats
        and program.computed_paths.isdisjoint(floats)
        and (is_partial or program.names.keys().isdisjoint(floats))
    ):
        raise Untraceable("it computes its outputs outside JAX")
    return program


def estimated(
    program: Program, coarsest: float, device: Accelerator | None = None, samples: int | None = None
) -> Measurement:
    """The noise, and the outputs without any; roughly, from a number of `samples`. Raises `Untraceable`."""
    # Devices that add the same noise to a program share its measurement.
    quirks = list(map(noisy_quirks(program.block, device, coarsest).get, program.block.walk()))
    used = coarsest, samples, quirks, settings().measure_megabytes
    try:
        with stage("sampling the noise"):
            return remembered(program, used, lambda: estimate(Sampler(program, coarsest, device, samples)))
    except jax.errors.JaxRuntimeError as error:  # A callback or a custom call has refused the noisy values.
        raise Untraceable(f"{first_line(error)}, when run with noise") from error


def disagreement(own: dict[Path, Any], expected: Leaves, noise: Noise) -> Report:
    """The interpreter's `own` outputs, held to the expected ones."""
    shared = {p: leaf for p, leaf in expected.items() if p in own and isinstance(leaf.value, np.ndarray)}
    with np.errstate(over="ignore"):
        actual = {p: Leaf(name, to_host(own[p]).astype(value.dtype)) for p, (name, value) in shared.items()}
    report = judge_leaves(actual, Baseline(shared, noise), allow_nan=True)
    # Nothing to compare is no disagreement.
    return Report((*report.leaves, LeafReport((), "", "pass", 0.0, 1)))


def with_drift(noise: Noise, clean: dict[Path, np.ndarray], expected: Leaves) -> Noise:
    """Half precision can round the same way at every step. That error is rounding too, and it was seen."""
    leaves = dict(noise.leaves)
    for path, leaf in noise.leaves.items():
        value = expected[path].value if path in expected else None
        if leaf.sigma is None or not isinstance(value, np.ndarray) or value.dtype == clean[path].dtype:
            continue
        drift = np.nan_to_num(np.abs(clean[path] - value.astype(np.float64)), nan=0.0, posinf=0.0)
        sigma = np.maximum(leaf.sigma.flat().reshape(value.shape), drift / 2)
        swamped = np.median(drift) > _MOST_DRIFT * np.median(np.abs(clean[path])) > 0
        standing = "swamped" if swamped and leaf.standing == "healthy" else leaf.standing
        leaves[path] = dataclasses.replace(leaf, sigma=Levels.of(sigma), standing=standing)
    return dataclasses.replace(noise, leaves=leaves)


def _may_have_drifted(clean: np.ndarray, value: np.ndarray) -> bool:
    """Whether a result in half precision is as near to the one without noise as a poor sum might be."""
    return (
        value.dtype != clean.dtype
        and np.array_equal(np.isfinite(clean), np.isfinite(value))
        and rms(clean - value.astype(clean.dtype)) < _MOST_DRIFT * rms(clean)
    )


def _refusal(report: Report, reason: str) -> Inconclusive:
    leaves = tuple(msgspec.structs.replace(leaf, verdict="inconclusive") for leaf in report.bad_leaves)
    return Inconclusive(Report(leaves, notes=(f"the reference is refused: {reason}",)))
