"""A record as a matrix of checks by profiles, in the words that the terminal and the page share."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from ..reports.record import Check, ProfileRun, RecordedReport
from ..reports.text import count_of

ABSENT = "-"
WEAK = "weak"
UNSIMULATED = "not simulated"


@dataclasses.dataclass(frozen=True)
class Row:
    """One check, with its result under each profile that made it."""

    test: str
    label: str
    cells: dict[str, Check]

    @property
    def file(self) -> str:
        return self.test.partition("::")[0]

    @property
    def function(self) -> str:
        """Return the test's name within its file."""
        return self.test.partition("::")[2]

    @property
    def reports(self) -> dict[str, RecordedReport]:
        """Return the report under each profile where the check did not pass, and was not expected to fail."""
        return {name: c.report for name, c in self.cells.items() if c.report is not None and not c.expected}


def columns(runs: Sequence[ProfileRun]) -> list[ProfileRun]:
    """Return the runs that got as far as their tests."""
    return [run for run in runs if run.checks or run.tests or run.status in ("crashed", "timed out")]


def rows(runs: Sequence[ProfileRun]) -> list[Row]:
    """Return a row for each check, by file and line.

    Checks that were only ever expected to fail are left out.
    """
    found: dict[tuple[str, int, str, str], dict[str, Check]] = {}
    for run in runs:
        for check in run.checks:
            key = (check.test.partition("::")[0], check.line or 0, check.test, check.name or "")
            cells = found.setdefault(key, {})
            cells[run.profile] = _worse(cells.get(run.profile, check), check)
    kept = {key: cells for key, cells in found.items() if not all(c.expected for c in cells.values())}
    lines = collections.Counter((test, name) for _, _, test, name in kept)
    return [
        Row(test, _label(name, line, cells, is_unique=lines[test, name] == 1), cells)
        for (_, line, test, name), cells in sorted(kept.items())
    ]


def profile_label(run: ProfileRun) -> str:
    """Return a profile's name, followed by "(simulated)" if it is a simulation."""
    return f"{run.profile} (simulated)" if run.simulated else run.profile


def heading(run: ProfileRun) -> str:
    """Return a column's title.

    It has a star if the profile gives the same bits as native, so that its passes prove nothing more.
    """
    return f"{profile_label(run)}*" if run.moved == [] else profile_label(run)


def cell(check: Check | None) -> str:
    if check is None:
        return ABSENT
    if check.expected:
        return "xfail"
    if is_unsimulated(check):
        return UNSIMULATED
    text = _result(check)
    if check.looser > 1 and check.verdict == "pass":
        text += f" of {format_multiple(check.looser)}"
    return f"{WEAK} {text}" if check.weakened else text


def is_unsimulated(check: Check) -> bool:
    """Return whether it passed under a simulated device without being simulated, and so shows nothing."""
    return bool(check.unsimulated) and check.verdict == "pass"


def remarks(check: Check) -> list[tuple[str, str]]:
    """Return the remarks to show beside a check's result, each as its kind and its text."""
    if check.expected:
        return []
    said = [("weakened", reason) for reason in check.weakened] + [
        ("warning", text) for text in check.warnings
    ]
    return [(UNSIMULATED, check.unsimulated)] if is_unsimulated(check) else said


def checks_by_remark(runs: Sequence[ProfileRun]) -> dict[tuple[str, str], list[str]]:
    """Return the checks that each remark is about."""
    found: dict[tuple[str, str], list[str]] = {}
    labels = {run.profile: profile_label(run) for run in runs}
    for row in rows(runs):
        profiles: dict[tuple[str, str], list[str]] = {}
        for name, check in row.cells.items():
            for remark in remarks(check):
                profiles.setdefault(remark, []).append(labels[name])
        for remark, names in profiles.items():
            found.setdefault(remark, []).append(f"{row.test} ({row.label}), under {', '.join(names)}")
    return found


def _result(check: Check) -> str:
    if check.verdict == "inconclusive":
        return "inconclusive"
    if check.verdict == "pass":
        return format_percent(check.used) if check.has_tolerance else "pass"
    return f"FAIL {format_multiple(check.used)}".strip()


def format_percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def format_multiple(share: float) -> str:
    """Format a multiple of the tolerance, or return "" if it is unbounded."""
    if not math.isfinite(share):
        return ""
    return f"{share:,.0f}x" if 100 <= share < 1e6 else f"{share:.3g}x"


def outcome(run: ProfileRun) -> str:
    """Describe a profile's status, with its counts of checks and tests."""
    made = sum(check.count for check in run.checks if not (check.expected or is_unsimulated(check)))
    left_out = sum(check.count for check in run.checks if is_unsimulated(check))
    expected = sum(check.count for check in run.checks if check.expected)
    counts = [count_of(made, "check")]
    if left_out:
        counts.append(f"{left_out:,} {UNSIMULATED}")
    if expected:
        counts.append(count_of(expected, "expected failure"))
    tests = ", ".join(f"{count} {word}" for word, count in sorted(run.tests.items()))
    parts = [run.status, *([", ".join(counts), f"tests: {tests}"] if tests else [])]
    return "; ".join(parts)


def platform(run: ProfileRun) -> str:
    """Describe what a profile ran on, and whether that made a difference. Returns "" if it never started."""
    if not run.machine:
        return ""
    facts = [run.machine.get(key) for key in ("architecture", "cpu", "device")]
    text = ", ".join([f"jax {run.machine.get('jax')}", *(fact for fact in facts if fact and fact != "cpu")])
    if run.simulated:
        return f"{text}; {run.simulated} is simulated on this CPU, and no such device ran"
    if run.moved:
        return f"{text}; differs from native in {len(run.moved)} of {len(run.canary)} canary programs"
    if run.moved == []:
        return f"{text}; * changes none of the canary's bits here, so its passes are not evidence"
    return text


def conclusion(runs: Sequence[ProfileRun]) -> list[str]:
    """Return the closing lines, which give the worst margin and the verdict."""
    table, shown = rows(runs), columns(runs)
    cells = [(check, row, name) for row in table for name, check in row.cells.items() if not check.expected]
    cells = [entry for entry in cells if not is_unsimulated(entry[0])]
    labels, lines = {run.profile: profile_label(run) for run in runs}, []
    is_looser = any(check.looser > 1 for check, _, _ in cells)
    if cells := [entry for entry in cells if entry[0].has_tolerance or entry[0].verdict != "pass"]:
        check, row, name = max(cells, key=lambda entry: _severity(entry[0]))
        used = f"{format_percent(check.used)} of the tolerance" if check.verdict == "pass" else _result(check)
        lines.append(f"Worst margin: {used}, under {labels[name]}, in {row.test} ({row.label}).")
    if gaps := sum(len(row.cells) < len(shown) for row in table):
        lines.append(f"{count_of(gaps, 'check')} did not run under every profile, shown as {ABSENT!r}.")
    if weak := sum(any(c.weakened and not c.expected for c in row.cells.values()) for row in table):
        lines.append(
            f"{count_of(weak, 'check')} used a weaker rule than the measured one, shown as {WEAK!r}."
        )
    if is_looser:
        lines.append("'of 300x' means that the device's own errors make the limit 300 times the CPU's.")
    if left_out := sum(any(map(is_unsimulated, row.cells.values())) for row in table):
        lines.append(f"{count_of(left_out, 'check')} could not be simulated, which is not a pass.")
    bad = [
        f"{run.profile} (simulated, {run.status})" if run.simulated else f"{run.profile} ({run.status})"
        for run in runs
        if run.status not in ("passed", "not run")
    ]
    good = [profile_label(run) for run in runs if run.status == "passed" and run.moved != []]
    inert = [run.profile for run in runs if run.status == "passed" and run.moved == []]
    absent = [run.profile for run in runs if run.status == "not run"]
    groups = {"Not passed": bad, "Passed": good, "Passed, but same bits as native": inert, "Not run": absent}
    return lines + [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]


def _worse(one: Check, other: Check) -> Check:
    """Merge two checks that share a cell. The result is the more severe one, with the remarks of both."""
    return max(one, other, key=_severity).with_caveats_of(one).with_caveats_of(other)


def _severity(check: Check) -> tuple[bool, bool, bool, float]:
    return not check.expected, check.verdict == "fail", check.verdict != "pass", check.used


def _label(name: str, line: int, cells: dict[str, Check], is_unique: bool) -> str:
    count = max(check.count for check in cells.values())
    parts = [name] if name else []
    if line and not (name and is_unique):
        parts.append(f"line {line}")
    if count > 1:
        parts.append(f"worst of {count}")
    return ", ".join(parts) or "check"
