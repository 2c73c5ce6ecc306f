"""The summary with which pytest closes: the checks closest to their limit, and every weakened one."""

from collections.abc import Sequence

from ..reports.record import Check
from ..reports.report import counted
from .terminal import printable

# Enough to show where the margin is thin without burying pytest's own summary.
_SHOWN = 5


def title(checks: Sequence[Check]) -> str:
    return f"parity: {counted(sum(check.count for check in checks), 'check')}, closest to their limit first"


def lines(checks: Sequence[Check]) -> list[str]:
    ranked = sorted(checks, key=lambda check: (check.verdict == "pass", -check.used, check.test))
    shown = [_line(check) + "  (weakened)" * bool(check.weakened) for check in ranked[:_SHOWN]]
    by_reason: dict[str, list[str]] = {}
    for check in ranked:
        for reason in check.weakened:
            by_reason.setdefault(reason, []).append(_line(check))
    for reason, weakened in by_reason.items():
        shown += [f"weakened: {reason}", *weakened]
    return [printable(line) for line in shown]


def _line(check: Check) -> str:
    share = f"{check.used:.1%}" if check.verdict == "pass" else check.verdict
    what = check.name or (f"line {check.line}" if check.line else "")
    return f"{share:>12}  {check.test}  {what}".rstrip()
