"""Checking one pair, and scoring the lines that the failure names. Only a faulty line counts."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from param_decomp import parity

from .planting import Pair


class Outcome(enum.Enum):
    FIRST = "first"
    AMONG = "among"
    MISSED = "missed"
    NONE = "none"
    NOT_CAUGHT = "not caught"
    ERROR = "error"


@dataclass(frozen=True)
class Score:
    kind: str
    outcome: Outcome
    confirmed: bool = False


def check(pair: Pair) -> tuple[str, Any]:
    """The verdict, which is "pass", "fail" or "inconclusive", and the divergence if there is one."""
    try:
        parity.assert_parity(pair.candidate, pair.reference, *pair.arguments, **pair.options)
    except parity.Inconclusive:
        return "inconclusive", None
    except parity.Mismatch as error:
        return "fail", error.report.divergence
    return "pass", None


def score(kind: str, pair: Pair, verdict: str, divergence: Any) -> Score:
    if verdict != "fail":
        return Score(kind, Outcome.NOT_CAUGHT)
    if divergence is None or not divergence.suspects:
        return Score(kind, Outcome.NONE, divergence is not None and divergence.confirmed)
    right = [Path(file).resolve() == pair.file and line in pair.lines for file, line in divergence.suspects]
    outcome = Outcome.FIRST if right[0] else Outcome.AMONG if any(right) else Outcome.MISSED
    return Score(kind, outcome, divergence.confirmed)


def time_first_calls(pair: Pair) -> float:
    """CPU seconds of one call of each side with nothing compiled. It leaves nothing compiled."""
    jax.clear_caches()
    start = time.process_time()
    jax.block_until_ready([pair.candidate(*pair.arguments), pair.reference(*pair.arguments)])
    seconds = time.process_time() - start
    jax.clear_caches()
    return seconds


def totals_table(scores: Sequence[Score]) -> str:
    """Each kind's counts. "Among" includes "First", and the last column includes the one before it."""
    found = (Outcome.FIRST, Outcome.AMONG)
    rows = [
        "| Kind | Bugs | First | Among | Confirmed | Confirmed, not among | Confirmed, another first |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for kind in [*dict.fromkeys(s.kind for s in scores), "all"]:
        outcomes = [s.outcome for s in scores if kind in (s.kind, "all")]
        confirmed = [s.outcome for s in scores if kind in (s.kind, "all") and s.confirmed]
        counts = (
            len(outcomes),
            outcomes.count(Outcome.FIRST),
            sum(outcome in found for outcome in outcomes),
            len(confirmed),
            sum(outcome not in found for outcome in confirmed),
            sum(outcome in (Outcome.AMONG, Outcome.MISSED) for outcome in confirmed),
        )
        rows.append(f"| {kind} | {' | '.join(map(str, counts))} |")
    return "\n".join(rows)
