"""Setting up an audit of a standard: trace its reference, and judge each faulty run as a check would."""

import math

from ..comparison.trees import Leaf
from ..diagnosis.audit import Audit, Outputs
from ..errors import UnusableError
from ..inputs.coverage import Coverage, watch_run
from ..programs.program import Program
from ..programs.source import Source
from ..programs.trace import Untraceable
from ..reports.report import Report
from ..verdict.judge import judge
from ..verdict.standard import Standard
from .sides import Side


def audit(reference: Side, standard: Standard) -> Audit:
    """Compile the reference with its faults. Iterating over the result plants them, line by line."""
    try:
        program = reference.program(standard.expected)
    except Untraceable as error:
        raise UnusableError(
            f"Faults cannot be planted, since JAX cannot trace the reference ({error})."
        ) from None
    _use_lines_of_libraries(program)
    # A pin in half precision sees a fault through its wide result.
    is_wide = standard.wide is not None and not reference.options.is_fixed
    standard = (standard.for_wide_runs() if is_wide else standard).only(program.names)

    def report_on(outputs: Outputs) -> Report:
        leaves = {path: Leaf(leaf.name, outputs[path]) for path, leaf in standard.expected.items()}
        return judge(leaves, standard, reference.options).report

    catches = lambda outputs: report_on(outputs).verdict == "fail"
    planted = Audit(program, 32 if is_wide else 0, catches, _one_sided(program))
    if not (report := report_on(planted.faultless)).ok:
        raise UnusableError(
            f"The reference does not pass even with no fault planted; run `parity regen`.\n{report}"
        )
    return planted


def _use_lines_of_libraries(program: Program) -> None:
    """One line of the user's stands for a whole layer or optimiser, so a seen term would hide others."""
    for op in program.block.walk():
        if line := op.find_library_line():
            op.stack = [line, *op.stack]


def _one_sided(program: Program) -> dict[Source, list[str]]:
    """Describe, by line, the comparisons and clips that go only one way on the pinned inputs."""
    coverage, found = Coverage(), dict[Source, list[str]]()
    coverage.add(watch_run(program, math.inf))
    for x in coverage.one_sided():
        if x.is_written:
            found.setdefault(x.source, []).append(
                f"a {'bound' if x.is_clip else 'comparison'} {x.describe()}"
            )
    return found
