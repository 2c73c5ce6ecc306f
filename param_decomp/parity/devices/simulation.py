"""The outputs that a candidate would give on a simulated device, once it has passed on the CPU."""

import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np

from ..accelerators import SIMULATED_DEVICE, Accelerator, simulated_device
from ..comparison.host import to_host
from ..comparison.pairs import Pair
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves, Path
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.host import differs_by_backend, real_device
from ..engine.interpreter import branch_for_platform
from ..engine.quirks import Simulation, quirks_of
from ..engine.rules import rule
from ..engine.rules.table import kind_of
from ..errors import UnusableError
from ..noise.samples import place_of
from ..programs.program import Block, Op, Program
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..settings import settings
from ..verdict.evidence import Score
from ..verdict.formula import Answer, Answers, Programs
from ..verdict.judge import Judgement, judge
from ..verdict.standard import LeafStandard, Standard
from .standards import add_device_noise


def present_device() -> Accelerator | None:
    """Find the device that checks are made for: the simulated one, or JAX's own. None stands for the CPU."""
    __tracebackhide__ = True
    real, name = real_device(), os.environ.get(SIMULATED_DEVICE)
    if real and name:
        raise UnusableError(
            f"{SIMULATED_DEVICE}={name} simulates a device on the CPU, but JAX is using a real {real}. "
            "Set JAX_PLATFORMS=cpu too."
        )
    return simulated_device(name, settings()) if name else real


def judge_simulated(
    on_cpu: Judgement,
    programs: Programs,
    options: Options,
    device: Accelerator,
    candidate_is_pytorch: bool,
    reference_is_pytorch: bool,
) -> Judgement:
    """Judge the candidate again, in the device's arithmetic. A caveat says why, if that cannot be done."""
    if not on_cpu.report.ok:
        return on_cpu.with_caveats(Finding(Kind.FAILS_ON_CPU))
    try:
        candidate = programs.candidate()
    except Untraceable as error:
        return on_cpu.with_caveats(Finding(Kind.CANDIDATE_UNTRACEABLE, reason=str(error)))
    if (
        obstacle := Finding(Kind.CANDIDATE_IS_PYTORCH)
        if candidate_is_pytorch
        else _obstacle(candidate, device)
    ):
        return on_cpu.with_caveats(obstacle)
    outputs, standard = (
        _as_on(device, candidate, on_cpu.outputs),
        add_device_noise(on_cpu.standard, programs, device),
    )
    # Under fixed tolerances no noise stands for the reference's errors there, so it must make them too.
    is_live = options.is_fixed and not (standard.is_pinned or reference_is_pytorch)
    if is_live and (reference := programs.reference()) and not _obstacle(reference, device):
        standard = Standard(_as_on(device, reference, standard.expected))

    def answer_from_cpu(leaves: Mapping[Path, LeafStandard]) -> Answers:
        """The formula is the same, since the candidate has passed. What it gave there is right too."""
        answers = Answers()
        for passed in (x for x in on_cpu.report.leaves if x.path in leaves):
            own = to_host(on_cpu.outputs[passed.path].value)
            pair = Pair(passed.path, passed.name, own, leaves[passed.path].expected)
            answers.leaves[passed.path] = Answer(
                Score(passed.used, passed.used), pair, leaves[passed.path].truth_noise, other_truths=(own,)
            )
        return answers

    judgement = on_cpu
    if outputs is not on_cpu.outputs or standard is not on_cpu.standard:
        judgement = judge(outputs, standard, options, answer_from_cpu).with_caveats(*on_cpu.report.caveats)
    return judgement.with_report(dataclasses.replace(judgement.report, simulated=device.name))


def run_on(device: Accelerator | None, program: Program) -> Leaves:
    """Run a program in a device's arithmetic. With None, only its dot algorithms are simulated."""
    simulation = _simulation(device, program)
    named = zip(program.names.items(), CompiledRun(program, Arithmetic(simulation=simulation))(), strict=True)
    return {path: Leaf(name, to_host(output)) for (path, name), output in named}


def _simulation(device: Accelerator | None, program: Program) -> Simulation:
    platform = device.platform if device and _takes_other_branches(program, device) else None
    return Simulation(program.block, quirks_of(program.block, device), platform)


def _as_on(device: Accelerator, program: Program, leaves: Leaves) -> Leaves:
    """Replace the program's outputs among `leaves` by the device's. Returns `leaves` if it acts as a CPU."""
    simulation = _simulation(device, program)
    if not (simulation.quirks or simulation.platform):
        return leaves
    return leaves | {
        p: leaf for p, leaf in run_on(device, program).items() if p in leaves and p in program.computed_paths
    }


def _takes_other_branches(program: Program, device: Accelerator) -> bool:
    return list(_ops_on(device.platform, program.block)) != list(_ops_on("cpu", program.block))


def _ops_on(platform: str, block: Block) -> Iterator[Op]:
    """Yield the operations that are not control flow, without those that are only for other platforms."""
    for op in block.ops:
        branch = branch_for_platform(op, platform) if op.name == "cond" else None
        for body in (branch,) if branch else op.bodies:
            yield from _ops_on(platform, body)
        if not op.bodies:
            yield op


def _obstacle(program: Program, device: Accelerator) -> Finding | None:
    """Say why the program cannot be simulated, if it cannot."""
    if not program.computed_paths:
        return Finding(Kind.NOTHING_TO_SIMULATE)
    for op in _ops_on(device.platform, program.block):
        if kind_of(op) is rule.Kind.UNKNOWN:
            return Finding(Kind.NO_RULE_TO_SIMULATE, place=place_of(op))
        if differs_by_backend(op, device.platform):
            return Finding(Kind.DIFFERS_BY_BACKEND, device=device.name, place=place_of(op))
        if not device.has_float64 and any(var.dtype in (np.float64, np.complex128) for var in op.outputs):
            return Finding(Kind.DEVICE_LACKS_FLOAT64, device=device.name)
    return None
