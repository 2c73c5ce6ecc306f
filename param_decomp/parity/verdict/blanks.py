"""Outputs that are all zero, infinite or NaN, on which a wrong program agrees as well as a right one."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np

from ..comparison.close import compare_leaves, is_blank, note_blank_leaves
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path
from ..engine.noise_model import NoiseModel
from ..programs.dataflow import downstream
from ..programs.program import Program
from ..reports.findings import Finding, Kind
from ..reports.report import Report
from .decide import require_evidence
from .judge import Judgement
from .standard import LeafStandard


class Origins(NamedTuple):
    """The leaves that depend on no array and no arithmetic, and those that arithmetic goes into."""

    stated: Set[Path]
    computed: Set[Path]


def require_information(judgement: Judgement, find_origins: Callable[[], Origins]) -> Report:
    """Make a pass inconclusive if all that the reference computes is blank, and else name the blank leaves.

    A counter, or an argument that is handed back, is no evidence for the arithmetic beside it. Zeros that the
    reference simply states are what the candidate is meant to give, and so are evidence.
    """
    report, expected = judgement.report, judgement.standard.expected
    compared = {leaf.path: leaf for leaf in report.leaves if leaf.size} if report.ok else {}
    blank = {path for path, leaf in compared.items() if not leaf.used and is_blank(expected[path].value)}
    blank = {path for path in blank if not _cancels(judgement.standard.leaf(path))}
    if not blank:
        return report
    stated, computed = find_origins()
    floats = [path for path in compared if _is_measured_float(expected[path].value)]
    evidence = [path for path in floats if path in computed] or floats or list(compared)
    if (blank - stated).issuperset(evidence):
        return require_evidence(
            report, Finding(Kind.ALL_BLANK, names=[compared[path].name for path in evidence])
        )
    return note_blank_leaves(report, expected)


def origins_by_value(expected: Leaves, arguments: Leaves) -> Origins:
    """Without a program, every leaf counts as computed unless it equals an argument."""

    def is_handed_back(path: Path) -> bool:
        others = ({path: argument} for argument in arguments.values())
        return any(compare_leaves(other, {path: expected[path]}, rtol=0, atol=0).ok for other in others)

    return Origins(set(), {path for path in expected if not is_handed_back(path)})


def origins_in(reference: Program) -> Origins:
    rounded = NoiseModel(reference.block).facts.noisy
    outputs = dict(zip(reference.names, reference.block.outputs, strict=True))
    # An array that it closes over may be an input like any other, unless it is returned as it is.
    arrays = downstream(reference.block, reference.block.inputs)
    stated = {
        p for p, var in outputs.items() if p not in reference.computed_paths or var not in (arrays | rounded)
    }
    return Origins(stated, {path for path, var in outputs.items() if var in rounded})


def _cancels(leaf: LeafStandard | None) -> bool:
    """Zeros that have noise are what is left of terms that cancel, which a wrong program would not give."""
    return bool(leaf and leaf.noise.noisy and not leaf.expected.any())


def _is_measured_float(value: Any) -> bool:
    """A lone whole number other than zero is a counter, whatever its dtype."""
    if not (isinstance(value, float) or is_inexact(getattr(value, "dtype", None))):
        return False
    return bool(np.ndim(value)) or not (value and complex(value).real.is_integer())
