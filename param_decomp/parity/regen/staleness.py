"""Whether a pin is current, judged on values and never on source text; if not, what moved."""

import dataclasses
import textwrap
from typing import Any, Literal

from ..checks.judge import agrees
from ..files.drift import allowing_for, input_drift
from ..files.entries import Entry, input_entries
from ..files.pin_format import Record
from ..pins.arguments import abridged, restored, structure_changes
from ..pins.case import Case, is_x64_on, x64_as
from ..pins.check import machine_note
from ..reports.report import Report
from .content import expected_agrees

DISAGREES = "the reference does not give the expected outputs"


@dataclasses.dataclass(frozen=True)
class Standing:
    """A pin "disagrees" if only its reference is at fault: the outputs made elsewhere have not moved."""

    status: Literal["current", "moved", "inconclusive", "disagrees"]
    headline: str = ""
    findings: tuple[str, ...] = ()


def standing(case: Case, expected: Any, record: Record) -> Standing:
    """Compare what a generator gives now with what its pin holds."""
    inputs = input_entries(case.args)
    changes = {"settings": _setting_changes(case, expected, record)}
    changes["inputs"] = abridged(structure_changes(case.args, record.inputs))
    drift = input_drift(inputs, record.inputs)
    if drift is not None and not drift.ok:
        leaves = [f"{leaf.name}: {leaf.used:.3g} tolerances; {leaf.findings[0]}" for leaf in drift.bad_leaves]
        changes["inputs"].append(_headed("inputs changed by more than rounding", "\n".join(abridged(leaves))))
    # What is computed from the generator's inputs, and not from stored ones, carries their drift.
    tolerant = allowing_for(drift, record) if drift is not None and drift.ok else record
    record = record if record.has_inputs else tolerant
    if expected is not None and not (elsewhere := expected_agrees(expected, case, tolerant)).ok:
        changes["expected outputs"] = [_headed("the expected= values against the pinned ones", elsewhere)]
    moved = [part for part, lines in changes.items() if lines]
    findings = [line for lines in changes.values() for line in lines]

    rerun = _on_old_inputs(
        case, record, inputs, inputs_moved=bool(changes["inputs"]), anything_moved=bool(moved)
    )
    if isinstance(rerun, str):
        findings.append(
            f"the new code cannot be tried on the old inputs, so a bug in it would go unseen: {rerun}"
        )
    elif moved or not rerun.ok:
        findings.append(_headed("the new code on the old inputs", rerun))
    else:
        return Standing("current")
    findings.append(machine_note(record))
    if not moved and expected is not None and not _only_mutations_differ(rerun):
        return Standing("disagrees", DISAGREES, tuple(findings))
    if isinstance(rerun, Report) and rerun.verdict == "fail":
        moved.append("outputs")
    if not moved:
        return Standing("inconclusive", "the reference cannot be judged against its pin", tuple(findings))
    return Standing("moved", f"{' and '.join(', '.join(moved).rsplit(', ', 1))} changed", tuple(findings))


def _only_mutations_differ(rerun: Report | str) -> bool:
    """Those are the reference's own even under `expected=`, so --accept may replace them."""
    return isinstance(rerun, Report) and all(leaf.path[:1] == ("args",) for leaf in rerun.bad_leaves)


def _setting_changes(case: Case, expected: Any, record: Record) -> list[str]:
    """The file records these for `frozen`, so it must follow the Case."""
    then = dataclasses.asdict(record.options)
    then |= {
        "store_inputs": record.has_inputs,
        "expected given": record.from_elsewhere,
        "jax_enable_x64": record.x64,
    }
    now = dataclasses.asdict(case.options)
    has_inputs = case.store_inputs or not any(entry.is_array for entry in record.inputs)
    now |= {"store_inputs": has_inputs, "expected given": expected is not None, "jax_enable_x64": is_x64_on()}
    return [f"{key}: {then[key]} -> {now[key]}" for key in then if then[key] != now[key]]


def _on_old_inputs(
    case: Case, record: Record, inputs: tuple[Entry, ...], *, inputs_moved: bool, anything_moved: bool
) -> Report | str:
    """The reference on the stored inputs, under the stored tolerance, or why it cannot be run so."""
    if inputs_moved and not record.has_inputs:
        return "the pin does not store them"
    # An array that is new keeps the generator's value, so that adding a parameter does not hide a bug.
    signatures = {entry.path: entry.signature for entry in inputs if entry.is_array}
    if any(signatures.get(entry.path) != entry.signature for entry in record.inputs if entry.is_array):
        return "they do not fit its arguments"
    try:
        with x64_as(record.x64):
            args = restored(case.args, record.inputs) if record.has_inputs else case.args
            return agrees(case.reference, args, record.baseline, record.options)
    except Exception as error:
        if not anything_moved:
            raise
        return f"{type(error).__name__}: {error}"


def _headed(heading: str, report: Report | str) -> str:
    return f"{heading}:\n{textwrap.indent(str(report), '  ')}"
