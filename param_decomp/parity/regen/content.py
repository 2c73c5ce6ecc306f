"""A pin's content: making it from a `Case`, and telling whether the stored content is still current.

Staleness is judged on values, and never on source text.
"""

import dataclasses
import textwrap
from typing import Any, Literal

from ..checks.check import judge_candidate, one_check, require_masks
from ..checks.explanation import trail_to_pin
from ..checks.sides import Side
from ..checks.standards import standard_of, standard_of_values
from ..comparison.trees import Leaves
from ..engine.host import real_device
from ..errors import PreconditionFailed
from ..files.digests import code_digest
from ..files.entries import input_entries, output_entries
from ..files.pin_format import PinRecord, decode, encode
from ..pins.arguments import are_plain, restore_arguments
from ..pins.case import Case, has_expected_function, is_x64_on, x64_as
from ..pins.changes import Changes, find_changes, judge_expected, rerun_reference, standard_for
from ..pins.drifted import could_be_drift, jax_program
from ..pins.opened import machine_note
from ..processes.machine import describe, libraries_in_use
from ..processes.packages import versions_behind
from ..programs.calls import Function
from ..programs.edits import keep_outputs
from ..reports import wording
from ..reports.findings import Finding, Kind
from ..reports.report import Report
from ..reports.text import first_few
from ..verdict.readings import with_open_sites
from .carrying import try_rearranged

# Listed for each pin. A new seed changes every leaf of every pin.
_MOST_CHANGES = 10
_GIVE_CONVERT = (
    "if the tree has changed, write a function from the stored inputs to the new arguments, and give it as "
    "--convert module:function. The pin is then carried over if the new code gives the old outputs"
)
DISAGREES = "the reference does not give the expected outputs"


@dataclasses.dataclass(frozen=True)
class NewPin:
    """A file's content, and what its author should know: `rerun` is the reference held to that file."""

    content: bytes
    warnings: tuple[str, ...]
    rerun: Report


def expected_values(case: Case) -> Any:
    """Return the outputs made elsewhere, if any."""
    is_function = has_expected_function(case)
    if is_function and (values := case.expected()) is None:
        raise TypeError("The function given as expected= returned None, not the outputs to pin.")
    return values if is_function else case.expected


@one_check()
def record_case(case: Case, expected: Any) -> NewPin:
    """Run and measure the reference. Raises `Inconclusive` or `Mismatch` if nothing could pass the pin."""
    inputs = input_entries(case.args, store=case.store_inputs)
    reference, from_elsewhere = (
        Side(case.reference, case.args, case.options, real_device()),
        expected is not None,
    )
    require_masks(reference)
    standard = standard_of_values(expected, reference) if from_elsewhere else standard_of(reference)
    leaves, wide = standard.expected, standard.wide
    if from_elsewhere:  # Nothing made elsewhere says what a call does to its arguments.
        leaves = leaves | {p: leaf for p, leaf in reference.outputs().items() if p[0] == "args"}
    if wide:
        wide = with_open_sites(wide, keep_outputs(reference.program(standard.expected), wide.values))
    made = PinRecord(
        inputs,
        output_entries(leaves),
        standard.noise,
        standard.caveats,
        case.options,
        from_elsewhere,
        is_x64_on(),
        describe(),
        wide,
        libraries=libraries_in_use(),
        traced_libraries=_traced_libraries(reference, standard.expected),
    )
    if reference.notices.is_pytorch and not from_elsewhere:
        made = dataclasses.replace(made, pytorch=True, standalone=are_plain(case.args, inputs))
    if made.is_from_reference and not made.has_inputs and (program := jax_program(reference, leaves)):
        made = dataclasses.replace(made, program=code_digest(program))
    # Judging by the decoded file proves the very bytes that tests will read.
    record = decode(encode(made))
    rerun = judge_candidate(reference, None, record.standard).report
    own = judge_expected(expected, case.options, record.standard) if from_elsewhere else rerun
    if not own.ok:
        raise PreconditionFailed(own.with_caveats(Finding(Kind.OWN_OUTPUTS)))
    if not rerun.ok and record.noise is not None:
        # A wrong program's noise would go on setting the tolerance after the program is mended.
        return NewPin(
            encode(dataclasses.replace(made, noise=None, caveats=(Finding(Kind.NOISE_NOT_STORED),))),
            (),
            rerun,
        )
    trail, problems = trail_to_pin(standard, reference)
    said = Report((), (*standard.noise_warnings(), *standard.noise_notes(), *problems))
    warnings = [*said.warnings, *said.notes]
    if standard.noise is not None or case.options.is_fixed:
        warnings += own.warnings
    else:
        untraceable = wording.sentences(standard.caveats, wording.WEAKENINGS)
        warnings += [f"{why}, so each check will measure the noise on its candidate" for why in untraceable]
    return NewPin(encode(dataclasses.replace(made, trail=trail)), tuple(dict.fromkeys(warnings)), rerun)


def _traced_libraries(reference: Side, expected: Leaves) -> dict[str, str]:
    reference.program_or_none(expected)  # Under fixed tolerances it has not been traced yet.
    known = {*describe(), "param-decomp-parity"}
    return {
        name: x for name, x in versions_behind(reference.notices.find_files()).items() if name not in known
    }


@dataclasses.dataclass(frozen=True)
class Staleness:
    """How a pin is stale. It "disagrees" if its reference moved and the outputs made elsewhere did not.

    It is "rearranged" if its inputs have another layout, in which the reference gives the pinned outputs.
    """

    status: Literal["current", "rearranged", "moved", "inconclusive", "disagrees"]
    headline: str = ""
    findings: tuple[str, ...] = ()


@one_check()
def staleness(case: Case, expected: Any, record: PinRecord, convert: Function | None = None) -> Staleness:
    """Compare what a generator gives now with what its pin holds."""
    found = find_changes(case, record)
    changes = {"settings": found.settings}
    changes["inputs"] = first_few([x.summary for x in found.structure], _MOST_CHANGES)
    if found.moved_arrays:
        leaves = [f"{leaf.name}: {leaf.used:.3g} tolerances; {leaf.lines[0]}" for leaf in found.moved_arrays]
        worst = "\n".join(first_few(leaves, _MOST_CHANGES))
        changes["inputs"].append(_with_heading("inputs changed by more than rounding", worst))
    # What is computed from the generator's inputs, and not from stored ones, carries their drift.
    tolerant = standard_for(record, found.drift)
    if expected is not None and not (elsewhere := judge_expected(expected, case.options, tolerant)).ok:
        changes["expected outputs"] = [
            _with_heading("the expected= values against the pinned ones", elsewhere)
        ]

    rerun: Report | str | None
    if trial := try_rearranged(case, record, found, convert):
        if trial.can_carry and not (found.settings or "expected outputs" in changes):
            headline = "its inputs have another layout, in which the new code gives the old outputs"
            return Staleness("rearranged", headline, (str(trial.result),))
        rerun, may_be_drift = trial.result, False
    else:
        rerun, may_be_drift = _on_old_inputs(case, record, found, anything_moved=any(changes.values()))
    has_passed = rerun is None or (isinstance(rerun, Report) and rerun.ok)
    if not (record.is_from_reference and has_passed):
        changes["inputs"] += first_few(found.values, _MOST_CHANGES)
    if may_be_drift:
        changes["inputs"].append(
            "the inputs have drifted by rounding, which may be all that moved the outputs"
        )
    moved = [part for part, lines in changes.items() if lines]
    findings = [line for lines in changes.values() for line in lines]
    if has_passed and not moved:
        return Staleness("current")
    if isinstance(rerun, str):
        findings.append(
            f"the new code cannot be tried on the old inputs, so a bug in it would go unseen: {rerun}"
        )
    elif rerun is None:
        findings.append("the reference has the operations and constants that were pinned")
    else:
        findings.append(_with_heading("the new code on the old inputs", rerun))
    findings += trial.notes if trial else ()
    if found.structure and not convert and not (trial and isinstance(rerun, Report) and not rerun.ok):
        findings.append(_GIVE_CONVERT)
    findings.append(wording.sentence(machine_note(record)))
    if not moved and expected is not None and not _only_mutations_differ(rerun):
        return Staleness("disagrees", DISAGREES, tuple(findings))
    if isinstance(rerun, Report) and rerun.verdict == "fail":
        moved.append("outputs")
    if not moved:
        return Staleness("inconclusive", "the reference cannot be judged against its pin", tuple(findings))
    return Staleness("moved", f"{' and '.join(', '.join(moved).rsplit(', ', 1))} changed", tuple(findings))


def _only_mutations_differ(rerun: Report | str | None) -> bool:
    """Tell whether only mutations differ. --accept may replace those even under `expected=`."""
    return isinstance(rerun, Report) and all(leaf.path[:1] == ("args",) for leaf in rerun.bad_leaves)


def _on_old_inputs(
    case: Case, record: PinRecord, found: Changes, *, anything_moved: bool
) -> tuple[Report | str | None, bool]:
    """Give what `rerun_reference` does on the stored inputs, or say why it cannot be run so.

    Also returns whether it failed in a way that drift could explain.
    """
    if (found.structure or found.moved_arrays) and not record.has_inputs:
        return "the pin does not store them", False
    # An array that is new keeps the generator's value, so that adding a parameter does not hide a bug.
    signatures = {entry.path: entry.signature for entry in found.inputs if entry.is_array}
    if any(signatures.get(entry.path) != entry.signature for entry in record.inputs if entry.is_array):
        return "they do not fit its arguments", False
    drift = None if record.has_inputs else found.drift
    try:
        with x64_as(record.x64):
            args = restore_arguments(case.args, record.inputs) if record.has_inputs else case.args
            reference = Side(case.reference, args, record.options, real_device())
            rerun = rerun_reference(reference, record, drift)
            if rerun is None or drift is None:
                return rerun, False
            return rerun, could_be_drift(rerun, reference, record, drift)
    except Exception as error:  # The reference is the user's code, which need not accept its old inputs.
        if not (anything_moved or found.values):
            raise
        return f"{type(error).__name__}: {error}", False


def _with_heading(heading: str, report: Report | str) -> str:
    return f"{heading}:\n{textwrap.indent(report if isinstance(report, str) else report.details, '  ')}"
