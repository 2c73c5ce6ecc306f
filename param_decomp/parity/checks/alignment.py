"""Fitting a standard to one candidate: the same leaves in the same widths, and noise where it has none."""

import dataclasses

import jax
import numpy as np

from ..accelerators import Accelerator
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Leaves, Path
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..files.cache import measure_noise
from ..noise.levels import Noise
from ..programs.calls import argument_leaves
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..settings import settings
from ..verdict.standard import Standard
from .sides import Side


def align(candidate: Side, standard: Standard) -> tuple[Leaves, Standard]:
    """Give the candidate's outputs, and the standard as it applies to them."""
    __tracebackhide__ = True
    outputs, expected = candidate.outputs(), standard.expected
    # Both sides have the same arguments, so a gradient that one lacks is that of a PyTorch buffer.
    lone = {path for path in outputs.keys() ^ expected.keys() if path[0] == "grad"}
    if candidate.options.grad and (lacking := [expected[path].name for path in lone if path in expected]):
        standard = standard.with_caveats(Finding(Kind.BUFFER_FOR_PARAMETER, name=min(lacking)))
    outputs, expected = (
        {p: leaf for p, leaf in side.items() if p not in lone} for side in (outputs, expected)
    )
    if mutated := {path for path in outputs.keys() ^ expected.keys() if path[0] == "args"}:
        # What one side mutated and the other left alone is compared with its first value.
        unchanged = {p: leaf for p, leaf in argument_leaves(candidate.call.args).items() if p in mutated}
        outputs, expected = unchanged | outputs, unchanged | expected
    narrowed = narrow_like(expected, outputs)
    standard = dataclasses.replace(standard, expected=narrowed)
    if any(narrowed[path] is not leaf for path, leaf in expected.items()):
        standard = dataclasses.replace(standard, noise=None, wide=None).with_caveats(Finding(Kind.NARROWED))
    if standard.noise is None and not candidate.options.is_fixed:
        standard = _with_candidates_noise(standard, candidate)
    return narrow_like(outputs, expected), standard


def narrow_like(leaves: Leaves, other: Leaves | None) -> Leaves:
    """Convert NumPy's 64-bit leaves to the dtypes that JAX has for them, where the `other` side has those."""
    result = dict(leaves)
    for path, (name, value) in leaves.items():
        if (
            not isinstance(value, np.ndarray | np.generic)
            or value.dtype.kind not in "iufc"
            or value.itemsize < 8
        ):
            continue
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        theirs = (
            dtype if other is None else getattr(other[path].value, "dtype", None) if path in other else None
        )
        if theirs is not None and dtype != value.dtype and dtype == theirs:
            with np.errstate(over="ignore"):
                narrow = value.astype(dtype)
            if dtype.kind in "fc" or np.array_equal(narrow, value):
                result[path] = Leaf(name, narrow)
    return result


def borrow_noise(program: Program, expected: Leaves, device: Accelerator | None) -> Noise:
    """Measure a program that stands in for the maker of `expected`. Raises `Untraceable`.

    No rounding counts as coarser than the expected leaf's own dtype, so a cast down cannot widen the
    tolerance that is there to catch it. Nor can a product that asks for less than `matmul_precision`.
    """
    device = device and device.at_least(settings().matmul_precision)
    units: dict[float, list[Path]] = {}
    for path, var in zip(program.names, program.block.outputs, strict=True):
        dtype = getattr(expected[path].value, "dtype", var.dtype) if path in expected else var.dtype
        units.setdefault(unit_roundoff(dtype) if is_inexact(dtype) else FLOAT32, []).append(path)
    parts = [(measure_noise(program, unit, device)[0], paths) for unit, paths in sorted(units.items())]
    leaves = {path: noise.leaves[path] for noise, paths in parts for path in paths}
    return Noise(leaves, tuple(dict.fromkeys(op for noise, _ in parts for op in noise.unknown_ops)))


def _with_candidates_noise(standard: Standard, candidate: Side) -> Standard:
    try:
        program = candidate.measurable_program(standard.expected)
        noise = borrow_noise(program, standard.expected, candidate.real_device)
    except Untraceable as error:
        return standard.with_caveats(
            Finding(Kind.NO_NOISE, reason=str(error)), Finding(Kind.FIXED_TOLERANCES_USED)
        )
    caveat = Finding(Kind.CANDIDATES_NOISE, is_coarse=any(leaf.is_coarse for leaf in noise.leaves.values()))
    return dataclasses.replace(
        standard, noise=noise, is_borrowed=True, device=candidate.real_device
    ).with_caveats(caveat)
