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
        """The test's name within its file."""
        return self.test.partition("::")[2]

    @property
    def reports(self) -> dict[str, RecordedReport]:
        """The report under each profile where the check did not pass, and was not expected to fail."""
        return {name: c.report for name, c in self.cells.items() if c.report is not None and not c.expected}


def columns(runs: Sequence[ProfileRun]) -> list[ProfileRun]:
    """The runs that got as far as their tests."""
    return [run for run in runs if run.checks or run.tests or run.status in ("crashed", "timed out")]


def rows(runs: Sequence[ProfileRun]) -> list[Row]:
    """Every check but those that were only ever expected to fail, by file and line."""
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


def labelled(run: ProfileRun) -> str:
    """A profile's name, which says so if it is a simulation."""
    return run.profile + " (simulated)" * bool(run.simulated)


def heading(run: ProfileRun) -> str:
    """A column's title. A star marks a profile with native's bits, whose passes prove nothing more."""
    return labelled(run) + "*" * (run.moved == [])


def cell(check: Check | None) -> str:
    if check is None:
        return ABSENT
    if check.expected:
        return "xfail"
    if is_left_out(check):
        return UNSIMULATED
    looser = f" of {times(check.looser)}" * (check.looser > 1 and check.verdict == "pass")
    return f"{WEAK} " * bool(check.weakened) + _result(check) + looser


def is_left_out(check: Check) -> bool:
    """Whether it passed under a simulated device without being simulated, and so shows nothing."""
    return bool(check.unsimulated) and check.verdict == "pass"


def remarks(check: Check) -> list[tuple[str, str]]:
    """What must be said beside a check's result, each sentence after its kind."""
    if check.expected:
        return []
    said = [("weakened", reason) for reason in check.weakened] + [
        ("warning", text) for text in check.warnings
    ]
    return [(UNSIMULATED, check.unsimulated)] if is_left_out(check) else said


def remarked(runs: Sequence[ProfileRun]) -> dict[tuple[str, str], list[str]]:
    """Each remark, with the checks that it is about."""
    found: dict[tuple[str, str], list[str]] = {}
    labels = {run.profile: labelled(run) for run in runs}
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
        return percent(check.used) if check.has_tolerance else "pass"
    return f"FAIL {times(check.used)}".strip()


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def times(share: float) -> str:
    """A multiple of the tolerance; "" if it is unbounded."""
    if not math.isfinite(share):
        return ""
    return f"{share:,.0f}x" if 100 <= share < 1e6 else f"{share:.3g}x"


def outcome(run: ProfileRun) -> str:
    """A profile's status, with what it counted and what it ran on."""
    made = sum(check.count for check in run.checks if not (check.expected or is_left_out(check)))
    left_out = sum(check.count for check in run.checks if is_left_out(check))
    expected = sum(check.count for check in run.checks if check.expected)
    counts = [count_of(made, "check")] + [f"{left_out:,} {UNSIMULATED}"] * bool(left_out)
    counts += [count_of(expected, "expected failure")] * bool(expected)
    tests = ", ".join(f"{count} {word}" for word, count in sorted(run.tests.items()))
    parts = [run.status, *([", ".join(counts), f"tests: {tests}"] if tests else [])]
    return "; ".join(parts)


def platform(run: ProfileRun) -> str:
    """What a profile ran on, and whether that made a difference; "" if it never started."""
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
    """The worst margin, and the verdict."""
    table, shown = rows(runs), columns(runs)
    cells = [(check, row, name) for row in table for name, check in row.cells.items() if not check.expected]
    cells = [entry for entry in cells if not is_left_out(entry[0])]
    labels, lines = {run.profile: labelled(run) for run in runs}, []
    is_looser = any(check.looser > 1 for check, _, _ in cells)
    if cells := [entry for entry in cells if entry[0].has_tolerance or entry[0].verdict != "pass"]:
        check, row, name = max(cells, key=lambda entry: _gravity(entry[0]))
        used = f"{percent(check.used)} of the tolerance" if check.verdict == "pass" else _result(check)
        lines.append(f"Worst margin: {used}, under {labels[name]}, in {row.test} ({row.label}).")
    if gaps := sum(len(row.cells) < len(shown) for row in table):
        lines.append(f"{count_of(gaps, 'check')} did not run under every profile, shown as {ABSENT!r}.")
    if weak := sum(any(c.weakened and not c.expected for c in row.cells.values()) for row in table):
        lines.append(
            f"{count_of(weak, 'check')} used a weaker rule than the measured one, shown as {WEAK!r}."
        )
    if is_looser:
        lines.append("'of 300x' means that the device's own errors make the limit 300 times the CPU's.")
    if left_out := sum(any(map(is_left_out, row.cells.values())) for row in table):
        lines.append(f"{count_of(left_out, 'check')} could not be simulated, which is not a pass.")
    bad = [
        f"{run.profile} ({'simulated, ' * bool(run.simulated)}{run.status})"
        for run in runs
        if run.status not in ("passed", "not run")
    ]
    good = [labelled(run) for run in runs if run.status == "passed" and run.moved != []]
    inert = [run.profile for run in runs if run.status == "passed" and run.moved == []]
    absent = [run.profile for run in runs if run.status == "not run"]
    groups = {"Not passed": bad, "Passed": good, "Passed, but same bits as native": inert, "Not run": absent}
    return lines + [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]


def _worse(one: Check, other: Check) -> Check:
    """The graver of two checks that share a cell, with the marks of both."""
    return max(one, other, key=_gravity).with_caveats_of(one).with_caveats_of(other)


def _gravity(check: Check) -> tuple[bool, bool, bool, float]:
    return not check.expected, check.verdict == "fail", check.verdict != "pass", check.used


def _label(name: str, line: int, cells: dict[str, Check], is_unique: bool) -> str:
    count = max(check.count for check in cells.values())
    parts = [
        name,
        f"line {line}" * bool(line and not (name and is_unique)),
        f"worst of {count}" * (count > 1),
    ]
    return ", ".join(filter(None, parts)) or "check"
