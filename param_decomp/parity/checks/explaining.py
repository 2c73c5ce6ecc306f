"""What a failure says beyond its numbers: which side is nearer the truth, and where the two part."""

from ..comparison.report import Report
from ..comparison.trees import Leaves
from ..execution.calling import Arguments, Function
from ..rounding.baseline import Baseline


def explained(
    report: Report,
    candidate: Function,
    reference: Function,
    args: Arguments,
    actual: Leaves,
    baseline: Baseline,
    grad: bool,
) -> Report:
    return report
