"""The standard on an accelerator, whose outputs only have to be as precise as the reference's would be.

The formula is still held to the noise of the machine that made the standard.
"""

import dataclasses
import math
import weakref
from collections.abc import Hashable

import numpy as np

from ..accelerators import Accelerator
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf
from ..engine.quirks import noisy_quirks
from ..engine.rules.widths import FLOAT32
from ..files.cache import measure_noise
from ..noise.levels import LeafNoise, Noise
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..settings import settings
from ..verdict.formula import Programs
from ..verdict.judge import judge
from ..verdict.standard import Standard, WideResult

# Each measurement of a noise is within 13%, so a factor under this one between two of them says little.
_LOOSER = 1.5

# A pin is checked many times, and its reference is measured once for each device that differs for it.
_measured: weakref.WeakKeyDictionary[Noise, dict[Hashable, Noise | None]] = weakref.WeakKeyDictionary()


def add_device_noise(standard: Standard, programs: Programs, device: Accelerator) -> Standard:
    """Widen a standard from elsewhere by a device's noise. It stays itself if that adds none."""
    if standard.noise is None or standard.device == device:
        return standard
    # A cast down that the recorded noise does not have must not come in with the device's.
    coarsest = math.inf if any(leaf.is_coarse for leaf in standard.noise.leaves.values()) else FLOAT32
    reference, caveats = programs.reference(), []
    noise = _reference_noise(reference, standard, device, coarsest) if reference else None
    if noise is None:
        try:
            noise = _candidate_noise(programs.candidate(), device, coarsest)
        except Untraceable:
            return standard
        smallest = max((leaf.rms_limit * leaf.relative for leaf in noise.leaves.values()), default=0.0)
        caveats.append(Finding(Kind.CANDIDATES_DEVICE_NOISE, device=str(device), smallest=smallest))
    if not noise.leaves:
        return standard
    widened = standard.widen({path: x for path, x in noise.leaves.items() if standard.leaf(path)})
    # For a float32 leaf, what was recorded is the wide result. Half precision must not pass for one.
    values = dict(standard.wide.values) if standard.wide else {}
    wide_noise, looser = dict(standard.wide.noise.leaves) if standard.wide else {}, 1.0
    for path in standard.expected:
        if (old := standard.leaf(path)) and (new := widened.leaf(path)):
            looser = max(looser, _ratio(new.noise, old.noise))
            if new.is_half_precision and not old.is_half_precision:
                values[path], wide_noise[path] = old.expected, old.noise
    looser = float(f"{looser:.2g}") if looser >= _LOOSER else 1.0
    if looser > 1:
        caveats.append(
            Finding(Kind.LOOSER_ON_DEVICE, device=str(device), factor=looser, holds_formula=bool(values))
        )
    wide = dataclasses.replace(standard.wide or WideResult({}, noise), values=values, noise=Noise(wide_noise))
    return dataclasses.replace(
        widened, wide=wide if values else None, device=device, looser=looser
    ).with_caveats(*caveats)


def _reference_noise(
    reference: Program, standard: Standard, device: Accelerator, coarsest: float
) -> Noise | None:
    """Measure the reference on the device. Returns None if it no longer gives the standard's outputs."""
    assert standard.noise is not None
    if not (quirks := noisy_quirks(reference.block, device, coarsest)):
        return Noise({})
    known = _measured.setdefault(standard.noise, {})
    key = reference.block.signature, tuple(map(quirks.get, reference.block.walk()))
    if key not in known:
        try:
            noise, clean = measure_noise(reference, coarsest, device)
        except Untraceable:
            return None
        truths = standard.for_wide_runs().only(p for p in standard.expected if p in clean or p[0] == "output")
        truths = truths.only(filter(standard.leaf, truths.expected))
        with np.errstate(over="ignore"):
            own = {
                p: Leaf(name, clean[p].astype(x.dtype))
                for p, (name, x) in truths.expected.items()
                if p in clean
            }
        known[key] = None if judge(own, truths, Options(allow_nan=True)).report.failed_leaves else noise
    return known[key]


def _candidate_noise(candidate: Program, device: Accelerator, coarsest: float) -> Noise:
    """A product that asks for less than the `matmul_precision` setting gets no more noise for that."""
    device = device.at_least(settings().matmul_precision)
    return (
        measure_noise(candidate, coarsest, device)[0]
        if noisy_quirks(candidate.block, device, coarsest)
        else Noise({})
    )


def _ratio(new: LeafNoise, old: LeafNoise) -> float:
    """By what factor a leaf's typical element has more noise."""
    if new.sigma is None or old.sigma is None:
        return 1.0
    with np.errstate(all="ignore"):
        ratios = new.sigma.flat() / old.sigma.flat()
    raised = ratios[np.isfinite(ratios) & (ratios > 1)]
    return float(np.median(raised)) if raised.size else 1.0
