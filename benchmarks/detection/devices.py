"""Scoring parity alone, under simulated devices."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import click
import jax

from param_decomp import parity
from param_decomp.parity.accelerators import Accelerator
from param_decomp.parity.checks.check import judge_candidate
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.reports.findings import Kind

from .programs import FAMILIES
from .rules import DOUBLE
from .scoring import inputs, is_identical


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One variant on one set of inputs, under one device."""

    device: str
    dtype: str
    is_bug: bool
    verdict: str
    used: float
    is_simulated: bool
    looser: float


def score_devices(
    name: str,
    devices: Sequence[Accelerator],
    dtypes: Sequence[str],
    seeds: Sequence[int],
    all_scales: bool,
    bugs: bool,
) -> list[Outcome]:
    """Every jitted variant of a family under each device. Wrong verdicts are printed as they come.

    The devices share the reference's standard, and the verdict on a variant that fails on the CPU.
    """
    family, options, outcomes = FAMILIES[name], Options(), []
    jitted = {v: jax.jit(functools.partial(family.program, v=v)) for v in ("", *family.variants)}
    chosen = [dtype for dtype in family.dtypes if dtype in dtypes]
    scales = family.scales if all_scales else family.scales[1:2]
    for dtype, scale, seed in itertools.product(chosen, scales, seeds):
        with jax.enable_x64(dtype in DOUBLE):
            args = jax.device_put(inputs(family, dtype, scale, seed))
            reference = Side(jitted[""], args, options)
            standard = standard_of(reference)
            expected = [leaf.value for leaf in standard.expected.values()]
            for variant in family.variants if bugs else family.rewrites:
                candidate, is_bug = Side(jitted[variant], args, options), family.kind(variant) != "rewrite"
                if is_bug and is_identical([leaf.value for leaf in candidate.outputs().values()], expected):
                    continue
                report: parity.Report | None = None
                for device in devices:
                    if report is None or Kind.FAILS_ON_CPU not in report.kinds:
                        candidate.device = device
                        report = judge_candidate(candidate, reference, standard).report
                    facts = report.verdict, report.used, bool(report.simulated), report.looser
                    outcomes.append(Outcome(device.name, dtype, is_bug, *facts))
                    case = f"{name} / {variant} / {dtype} / scale {scale:g} / seed {seed} / {device.name}"
                    if report.verdict != ("fail" if is_bug else "pass"):
                        wrong = "missed" if is_bug else "FALSE ALARM"
                        click.echo(f"{wrong}: {case}: {report.verdict}, used {report.used:.3g}")
                    elif report.warnings and not is_bug:
                        click.echo(f"warning: {case}: {report.warnings[0]}")
    return outcomes


def device_table(outcomes: Sequence[Outcome]) -> str:
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.device].append(outcome)
    lines = [
        "",
        "| Simulated | False alarms | Bugs caught | Rewrites not simulated | Looser limits | Worst pass |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for device, group in groups.items():
        rewrites, bugs = [x for x in group if not x.is_bug], [x for x in group if x.is_bug]
        cells = (
            device,
            f"{sum(x.verdict != 'pass' for x in rewrites)} of {len(rewrites)}",
            f"{sum(x.verdict == 'fail' for x in bugs)} of {len(bugs)}",
            str(sum(not x.is_simulated for x in rewrites)),
            str(sum(x.looser > 1 for x in rewrites)),
            f"{max((x.used for x in rewrites if x.verdict == 'pass'), default=0):.0%}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
