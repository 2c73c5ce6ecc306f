"""How a `Case` differs from its pin. A check and `parity regen` both ask here, so that they agree."""

import dataclasses
from typing import Any

from ..checks.check import judge_candidate
from ..checks.sides import Side
from ..comparison import where
from ..comparison.tolerances import Options
from ..files.drift import allow_for_drift, input_drift
from ..files.entries import PinEntry, input_entries
from ..files.pin_format import PinRecord
from ..noise.levels import Noise
from ..reports.report import LeafReport, Report
from ..verdict.standard import Standard
from .arguments import structure_changes, value_changes
from .case import Case, needs_x64
from .drifted import is_pinned_program


@dataclasses.dataclass(frozen=True)
class Changes:
    """The differences that show without running anything. `inputs` are the generator's."""

    inputs: tuple[PinEntry, ...]
    settings: list[str]
    structure: list[LeafReport]
    # The arguments that are not arrays.
    values: list[str]
    # The arrays whose bits differ, if there are any. It passes if rounding explains them all.
    arrays: Report | None

    @property
    def drift(self) -> Report | None:
        """The report on the arrays, if they differ, and only by rounding."""
        return self.arrays if self.arrays is not None and not self.arrays.bad_leaves else None

    @property
    def moved_arrays(self) -> list[LeafReport]:
        """The arrays that differ by more than rounding."""
        return [] if self.arrays is None else self.arrays.bad_leaves


def find_changes(case: Case, record: PinRecord) -> Changes:
    """Compare a generator's options and arguments with the pinned ones."""
    __tracebackhide__ = True
    inputs = input_entries(case.args)
    return Changes(
        inputs,
        _setting_changes(case, record),
        structure_changes(case.args, record.inputs),
        value_changes(inputs, record.inputs),
        input_drift(inputs, record.inputs),
    )


def rerun_reference(reference: Side, record: PinRecord, drift: Report | None) -> Report | None:
    """Hold a reference to its pin. `drift` is that of the inputs which it runs on.

    Returns None if they have drifted and it is the pinned program, which leaves nothing to judge.
    """
    __tracebackhide__ = True
    if drift is not None and is_pinned_program(reference, record):
        return None
    return judge_candidate(reference, None, standard_for(record, drift)).report


def standard_for(record: PinRecord, drift: Report | None) -> Standard:
    """Return the pin's standard, for what was computed from inputs with this drift."""
    return record.standard if drift is None else allow_for_drift(drift, record)


def judge_expected(expected: Any, options: Options, pinned: Standard) -> Report:
    """Hold outputs that were made elsewhere to the pinned ones, under the pin's tolerance."""
    outputs = {path: leaf for path, leaf in pinned.expected.items() if path[0] == "output"}
    # With no noise at all, it would be measured on this constant function, which has none.
    standard = Standard(outputs, pinned.noise or Noise({}))
    return judge_candidate(
        Side(lambda: expected, (), dataclasses.replace(options, grad=False)), None, standard
    ).report


def _setting_changes(case: Case, record: PinRecord) -> list[str]:
    """List the changed settings. The file records them for `frozen`, so it must follow the Case."""
    then = dataclasses.asdict(record.options)
    then |= {
        "store_inputs": record.has_inputs,
        "expected given": record.from_elsewhere,
        "jax_enable_x64": record.x64,
    }
    now = dataclasses.asdict(case.options)
    has_inputs = case.store_inputs or not any(entry.is_array for entry in record.inputs)
    now |= {
        "store_inputs": has_inputs,
        "expected given": case.expected is not None,
        "jax_enable_x64": needs_x64(case.args),
    }
    changes = [] if where.are_the_same(then.pop("where"), now["where"]) else ["where= gives other masks"]
    return changes + [f"{key}: {then[key]} -> {now[key]}" for key in then if then[key] != now[key]]
