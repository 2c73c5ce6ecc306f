"""Fitting a standard to one candidate: the same leaves in the same widths, and noise where it has none."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Leaves, Path
from ..engine.rules.widths import FLOAT32
from ..noise.levels import Noise
from ..programs.calls import argument_leaves
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from ..verdict.standard import Standard
from .justified import is_rounded_to, justified_noise
from .probes import probe_reference
from .sides import Side


def align(
    candidate: Side,
    standard: Standard,
    maker: Callable[[], Side | None] = lambda: None,
    most_unit: float = math.inf,
) -> tuple[Leaves, Standard]:
    """Give the candidate's outputs, and the standard as it applies to them.

    `maker` gives the reference if that may be called again, to measure what no trace shows. No rounding
    in such noise is coarser than the unit roundoff `most_unit`.
    """
    __tracebackhide__ = True
    outputs, expected = candidate.outputs(), standard.expected
    # Both sides have the same arguments, so a gradient that one lacks is that of a PyTorch buffer.
    lone = {path for path in outputs.keys() ^ expected.keys() if path[0] == "grad"}
    # The candidate may not leave out one that the reference has.
    lone -= expected.keys() if candidate.options.grad else set()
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
    outputs = narrow_like(outputs, expected)
    if candidate.options.is_fixed:
        return outputs, standard
    outputs, standard = _floats_as_arrays(outputs, standard, candidate)
    return outputs, _with_justified_noise(standard, outputs, candidate, maker, most_unit)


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


def _floats_as_arrays(outputs: Leaves, standard: Standard, candidate: Side) -> tuple[Leaves, Standard]:
    """Turn Python floats that differ into arrays. `float(loss)` has the precision of what it came from."""
    floats = [
        path
        for path, (_, x) in standard.expected.items()
        if type(x) is float and path in outputs and not (type(y := outputs[path].value) is float and x == y)
    ]
    if not floats:
        return outputs, standard
    dtypes = (getattr(leaf.value, "dtype", None) for leaf in argument_leaves(candidate.call.args).values())
    sizes = [dtype.itemsize for dtype in dtypes if dtype and is_inexact(dtype)]
    is_narrow = 0 < max(sizes, default=0) <= 4
    outputs, expected = dict(outputs), dict(standard.expected)
    for path in floats:
        name, value = outputs[path]
        if type(value) is float:
            is_single = is_narrow or is_rounded_to(np.asarray(value), np.dtype(np.float32))
            with np.errstate(over="ignore"):
                outputs[path] = Leaf(
                    name, value := np.asarray(value, np.float32 if is_single else np.float64)
                )
        if (dtype := getattr(value, "dtype", None)) and is_inexact(dtype):
            # A cast down does not widen the tolerance: only arguments in half precision ask for it.
            dtype = dtype if dtype.itemsize >= min([4, *sizes]) else np.dtype(np.float32)
            with np.errstate(over="ignore"):
                expected[path] = Leaf(name, np.asarray(expected[path].value, dtype))
    return outputs, dataclasses.replace(standard, expected=expected)


def _with_justified_noise(
    standard: Standard, outputs: Leaves, candidate: Side, maker: Callable[[], Side | None], most_unit: float
) -> Standard:
    """Give noise to the leaves that get none from the reference's trace: by the candidate, or by probing."""
    lacking = standard.only(path for path in standard.expected if _lacks_noise(standard, path, outputs))
    if not lacking.expected:
        return standard
    # A trace that shows a leaf to be exact leaves nothing to probe for.
    unseen = frozenset(path for path in lacking.expected if not standard.leaf(path))
    try:
        program = candidate.measurable_program(standard.expected)
        noise = justified_noise(program, lacking.expected, most_unit, can_probe=bool(unseen and maker()))
        # The wide result of a constant has no noise either.
        truths = lacking.for_wide_runs().only(standard.wide.values if standard.wide else ())
        wide_noise = justified_noise(program, truths.expected, FLOAT32).leaves
        standard = standard.widen(noise.leaves, wide_noise)
        assert standard.noise is not None
        standard = dataclasses.replace(
            standard, noise=Noise(standard.noise.leaves, (*standard.noise.unknown_ops, *noise.unknown_ops))
        )
    except Untraceable:
        pass
    left = standard.only(path for path in lacking.expected if not standard.leaf(path)).expected
    if left and (reference := maker()):
        standard = standard.widen(probe_reference(reference, left, most_unit, with_conditioning=True))
    return dataclasses.replace(standard, justified=frozenset(lacking.expected), opaque=unseen)


def _lacks_noise(standard: Standard, path: Path, outputs: Leaves) -> bool:
    """Whether a leaf has no noise at all, or differs from an exact one, as from a constant."""
    expected = standard.expected[path].value
    if not (isinstance(expected, np.ndarray) and expected.size and path in outputs):
        return False
    if (leaf := standard.leaf(path)) is None:
        return standard.noise is None or (
            is_inexact(expected.dtype) and not _is_equal(standard, path, outputs)
        )
    is_exact = leaf.noise.sigma is not None and not (leaf.noise.noisy or leaf.noise.reach)
    return is_exact and not _is_equal(standard, path, outputs)


def _is_equal(standard: Standard, path: Path, outputs: Leaves) -> bool:
    return compare_leaves(
        {path: outputs[path]}, {path: standard.expected[path]}, rtol=0, atol=0, allow_nan=True
    ).ok
