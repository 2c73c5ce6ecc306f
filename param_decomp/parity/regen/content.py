"""A pin's content: making it from a `Case`, and telling whether the stored content is still current.

Staleness is judged on values, and never on source text.
"""

import dataclasses
import textwrap
from typing import Any, Literal

from ..checks.explanation import trail_to_pin
from ..checks.judge import establish, judge
from ..checks.measure import in_time
from ..checks.sides import Side
from ..comparison import where
from ..comparison.trees import open_node
from ..engine.host import real_device
from ..errors import Inconclusive
from ..files.drift import allowing_for, input_drift
from ..files.entries import PinEntry, input_entries, output_entries
from ..files.pin_format import PinRecord, decode, encode
from ..noise.baseline import Baseline
from ..noise.constants import with_constants
from ..noise.levels import Noise
from ..pins.arguments import are_plain, restore_arguments, structure_changes
from ..pins.case import Case, is_x64_on, x64_as
from ..pins.pin import machine_note
from ..processes.machine import describe
from ..reports.report import Report, abridged

# Listed for each pin. A new seed changes every leaf of every pin.
_MOST_CHANGES = 10
DISAGREES = "the reference does not give the expected outputs"
_NO_NOISE = (
    "the reference did not give these outputs when they were pinned, so its noise was not stored; "
    "once it does, `parity regen NAME --force` stores it"
)


@dataclasses.dataclass(frozen=True)
class NewPin:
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


@in_time()
def record_case(case: Case, expected: Any) -> NewPin:
    """Run and measure the reference. Raises `Inconclusive` for a pin that no candidate could pass."""
    inputs = input_entries(case.args, store=case.store_inputs)
    reference = Side(case.reference, case.args, case.options)
    baseline = establish(reference, case.options, expected, real_device())
    leaves, from_elsewhere = baseline.expected, expected is not None
    if from_elsewhere:  # Nothing made elsewhere says what a call does to its arguments.
        leaves = leaves | {p: leaf for p, leaf in reference.run().items() if p[0] == "args"}
    outputs = output_entries(leaves)
    wide = baseline.wide and with_constants(baseline.wide, reference.program(baseline.expected))
    standard = baseline.noise, baseline.notes, case.options
    made = PinRecord(
        inputs, outputs, *standard, from_elsewhere, is_x64_on(), describe(), baseline.weakened, wide
    )
    if reference.notices.is_pytorch and not from_elsewhere:
        made = dataclasses.replace(made, pytorch=True, standalone=are_plain(case.args, inputs))
    # Judging by the decoded file proves the very bytes that tests will read.
    record = decode(encode(made))
    rerun = judge(reference, record.baseline, case.options, device=real_device(), diagnose=False)
    own = _expected_agrees(expected, case, record) if from_elsewhere else rerun
    if not own.ok:
        raise Inconclusive(own.with_notes("these are the pin's own outputs, so no candidate could pass it"))
    if baseline.noise is not None:
        warnings = [*baseline.noise.warnings, *own.warnings]
    elif case.options.is_fixed:
        warnings = list(own.warnings)
    else:
        warnings = [
            f"{note}, so each check will measure the noise on its candidate" for note in baseline.weakened
        ]
    if not rerun.ok and record.noise is not None:
        # A wrong program's noise would go on setting the tolerance after the program is mended.
        return NewPin(
            encode(dataclasses.replace(made, noise=None, notes=(_NO_NOISE,), weakened=())), (), rerun
        )
    trail, problems = trail_to_pin(baseline, reference)
    content = encode(dataclasses.replace(made, trail=trail))
    return NewPin(content, tuple(dict.fromkeys([*warnings, *problems])), rerun)


def _expected_agrees(expected: Any, case: Case, record: PinRecord) -> Report:
    """Outputs made elsewhere against the pinned ones, under the pin's tolerance."""
    outputs = {path: leaf for path, leaf in record.baseline.expected.items() if path[0] == "output"}
    # With no noise at all, it would be measured on this constant function, which has none.
    baseline = Baseline(outputs, record.noise or Noise({}, 0.0))
    options = dataclasses.replace(case.options, grad=False)
    return judge(Side(lambda: expected, (), options), baseline, options, diagnose=False)


@dataclasses.dataclass(frozen=True)
class Staleness:
    """A pin "disagrees" if only its reference is at fault: the outputs made elsewhere have not moved."""

    status: Literal["current", "moved", "inconclusive", "disagrees"]
    headline: str = ""
    findings: tuple[str, ...] = ()


def staleness(case: Case, expected: Any, record: PinRecord) -> Staleness:
    """Compare what a generator gives now with what its pin holds."""
    inputs = input_entries(case.args)
    changes = {"settings": _setting_changes(case, expected, record)}
    changes["inputs"] = abridged(structure_changes(case.args, record.inputs), _MOST_CHANGES)
    drift = input_drift(inputs, record.inputs)
    if drift is not None and not drift.ok:
        leaves = [f"{leaf.name}: {leaf.used:.3g} tolerances; {leaf.findings[0]}" for leaf in drift.bad_leaves]
        worst = "\n".join(abridged(leaves, _MOST_CHANGES))
        changes["inputs"].append(_headed("inputs changed by more than rounding", worst))
    # What is computed from the generator's inputs, and not from stored ones, carries their drift.
    tolerant = allowing_for(drift, record) if drift is not None and drift.ok else record
    record = record if record.has_inputs else tolerant
    if expected is not None and not (elsewhere := _expected_agrees(expected, case, tolerant)).ok:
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
        return Staleness("current")
    findings.append(machine_note(record))
    if not moved and expected is not None and not _only_mutations_differ(rerun):
        return Staleness("disagrees", DISAGREES, tuple(findings))
    if isinstance(rerun, Report) and rerun.verdict == "fail":
        moved.append("outputs")
    if not moved:
        return Staleness("inconclusive", "the reference cannot be judged against its pin", tuple(findings))
    return Staleness("moved", f"{' and '.join(', '.join(moved).rsplit(', ', 1))} changed", tuple(findings))


def _only_mutations_differ(rerun: Report | str) -> bool:
    """Those are the reference's own even under `expected=`, so --accept may replace them."""
    return isinstance(rerun, Report) and all(leaf.path[:1] == ("args",) for leaf in rerun.bad_leaves)


def _setting_changes(case: Case, expected: Any, record: PinRecord) -> list[str]:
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
    changes = [] if where.are_the_same(then.pop("where"), now["where"]) else ["where= gives other masks"]
    return changes + [f"{key}: {then[key]} -> {now[key]}" for key in then if then[key] != now[key]]


def _on_old_inputs(
    case: Case, record: PinRecord, inputs: tuple[PinEntry, ...], *, inputs_moved: bool, anything_moved: bool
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
            args = restore_arguments(case.args, record.inputs) if record.has_inputs else case.args
            return judge(
                Side(case.reference, args, record.options),
                record.baseline,
                record.options,
                device=real_device(),
                diagnose=False,
            )
    except Exception as error:  # The reference is the user's code, which need not accept its old inputs.
        if not anything_moved:
            raise
        return f"{type(error).__name__}: {error}"


def _headed(heading: str, report: Report | str) -> str:
    return f"{heading}:\n{textwrap.indent(str(report), '  ')}"
