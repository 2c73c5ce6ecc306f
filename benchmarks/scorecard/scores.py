"""A `Score` for one check, the file that stores them, and the differences between two sets of them."""

import csv
import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from param_decomp import parity

# Another CPU rounds otherwise, which moves the share of a passing check by up to about half of itself.
_SHARE_RATIO = 2.0
# Below this share two programs are all but equal, and the ratio of two shares means nothing.
_LEAST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Score:
    """What one check said. `wanted` is its right verdict, and `share` is the share of its tolerance."""

    group: str
    check: str
    wanted: str
    verdict: str
    share: float
    weakened: bool
    line: str


class Change(enum.Enum):
    """How a check can move, gravest first."""

    WRONG = "verdicts that are no longer right"
    MISSING = "stored checks that did not run"
    NEW = "checks that are not stored"
    VERDICT = "other verdicts that moved"
    WEAKENED = "checks that became weakened, or ceased to be"
    LINE = "lines that moved"
    SHARE = f"shares that moved by over {_SHARE_RATIO:g} times"


def score_of(
    group: str, check: str, is_bug: bool, report: parity.Report, line_of: str = "candidate"
) -> Score:
    """The line is stored as its text, which stays the same when the file around it is edited."""
    line = ""
    if divergence := report.divergence:
        place = getattr(divergence, line_of)
        line = f"weight {divergence.weight}" if divergence.weight else place.text if place else ""
    share = float(f"{report.used:.3g}")
    return Score(
        group, check, "fail" if is_bug else "pass", report.verdict, share, bool(report.weakened), line
    )


def read(file: Path) -> list[Score]:
    with file.open(newline="", encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    return [
        Score(**row | {"share": float(row["share"]), "weakened": row["weakened"] == "True"}) for row in rows
    ]


def write(file: Path, scores: Iterable[Score]) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(field.name for field in dataclasses.fields(Score))
        writer.writerows(sorted(map(dataclasses.astuple, scores)))


def changes(stored: Iterable[Score], measured: Iterable[Score]) -> Mapping[Change, list[str]]:
    """A line for each check that moved, under the gravest way in which it did."""
    before, after = ({(s.group, s.check): s for s in scores} for scores in (stored, measured))
    found: dict[Change, list[str]] = {change: [] for change in Change}
    for key in sorted(before.keys() | after.keys()):
        if first := next(_differences(before.get(key), after.get(key)), None):
            found[first[0]].append(f"{' / '.join(key)}: {first[1]}")
    return {change: lines for change, lines in found.items() if lines}


def _differences(old: Score | None, new: Score | None) -> Iterator[tuple[Change, str]]:
    if old is None or new is None:
        yield (Change.NEW, new.verdict) if new else (Change.MISSING, "gone")
        return
    if old.verdict != new.verdict:
        change = Change.WRONG if old.verdict == old.wanted else Change.VERDICT
        yield change, f"{old.verdict} at {old.share:g} -> {new.verdict} at {new.share:g}"
    if old.weakened != new.weakened:
        yield Change.WEAKENED, "now weakened" if new.weakened else "no longer weakened"
    if old.line != new.line:
        yield Change.LINE, f"\n      was: {old.line or '(none)'}\n      now: {new.line or '(none)'}"
    low, high = sorted(max(score.share, _LEAST_SHARE) for score in (old, new))
    if high > _SHARE_RATIO * low and low < math.inf:
        yield Change.SHARE, f"{old.share:g} -> {new.share:g}"
