"""Reviewing a suite: run pytest with the plugin, and join what its processes observed."""

import collections
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ..reports.paths import display_path
from ..reports.review import FOLDER, GRADES, Assertion, Observation, Review, decode
from .patch import patch_for
from .suggestions import Suggestions, suggest


def review_suite(arguments: Sequence[str], output: IO[str]) -> tuple[Review, bytes]:
    """Run pytest, whose own report goes to `output`. Returns the review, and its patch."""
    with tempfile.TemporaryDirectory(prefix="parity-review-") as folder:
        command = [sys.executable, "-m", "pytest", "-p", f"{__package__}.plugin", *arguments]
        with subprocess.Popen(command, stdout=output, env={**os.environ, FOLDER: folder}) as process:
            # Ctrl-C reaches pytest too, and what it has run by then is still worth reporting.
            with contextlib.suppress(KeyboardInterrupt):
                process.wait()
            status = process.wait()
        observations = [x for file in Path(folder).iterdir() for x in decode(file.read_bytes())]
    observations.sort(key=lambda x: x.test)
    suggestions = suggest(observations)
    return Review(tuple(_join(observations, suggestions)), status), patch_for(suggestions)


def _join(observations: Sequence[Observation], suggestions: Suggestions) -> list[Assertion]:
    lines: dict[tuple[str, int], list[Observation]] = collections.defaultdict(list)
    for observation in observations:
        lines[observation.file, observation.line].append(observation)
    for calls in lines.values():
        calls.sort(key=_severity)
    ranked = sorted(lines.values(), key=lambda calls: (_severity(calls[0]), calls[0].file, calls[0].line))
    return [_assertion(calls, suggestions) for calls in ranked]


def _severity(x: Observation) -> tuple[int, bool, bool, float]:
    return GRADES.index(x.assessment.finding), not x.has_failed, not x.has_floats, -x.assessment.weight


def _assertion(calls: Sequence[Observation], suggestions: Suggestions) -> Assertion:
    worst, findings = calls[0], [x.assessment.finding for x in calls]
    found = worst.assessment
    return Assertion(
        file=display_path(Path(worst.file)),
        line=worst.line,
        finding=found.finding,
        reason=found.reason,
        code=worst.code,
        test=worst.test,
        calls=len(calls),
        measured_calls=len(calls) - sum(x.assessment.finding == "unmeasured" and x.has_floats for x in calls),
        calls_with_finding=findings.count(found.finding),
        failed=any(x.has_failed for x in calls),
        has_floats=any(x.has_floats for x in calls),
        approximation=found.approximation or None,
        suggestion=suggestions.get(worst.site) if worst.site else None,
        divergence=found.divergence,
    )
