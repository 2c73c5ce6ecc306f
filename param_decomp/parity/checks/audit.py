"""Setting up an audit of a standard: trace its reference, and judge each faulty run as a check would."""

from pathlib import Path

from ..comparison.trees import Leaf
from ..diagnosis.audit import Audit, Outputs
from ..errors import UnusableError
from ..programs.program import Program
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
    _use_lines_of_optax(program)
    # A pin in half precision sees a fault through its wide result.
    is_wide = standard.wide is not None and not reference.options.is_fixed
    standard = (standard.for_wide_runs() if is_wide else standard).only(program.names)

    def report_on(outputs: Outputs) -> Report:
        leaves = {path: Leaf(leaf.name, outputs[path]) for path, leaf in standard.expected.items()}
        return judge(leaves, standard, reference.options).report

    planted = Audit(
        program, 32 if is_wide else 0, catches=lambda outputs: report_on(outputs).verdict == "fail"
    )
    if not (report := report_on(planted.faultless)).ok:
        raise UnusableError(
            f"The reference does not pass even with no fault planted; run `parity regen`.\n{report}"
        )
    return planted


def _use_lines_of_optax(program: Program) -> None:
    """One line of the user's stands for a whole optimiser, so any term that is seen would hide the rest."""
    for op in program.block.walk():
        if (line := op.find_library_line()) and "optax" in Path(line.file).parts:
            op.stack = [line, *op.stack]
