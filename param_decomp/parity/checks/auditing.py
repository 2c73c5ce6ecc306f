"""Setting up an audit of a baseline: trace its reference, and judge each faulty run as a check would."""

import dataclasses

from ..comparison.report import Report
from ..comparison.trees import Leaf
from ..diagnosis.auditing import Audit, Outputs
from ..errors import UnusableError
from ..execution.calling import Arguments, Function
from ..rounding.baseline import Baseline
from ..rounding.measuring import trace_like
from ..rounding.traced import Untraceable
from .judging import Options, verdict


def audit(reference: Function, args: Arguments, baseline: Baseline, options: Options) -> Audit:
    """Compile the reference with its faults. Iterating over the result plants them, line by line."""
    try:
        traced = trace_like(reference, args, baseline.expected, options.grad)
    except Untraceable as error:
        raise UnusableError(
            f"Faults cannot be planted, since JAX cannot trace the reference ({error})."
        ) from None
    expected = {path: leaf for path, leaf in baseline.expected.items() if path in traced.names}

    def judged(outputs: Outputs) -> Report:
        actual = {path: Leaf(leaf.name, outputs[path]) for path, leaf in expected.items()}
        return verdict(actual, dataclasses.replace(baseline, expected=expected), options)

    planted = Audit(traced, catches=lambda outputs: judged(outputs).verdict == "fail")
    if not (report := judged(planted.faultless)).ok:
        raise UnusableError(
            f"The reference does not pass even with no fault planted; run `parity regen`.\n{report}"
        )
    return planted
