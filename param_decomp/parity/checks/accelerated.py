"""Checks on an accelerator, real or simulated.

The formula is judged on the CPU in both cases. The device's outputs only have to be as precise as the
reference's operations would be there.
"""

import collections
import dataclasses
import math
import os
import weakref
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from ..accelerators import SIMULATED_DEVICE, Accelerator, simulated
from ..comparison.host import to_host
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.host import real_device
from ..engine.interpreter import branch_for_platform
from ..engine.quirks import Quirk, Simulation, noisy_quirks, quirks_of
from ..engine.rules.rule import Kind
from ..engine.rules.table import kind_of
from ..engine.rules.widths import FLOAT32
from ..errors import UnusableError
from ..noise.baseline import Baseline, verdict
from ..noise.levels import LeafNoise, Levels, Noise
from ..noise.samples import Sampler, place_of
from ..programs.calls import observe
from ..programs.program import Block, Op, Program
from ..programs.source import Source
from ..programs.trace import Untraceable
from ..reports.divergence import Divergence, Place
from ..settings import settings
from .measure import computing, disagreement, estimated
from .questions import Judgement, with_precision
from .sides import Side, kept

FAILS_ON_CPU = "it does not pass on the CPU"
"""Why a candidate was not simulated, when nothing but its own fault stood in the way."""
# Each measurement of a noise is within 13%, so a factor under this one between two of them says little.
_LOOSER = 1.5
_LENT = (
    "no program of the reference gives these outputs, so the noise of {device} was measured on the "
    "candidate, which thereby widens its own tolerance"
)

# A pin is checked many times, and its reference is measured once for each device that differs for it.
_measured: weakref.WeakKeyDictionary[Noise, dict[Hashable, Noise | None]] = weakref.WeakKeyDictionary()


def present_device() -> Accelerator | None:
    """The device that checks are made for: the simulated one, or JAX's own. None stands for the CPU."""
    __tracebackhide__ = True
    real, name = real_device(), os.environ.get(SIMULATED_DEVICE)
    if real and name:
        raise UnusableError(
            f"{SIMULATED_DEVICE}={name} simulates a device on the CPU, but JAX is using a real {real}. "
            "Set JAX_PLATFORMS=cpu too."
        )
    return simulated(name, settings()) if name else real


def leaves_of(side: Side, device: Accelerator | None, is_reference: bool = False) -> Leaves:
    """A side's leaves. Under simulation it may use dot algorithms for which a CPU has no code."""
    __tracebackhide__ = True
    try:
        return side.first(is_reference)
    except ValueError as error:
        if not (device and device.is_simulated and "not supported by dot_general on CPU" in str(error)):
            raise
        if (program := side.program_or_none({})) is None:
            raise
    others: Leaves = {}
    jax.eval_shape(
        lambda: others.update((p, x) for p, x in observe(side.call).items() if p not in program.names)
    )
    return kept(others | _outputs(program, Simulation(program.block, quirks_of(program.block, None))))


def for_device(baseline: Baseline, candidate: Side, reference: Side | None, device: Accelerator) -> Baseline:
    """A baseline that was measured elsewhere, with the device's noise. Its own still judges the formula."""
    if baseline.noise is None or baseline.device == device:
        return baseline
    noise = _reference_noise(reference, baseline, device) if reference else None
    weakened = baseline.weakened
    if noise is None:
        try:
            noise = _candidate_noise(candidate, baseline, device)
        except Untraceable:
            return baseline
        weakened += (_LENT.format(device=device),) * (noise is not baseline.noise)
    if noise is baseline.noise:
        return baseline
    # Half precision that has no wide result must not pass for one.
    is_fine = baseline.noise.is_coarse is False or not (baseline.noise.is_coarse or baseline.weakened)
    wide = baseline.wide or (Baseline(baseline.expected, baseline.noise) if is_fine else None)
    looser = max(_ratio(leaf, baseline.noise.leaves[path]) for path, leaf in noise.leaves.items())
    looser = float(f"{looser:.2g}") if looser >= _LOOSER else 1.0
    note = (
        f"on {device} the outputs are held to a limit up to {looser:,g} times looser than their own "
        "machine's" + ", while the formula is still held to that one" * bool(wide)
    )
    notes = baseline.notes + (note,) * (looser > 1)
    return Baseline(
        baseline.expected, noise, notes, weakened, wide, device=device, looser=looser, trail=baseline.trail
    )


def _cap(baseline: Baseline) -> float:
    """A cast down that the recorded noise does not have must not come in with the device's."""
    return FLOAT32 if baseline.noise and baseline.noise.is_coarse is False else math.inf


def _reference_noise(reference: Side, baseline: Baseline, device: Accelerator) -> Noise | None:
    """None if the reference cannot be traced, or no longer gives the baseline's outputs."""
    assert baseline.noise is not None
    try:
        program = computing(reference, baseline.expected)
    except Exception:  # It is the user's code, and a pin's reference may no longer run at all.
        return None
    if not (quirks := noisy_quirks(program.block, device, _cap(baseline))):
        return baseline.noise
    known = _measured.setdefault(baseline.noise, {})
    key = program.block.signature, tuple(map(quirks.get, program.block.walk()))
    if key not in known:
        try:
            noise, clean = estimated(program, _cap(baseline), device)
        except Untraceable:
            return None
        truth = baseline.wide or baseline
        assert truth.noise is not None
        fits = all(
            p in clean and leaf.fits(clean[p])
            for p, leaf in baseline.noise.leaves.items()
            if p[0] == "output"
        )
        is_same = fits and disagreement(clean, truth.expected, truth.noise).verdict != "fail"
        known[key] = _at_least(noise, baseline.noise) if is_same else None
    return known[key]


def _candidate_noise(candidate: Side, baseline: Baseline, device: Accelerator) -> Noise:
    """A product that asks for less than the `matmul_precision` setting gets no more noise for that."""
    assert baseline.noise is not None
    program, device = computing(candidate, baseline.expected), device.at_least(settings().matmul_precision)
    if not noisy_quirks(program.block, device, _cap(baseline)):
        return baseline.noise
    return _at_least(estimated(program, _cap(baseline), device)[0], baseline.noise)


def _at_least(noise: Noise, recorded: Noise) -> Noise:
    """The larger of the two for each element, since a pin may allow for more than its operations' noise."""

    def larger(new: Levels | None, old: Levels | None) -> Levels | None:
        if new is None or old is None:
            return new or old
        return Levels.of(np.maximum(new.flat(), old.flat()).reshape(old.codes.shape))

    def shapes(leaf: LeafNoise) -> set[tuple[int, ...]]:
        return {levels.codes.shape for levels in (leaf.sigma, leaf.reach) if levels}

    leaves = dict(recorded.leaves)
    for path, old in recorded.leaves.items():
        new = noise.leaves.get(path)
        if new and len(shapes(new) | shapes(old)) <= 1 and bool(new.sigma) == bool(old.sigma):
            leaves[path] = dataclasses.replace(
                new,
                sigma=larger(new.sigma, old.sigma),
                reach=larger(new.reach, old.reach),
                standing="vanishing" if old.standing == "vanishing" else new.standing,
                decisions=tuple(dict.fromkeys((*new.decisions, *old.decisions))),
                causes=tuple(sorted({*new.causes, *old.causes})),
            )
    return dataclasses.replace(recorded, leaves=leaves, is_coarse=True)


def _ratio(new: LeafNoise, old: LeafNoise) -> float:
    """By what factor a leaf's typical element has more noise."""
    if new.sigma is None or old.sigma is None:
        return 1.0
    with np.errstate(all="ignore"):
        ratios = new.sigma.flat() / old.sigma.flat()
    raised = ratios[np.isfinite(ratios) & (ratios > 1)]
    return float(np.median(raised)) if raised.size else 1.0


def in_simulation(
    on_cpu: Judgement,
    candidate: Side,
    reference: Side | None,
    options: Options,
    device: Accelerator,
    pinned: bool,
) -> Judgement:
    """The candidate in the device's arithmetic, once it has been judged on the CPU."""

    def unsimulated(reason: str) -> Judgement:
        return dataclasses.replace(on_cpu, report=dataclasses.replace(on_cpu.report, unsimulated=reason))

    if not on_cpu.report.ok:
        return unsimulated(FAILS_ON_CPU)
    baseline = on_cpu.baseline
    try:
        program = computing(candidate, baseline.expected)
    except Untraceable as error:
        return unsimulated(f"JAX cannot trace the candidate ({error})")
    if candidate.notices.is_pytorch:
        return unsimulated("the candidate is PyTorch code, which chooses its own arithmetic on a device")
    if obstacle := _obstacle(program, device):
        return unsimulated(obstacle)
    actual = _as_on(device, program, on_cpu.actual)
    if not options.is_fixed:
        baseline = for_device(baseline, candidate, reference, device)
    elif reference and not (pinned or reference.notices.is_pytorch):
        # No noise stands for the errors that the reference would make there, so it must make them too.
        theirs = reference.program_or_none(baseline.expected)
        if theirs and not _obstacle(theirs, device):
            baseline = Baseline(_as_on(device, theirs, baseline.expected), None)
    judgement = on_cpu
    if actual is not on_cpu.actual or baseline is not on_cpu.baseline:
        report = verdict(actual, baseline, options)
        said = {
            kind: tuple(dict.fromkeys((*getattr(on_cpu.report, kind), *getattr(report, kind))))
            for kind in ("notes", "warnings", "weakened")
        }
        judgement = Judgement(dataclasses.replace(report, **said), actual, baseline)  # type: ignore[arg-type]
        if baseline.noise is not None:
            formula = {leaf.path: leaf for leaf in on_cpu.report.leaves}
            judgement = with_precision(judgement, formula, on_cpu.actual, options.allow_nan)
    return dataclasses.replace(judgement, report=dataclasses.replace(judgement.report, simulated=device.name))


def _reached(block: Block, platform: str) -> Iterator[Op]:
    """The operations that are not control flow, without those that are only for other platforms."""
    for op in block.ops:
        branch = branch_for_platform(op, platform) if op.name == "cond" else None
        for body in (branch,) if branch else op.bodies:
            yield from _reached(body, platform)
        if not op.bodies:
            yield op


def _obstacle(program: Program, device: Accelerator) -> str | None:
    """Why the program cannot be simulated, if it cannot."""
    if not program.computed_paths:
        return "JAX computes none of the candidate's outputs"
    for op in _reached(program.block, device.platform):
        if kind_of(op) is Kind.UNKNOWN:
            return f"an operation has no rule: {place_of(op)}"
        if not device.has_float64 and any(var.dtype in (np.float64, np.complex128) for var in op.outputs):
            return f"{device.name} has no float64, which the candidate uses"
    return None


def _as_on(device: Accelerator, program: Program, leaves: Leaves) -> Leaves:
    """`leaves` with the program's outputs as the device gives them; the same object if it is as a CPU."""
    quirks = quirks_of(program.block, device)
    is_forked = list(_reached(program.block, device.platform)) != list(_reached(program.block, "cpu"))
    if not (quirks or is_forked):
        return leaves
    outputs = _outputs(program, Simulation(program.block, quirks, device.platform if is_forked else None))
    return leaves | {
        path: leaf for path, leaf in outputs.items() if path in leaves and path in program.computed_paths
    }


def _outputs(program: Program, simulation: Simulation) -> Leaves:
    outputs = CompiledRun(program, Arithmetic(simulation=simulation))()
    named = zip(program.names.items(), outputs, strict=True)
    return {path: Leaf(name, to_host(output)) for (path, name), output in named}


def device_at_fault(failure: Judgement, candidate: Side, device: Accelerator) -> Divergence | None:
    """The line at which the device moves the worst leaf most; None if ordinary rounding moves it more."""
    program, path = candidate.program_or_none(failure.baseline.expected), failure.report.bad_leaves[0].path
    if program is None or path not in program.names or not noisy_quirks(program.block, device):
        return None
    sampler = Sampler(program, device=device)
    groups: dict[tuple[Source | None, Quirk] | None, list[Op]] = collections.defaultdict(list)
    for op in sampler.model.of_kind(Kind.ROUNDING, Kind.UNKNOWN):
        quirk = sampler.model.quirks.get(op)
        groups[(op.source, quirk) if quirk else None].append(op)
    if device.is_simulated:  # Its ordinary rounding has passed on the CPU.
        groups.pop(None, None)
    variances = dict(zip(groups, sampler.variances_from(list(groups.values()), path), strict=True))
    if (worst := max(variances, key=variances.__getitem__)) is None:
        return None
    op = groups[worst][0]
    cause, remedy = _cause_and_remedy(op, worst[1])
    return Divergence(f"Precision is lost where {device} {cause}", place(op), hints=(remedy,))


def _cause_and_remedy(op: Op, quirk: Quirk) -> tuple[str, str]:
    if (product := quirk.product) and product.unit:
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
        remedy if "accuracy" in op.params else "write it with the functions that the reference uses",
    )


def place(op: Op) -> Place:
    """An operation's line, for a `Divergence`."""
    source = op.source or Source("", 0, "")
    callers = tuple(str(caller) for caller in op.stack[1:2] if caller != source)
    return Place(source.file, source.line, source.text, op.name, None, op.scope, callers)
