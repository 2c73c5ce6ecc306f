"""`measure` and its `Baseline`: a measured reference, for candidates that are only values."""

import dataclasses
from typing import Any

from ..comparison.tolerances import Options
from ..engine.host import real_device
from ..noise.levels import Noise
from ..programs.calls import Function, output_leaves
from ..programs.trace import Untraceable
from ..reports.ledger import record
from ..reports.report import Report
from ..verdict.blanks import Origins, origins_in, require_information
from ..verdict.decide import require_resolution
from ..verdict.judge import judge
from ..verdict.standard import Standard
from .check import one_check
from .sides import Side
from .standards import measure_reference


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Baseline:
    """A reference's outputs and their rounding noise. `measure` makes one, and `compare` judges by it."""

    standard: Standard
    origins: Origins

    def compare(self, outputs: Any, *, allow_nan: bool = False) -> Report:
        """Report on what another program returned for the same arguments."""
        standard = self.standard.only(path for path in self.standard.expected if path[0] == "output")
        judgement = judge(output_leaves(outputs), standard, Options(allow_nan=allow_nan))
        return record(require_resolution(require_information(judgement, lambda: self.origins)))

    def __repr__(self) -> str:
        noise = self.standard.noise or Noise({})
        leaves = (
            f"{leaf.name}: noise {noise.describe(path)}" for path, leaf in self.standard.expected.items()
        )
        return f"<Baseline {'; '.join(leaves)}>"


def measure(reference: Function, *args: Any) -> Baseline:
    """Run `reference` on copies of `args`, and measure how far rounding alone could move each output.

    Raises `Inconclusive` if the reference disagrees with its own operations, and TypeError if JAX cannot
    trace it.
    """
    __tracebackhide__ = True
    side = Side(reference, args, Options(), real_device())
    try:
        with one_check():
            standard = measure_reference(side).with_caveats(*side.notices.caveats)
            return Baseline(standard, origins_in(side.program(standard.expected)))
    except Untraceable as error:
        raise TypeError(
            f"measure needs a function that JAX can trace, and this one gave {error}. Measure the JAX "
            "side, or use assert_parity(candidate, reference, *args), which does so by itself. PyTorch code "
            "can be measured through parity.from_torch."
        ) from None
