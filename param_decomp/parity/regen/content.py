"""Making a pin's content from a generator's `Case`."""

import dataclasses
from typing import Any

from ..checks.judge import agrees, establish
from ..comparison.trees import open_node
from ..errors import Inconclusive
from ..files.entries import input_entries, output_entries
from ..files.pin_format import Record, decode, encode
from ..noise.baseline import Baseline
from ..noise.levels import Noise
from ..pins.case import Case, is_x64_on
from ..processes.machine import describe
from ..programs.calls import observe
from ..reports.report import Report

_NO_NOISE = (
    "the reference did not give these outputs when they were pinned, so its noise was not stored; "
    "once it does, `parity regen NAME --force` stores it"
)


@dataclasses.dataclass(frozen=True)
class Recording:
    """A file's content, and what its author should know: `rerun` is the reference held to that file."""

    content: bytes
    warnings: tuple[str, ...]
    rerun: Report


def expected_values(case: Case) -> Any:
    """The outputs made elsewhere, if any. A model that is a callable pytree is a value, not a function."""
    is_function = callable(case.expected) and open_node(case.expected) is None
    if is_function and (values := case.expected()) is None:
        raise TypeError("The function given as expected= returned None, not the outputs to pin.")
    return values if is_function else case.expected


def record_case(case: Case, expected: Any) -> Recording:
    """Run and measure the reference. Raises `Inconclusive` for a pin that no candidate could pass."""
    inputs = input_entries(case.args, store=case.store_inputs)
    baseline = establish(case.reference, case.args, case.options, expected)
    leaves, from_elsewhere = baseline.expected, expected is not None
    if from_elsewhere:  # Nothing made elsewhere says what a call does to its arguments.
        leaves = leaves | {
            p: leaf for p, leaf in observe(case.reference, case.args).items() if p[0] == "args"
        }
    outputs = output_entries(leaves)
    notes = tuple(baseline.notes)
    content = encode(
        Record(inputs, outputs, baseline.noise, notes, case.options, from_elsewhere, is_x64_on(), describe())
    )
    # Judging by the decoded file proves the very bytes that tests will read.
    record = decode(content)
    rerun = agrees(case.reference, case.args, record.baseline, case.options)
    own = expected_agrees(expected, case, record) if from_elsewhere else rerun
    if not own.ok:
        raise Inconclusive(own.with_notes("these are the pin's own outputs, so no candidate could pass it"))
    if baseline.noise is not None:
        warnings = [*baseline.noise.warnings, *own.warnings]
    elif case.options.is_fixed:
        warnings = list(own.warnings)
    else:
        warnings = [f"{note}, so each check will measure the noise on its candidate" for note in notes]
    if not rerun.ok and record.noise is not None:
        # A wrong program's noise would go on setting the tolerance after the program is mended.
        content, warnings = encode(dataclasses.replace(record, noise=None, notes=(_NO_NOISE,))), []
    return Recording(content, tuple(dict.fromkeys(warnings)), rerun)


def expected_agrees(expected: Any, case: Case, record: Record) -> Report:
    """Outputs made elsewhere against the pinned ones, under the pin's tolerance."""
    outputs = {path: leaf for path, leaf in record.baseline.expected.items() if path[0] == "output"}
    # With no noise at all, it would be measured on this constant function, which has none.
    baseline = Baseline(outputs, record.noise or Noise({}, 0.0))
    return agrees(lambda: expected, (), baseline, dataclasses.replace(case.options, grad=False))
