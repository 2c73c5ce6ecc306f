"""The ledger of checks, with no pytest plugin in between."""

import math
import threading

import pytest

from param_decomp.parity import Inconclusive, Mismatch, Report
from param_decomp.parity.reports import ledger
from param_decomp.parity.reports.findings import Finding, Kind
from param_decomp.parity.reports.report import LeafReport


def report(used, verdict="pass", dtype="float32", weakened=(), **fields):
    leaf = LeafReport((), "", verdict, used, 1, dtype, (Finding(Kind.BROKEN_RULE, message="differs"),))
    return Report((leaf,), tuple(Finding(Kind.STORED_WEAKENING, text=text) for text in weakened), **fields)


def test_repeats_fold_into_the_worst_and_keep_every_dtype_and_reason():
    with ledger.open_ledger() as checks:
        ledger.record(report(0.1, dtype="bfloat16", weakened=("no trace",)))
        ledger.record(report(0.7))
        ledger.record(report(0.2, weakened=("no trace", "in place")))
    (check,) = checks.drain()
    assert (check.used, check.count, check.dtypes) == (0.7, 3, ("bfloat16", "float32"))
    assert check.weakened == ("no trace", "in place") and check.report is None
    assert checks.drain() == []


def test_of_repeated_failures_the_last_is_kept():
    with ledger.open_ledger() as checks:
        ledger.record(report(math.inf, "fail"))
        ledger.record(last := report(2.0, "fail"))
    assert [(check.count, check.report.text) for check in checks.drain()] == [(2, str(last))]


@pytest.mark.parametrize("verdict, error", [("fail", Mismatch), ("inconclusive", Inconclusive)])
def test_what_is_no_pass_is_entered_and_then_raised(verdict, error):
    with ledger.open_ledger() as checks, pytest.raises(error):
        ledger.conclude(report(2.0, verdict), "logits")
    assert [(check.name, check.verdict) for check in checks.drain()] == [("logits", verdict)]


def test_only_the_innermost_ledger_is_written_from_any_thread_unless_muted():
    with ledger.open_ledger() as outer, ledger.open_ledger() as inner:
        thread = threading.Thread(target=ledger.record, args=[report(0.5)])
        thread.start()
        thread.join()
        with ledger.suspend_recording():
            ledger.record(report(0.9))
    assert outer.drain() == [] and [check.used for check in inner.drain()] == [0.5]


def test_checks_are_recorded_again_once_a_muted_stretch_or_an_inner_ledger_ends():
    with ledger.open_ledger() as outer:
        with ledger.open_ledger(), ledger.suspend_recording():
            ledger.record(report(0.9))
        ledger.record(report(2.0, "fail"))
    assert [check.verdict for check in outer.drain()] == ["fail"]


def test_a_check_without_a_tolerance_is_entered_and_its_failure_still_raised():
    with ledger.open_ledger() as checks, pytest.raises(AssertionError, match="broken"):  # noqa: SIM117
        with ledger.record_as_check("donation", AssertionError):
            raise AssertionError("broken")
    (check,) = checks.drain()
    assert (check.verdict, check.has_tolerance, check.report.text) == ("fail", False, "broken")
