"""Opening a pin with its generator's `Case`, unless the pin no longer checks what that says."""

import dataclasses

from ..checks.sides import Side
from ..checks.standards import standard_of
from ..engine.host import real_device
from ..errors import PinError
from ..files.disk import regen_command
from ..files.drift import drift_sizes, explain_changed_inputs, least_visible_error
from ..files.pin_format import PinRecord
from ..processes.machine import input_source_changes
from ..programs.calls import Function
from ..programs.trace import first_line
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..reports.report import LeafReport, Report
from ..reports.text import indented_list
from .arguments import restore_arguments
from .case import Case, has_expected_function
from .changes import Changes, find_changes, judge_expected, rerun_reference, standard_for
from .converted import old_inputs
from .drifted import jax_program
from .opened import OpenPin, rewrite_command


def open_case(name: str, case: Case, record: PinRecord, convert: Function | None) -> tuple[OpenPin, bool]:
    """Open a pin, or raise `PinError` if it is stale. Also returns whether its reference was called."""
    __tracebackhide__ = True
    changes = find_changes(case, record)
    if changes.settings:
        raise _stale(name, "its Case has changed", changes.settings)
    if convert and (moved := _open_moved(name, case, record, changes, convert)):
        return moved, False
    if changes.structure:
        _fail_if_loaded(name, record, changes.structure)
        lines = [leaf.summary for leaf in changes.structure]
        raise PinError(
            f"The pin {name} is stale: its generator's inputs are not the stored ones.{indented_list(lines)}"
            f"Run {regen_command(name)}. If they are the old values rearranged, it checks the new code "
            "against the old outputs and carries the pin over. Or give check a convert= from the stored "
            "inputs to the new ones. For a change that is meant to move the outputs, add --accept."
        )
    caveats: tuple[Finding, ...] = ()
    if changes.moved_arrays:  # Any `expected=` values have followed them, and so cannot be compared.
        caveats += (_excuse_moved_arrays(name, changes, record),)
    elif case.expected is not None and not has_expected_function(case):
        _require_pinned_values(name, case, record, changes.drift)

    # Copies even of the generator's own values, which another test could donate or change.
    args = restore_arguments(case.args, record.inputs if record.has_inputs else changes.inputs)
    drift = None if record.has_inputs else changes.drift
    if drift is not None:
        size = max(drift_sizes(drift, record).values(), default=0.0)
        caveats += (Finding(Kind.INPUTS_MOVED_BY_ROUNDING, size=size),)
    opened = OpenPin(name, case.reference, args, case.options, record, record.standard, caveats, drift)
    if changes.values and not record.is_from_reference:
        raise _stale(name, "its arguments have changed since the outputs were made", changes.values)
    if not record.is_from_reference or (drift is None and not changes.values):
        return opened, False
    reference = Side(case.reference, args, case.options, real_device())
    return _with_rerun_reference(opened, reference, changes.values), True


def _open_moved(
    name: str, case: Case, record: PinRecord, changes: Changes, convert: Function
) -> OpenPin | None:
    """Open a pin whose generator has moved to the tree that `convert` gives. Returns None if it has not."""
    __tracebackhide__ = True
    if changes.structure:
        old = old_inputs(record, case.args, convert)
    elif changes.moved_arrays:
        # The shapes are as they were, so only the values can show that these are the old ones rearranged.
        try:
            old = old_inputs(record, case.args, convert)
        except Exception:  # It is the user's code, and may be meant for the generator's own classes.
            return None
        if old and (old.misfits or old.other_values):
            return None
    else:
        return None
    if old is None:
        return None
    if old.misfits:
        lines = [leaf.summary for leaf in old.misfits]
        raise PinError(
            f"The generator of {name} has moved to another tree than convert makes of the stored inputs. "
            f"Beside what convert returns, the generator's arguments differ so:{indented_list(lines)}"
            "Have convert give the generator's tree."
        )
    if case.expected is not None and not has_expected_function(case):
        _require_pinned_values(name, case, record, old.drift)
    note = Finding(
        Kind.GENERATOR_MOVED, names=[x.name for x in old.other_values], command=regen_command(name)
    )
    return OpenPin(
        name, None, old.args, case.options, record, record.standard, (note,), old.drift, old.convert
    )


def _require_pinned_values(name: str, case: Case, record: PinRecord, drift: Report | None) -> None:
    __tracebackhide__ = True
    elsewhere = judge_expected(case.expected, case.options, standard_for(record, drift))
    if not elsewhere.ok:
        lines = [leaf.summary for leaf in elsewhere.bad_leaves]
        raise _stale(name, "its expected= values are not the pinned ones", lines)


def _excuse_moved_arrays(name: str, changes: Changes, record: PinRecord) -> Finding:
    """Raise, unless the inputs are stored and a library or the random stream has changed along with them."""
    __tracebackhide__ = True
    assert changes.arrays is not None
    lines = [leaf.summary for leaf in changes.moved_arrays]
    if not record.has_inputs:
        _fail_if_loaded(name, record, explain_changed_inputs(changes.arrays, changes.inputs, record.inputs))
        raise _stale(name, "it stores no inputs, and its generator now gives others", lines)
    if not (sources := input_source_changes(record.machine, record.libraries)):
        raise _stale(name, "its generator's inputs differ from the stored ones by more than rounding", lines)
    return Finding(
        Kind.INPUTS_CHANGED_WITH_LIBRARIES,
        names=[leaf.name for leaf in changes.moved_arrays],
        changes=sources,
        command=regen_command(name, "--accept"),
    )


def _with_rerun_reference(pin: OpenPin, reference: Side, changed_values: list[str]) -> OpenPin:
    """Have the reference show that changed values are harmless, and make the outputs of drifted inputs."""
    __tracebackhide__ = True
    record, drift = pin.record, pin.drift
    try:
        rerun = rerun_reference(reference, record, drift)
        problems = [] if rerun is None or rerun.ok else str(rerun).splitlines()
    except Exception as error:  # The reference is the user's code, and a pin's may no longer run at all.
        rerun, problems = None, [first_line(error)]
    if problems and changed_values:
        cause = "its arguments have changed, and with them its reference does not give the pinned outputs"
        raise _stale(pin.name, cause, [*changed_values, *problems])
    if problems or drift is None or jax_program(reference, record.standard.expected) is None:
        return pin
    caveats = [*pin.caveats, Finding(Kind.JUDGED_BY_LIVE_REFERENCE)]
    if rerun is not None and record.noise is not None:
        least, command = least_visible_error(drift, record), rewrite_command(pin.name)
        caveats.append(Finding(Kind.REFERENCE_HELD_WITH_DRIFT, smallest=least, command=command))
    # It is kept for later checks, by when a test may have patched the reference.
    standard = dataclasses.replace(standard_of(reference), is_pinned=True)
    return dataclasses.replace(pin, standard=standard, caveats=tuple(caveats), drift=None)


def _fail_if_loaded(name: str, record: PinRecord, leaves: list[LeafReport]) -> None:
    """Fail if the outputs were made elsewhere: they belong to a checkpoint, so the loader is at fault."""
    __tracebackhide__ = True
    if not (record.is_from_reference or record.has_inputs):
        conclude(Report(tuple(leaves), (Finding(Kind.LOADER_AT_FAULT, command=regen_command(name)),)), name)


def _stale(name: str, cause: str, changes: list[str]) -> PinError:
    return PinError(
        f"The pin {name} is stale: {cause}.{indented_list(changes)}"
        f"Run {regen_command(name)} to see what moved, and add --accept if that is intended."
    )
