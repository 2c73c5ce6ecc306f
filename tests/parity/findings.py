"""Assertions on what a report found, which hold however the findings are worded."""

import contextlib
import re
import warnings

import pytest

from param_decomp import parity
from param_decomp.parity.reports import wording


def findings_of(report, kind, leaf=""):
    """List the findings of a kind. With `leaf`, only those of the leaves whose names contain it."""
    of_leaves = [finding for x in report.leaves if leaf in x.name for finding in x.findings]
    return [x for x in (of_leaves if leaf else [*of_leaves, *report.caveats]) if x.kind is kind]


def details_of(report, kind):
    """Return the details of the report's only finding of this kind."""
    (finding,) = findings_of(report, kind)
    return finding.details


def has_finding(report, kind, /, leaf="", **details):
    """Tell whether a finding of this kind has these details. A compiled pattern is searched for."""

    def matches(found, wanted):
        if isinstance(wanted, re.Pattern):
            return wanted.search(str(found))
        return (list(found) if isinstance(wanted, list) else found) == wanted

    return any(
        all(matches(finding.details[key], wanted) for key, wanted in details.items())
        for finding in findings_of(report, kind, leaf)
    )


def containing(text):
    """Make a pattern for a detail that contains this text."""
    return re.compile(re.escape(text))


@contextlib.contextmanager
def raises_finding(kind, exception=parity.Mismatch, /, **details):
    """Require that the block raises `exception`, and that its report has such a finding."""
    with pytest.raises(exception) as caught:
        yield caught
    assert has_finding(caught.value.report, kind, **details), caught.value.report


@contextlib.contextmanager
def fails_at(leaf):
    """Require that the block raises `Mismatch` for a leaf whose name contains this text."""
    with pytest.raises(parity.Mismatch) as caught:
        yield caught
    assert any(leaf in x.name for x in caught.value.report.failed_leaves), caught.value.report


def assert_warns(kind, check, /, **details):
    """Call `check`, require that it raises such a finding as a Python warning, and return its report."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        report = check()
    assert has_finding(report, kind, **details), report
    text = "\n".join(str(x.message) for x in warned if issubclass(x.category, UserWarning))
    assert all(wording.sentence(x) in text for x in findings_of(report, kind))
    return report
