"""From the comparisons of a test that has ended to its observations, within the time for one test."""

import collections
import contextlib
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..engine.interpreter import engine_settings
from ..programs.trace import first_line
from ..progress import OutOfTime, stage, time_check
from ..reports.review import Assessment, Observation, encode
from ..settings import Settings
from .assessment import Assessor
from .comparisons import Comparison
from .origins import Origins
from .sites import lines_of_statement, site_of, statement_text
from .watcher import Watcher

_Line = tuple[str, int]


class Reviewer:
    """Watches the tests of one process, and appends their observations to a file."""

    def __init__(self, settings: Settings, file: Path) -> None:
        self.watcher, self._seconds, self._file = (
            Watcher(settings.review_megabytes),
            settings.review_seconds,
            file,
        )
        self._diagnosed: set[_Line] = set()

    def review(self, test: str, failures: Collection[_Line]) -> None:
        """Assess the last test's assertions. `failures` are the lines in the tracebacks of its failures."""
        comparisons, self.watcher.comparisons = self.watcher.comparisons, []
        lines = _relied_on(comparisons, failures)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), engine_settings(x64=False):
            observations = [
                _observation(test, comparison, assessment)
                for calls, assessments in self._assess(lines, comparisons)
                for comparison, assessment in zip(calls, assessments, strict=True)
            ]
        with self._file.open("ab") as file:
            file.write(encode(observations))

    def _assess(
        self, lines: dict[_Line, list[Comparison]], comparisons: Sequence[Comparison]
    ) -> Iterator[tuple[list[Comparison], list[Assessment]]]:
        origins, deadline = None, time.monotonic() + self._seconds
        for line, calls in lines.items():
            is_wanted = all(x.has_passed for x in calls) and line in self._diagnosed
            try:
                with time_check(max(deadline - time.monotonic(), 1e-6)), stage("reviewing"):
                    origins = origins or Origins(self.watcher.history, comparisons)
                    assessor = Assessor(origins, is_diagnosed=is_wanted)
                    found = assessor.assess(calls)
                self._diagnosed |= {line} if assessor.is_diagnosed else set()
            except OutOfTime:
                reason = "Its test took longer to measure than review_seconds in [tool.parity] allows."
                found = [Assessment("unmeasured", reason)] * len(calls)
            except Exception as error:  # No fault of ours may end the suite's run.
                found = [Assessment("unmeasured", f"The review failed on it ({first_line(error)}).")] * len(
                    calls
                )
            yield calls, found


def _relied_on(
    comparisons: Sequence[Comparison], failures: Collection[_Line]
) -> dict[_Line, list[Comparison]]:
    """Group comparisons by line. One that came out false, and did not fail the test, asserts a difference."""
    lines: dict[_Line, list[Comparison]] = collections.defaultdict(list)
    for comparison in comparisons:
        lines[comparison.line.file, comparison.line.line].append(comparison)
    return {
        line: calls
        for line, calls in lines.items()
        if all(x.has_passed for x in calls) or _is_among(calls[-1], failures)
    }


def _is_among(comparison: Comparison, failures: Collection[_Line]) -> bool:
    """Return whether a failure's traceback runs through the statement of a comparison."""
    return any(
        file == comparison.line.file and line in lines_of_statement(comparison.line)
        for file, line in failures
    )


def _observation(test: str, comparison: Comparison, assessment: Assessment) -> Observation:
    line, tolerance, site = comparison.line, comparison.tolerance, None
    with contextlib.suppress(Exception):  # Without its site, an assertion only gets no patch.
        site = site_of(comparison.route, tolerance.keywords, line)
    return Observation(
        *(
            test,
            line.file,
            line.line,
            statement_text(line),
            assessment,
            not comparison.has_passed,
            comparison.has_floats,
        ),
        *(tolerance.rtol, tolerance.atol, tolerance.style, site),
    )
