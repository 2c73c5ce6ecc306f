"""Setting up an audit of a baseline: trace its reference, and judge each faulty run as a check would."""

import dataclasses

from ..comparison.tolerances import Options
from ..comparison.trees import Leaf
from ..diagnosis.audit import Audit, Outputs
from ..errors import UnusableError
from ..noise.baseline import Baseline, verdict
from ..programs.trace import Untraceable
from ..reports.report import Report
from .sides import Side


def audit(reference: Side, baseline: Baseline, options: Options) -> Audit:
    """Compile the reference with its faults. Iterating over the result plants them, line by line."""
    try:
        program = reference.program(baseline.expected)
    except Untraceable as error:
        raise UnusableError(
            f"Faults cannot be planted, since JAX cannot trace the reference ({error})."
        ) from None
    # A pin in half precision sees a fault through its wide result.
    wide = None if options.is_fixed else baseline.wide
    baseline = wide or baseline
    expected = {path: leaf for path, leaf in baseline.expected.items() if path in program.names}

    def judged(outputs: Outputs) -> Report:
        actual = {path: Leaf(leaf.name, outputs[path]) for path, leaf in expected.items()}
        return verdict(actual, dataclasses.replace(baseline, expected=expected), options)

    planted = Audit(program, 32 if wide else 0, catches=lambda outputs: judged(outputs).verdict == "fail")
    if not (report := judged(planted.faultless)).ok:
        raise UnusableError(
            f"The reference does not pass even with no fault planted; run `parity regen`.\n{report}"
        )
    return planted
