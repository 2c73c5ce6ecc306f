"""Why a generator did not run: an optional dependency is absent, or the generator is broken."""

import importlib.util
import itertools
import re
import traceback
from pathlib import Path

import pytest

from ..errors import UnusableError
from ..settings import pyproject

_FRAMEWORK = str(Path(__file__).parents[1])
_JAX_FOOTER = "-" * 20  # Starts the note in which JAX says that it hid its own frames.


def excuse(error: BaseException, root: Path) -> str | None:
    """The reason, if the generator skipped itself or needs an extra that is not installed.

    Only what pyproject.toml declares optional counts. Any other module that is missing may be the
    project's own, renamed or deleted, and that is how generators rot.
    """
    if isinstance(error, pytest.skip.Exception):
        return error.msg or "it was skipped"
    package = _absent_package(error)
    extras = _extras(root, package) if package else []
    return f"it needs {package}, from the extra {' or '.join(map(repr, extras))}" if extras else None


def explanation(error: BaseException) -> str:
    """The error with the user's own frames, and none of ours, pytest's or the import system's."""
    if isinstance(error, UnusableError | pytest.Collector.CollectError):
        return str(error)
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if not _is_machinery(frame.filename)]
    # A library's frames below the last of the user's say little, and there can be dozens.
    while len(frames) > 1 and "site-packages" in frames[-1].filename:
        frames.pop()
    lines = [*traceback.StackSummary.from_list(frames).format(), *described.format_exception_only()]
    lines = list(itertools.takewhile(lambda line: not line.startswith(_JAX_FOOTER), lines))
    if package := _absent_package(error):
        lines.append(
            f"If {package} is optional, declare it under [project.optional-dependencies], or import it with "
            "pytest.importorskip; the pin is then reported as not run."
        )
    return "".join(lines).rstrip()


def _is_machinery(file: str) -> bool:
    return file.startswith((_FRAMEWORK, "<frozen")) or bool(re.search(r"[/\\](_pytest|importlib)[/\\]", file))


def _absent_package(error: BaseException) -> str | None:
    """The top-level package that an import did not find at all."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    package = error.name.partition(".")[0]
    try:
        return package if importlib.util.find_spec(package) is None else None
    except (ImportError, ValueError):
        return package


def _extras(root: Path, package: str) -> list[str]:
    """The extras and dependency groups that ask for a package which the project does not always need."""
    tables = pyproject(root)
    try:
        project = tables.get("project", {})
        groups = tables.get("dependency-groups", {}) | project.get("optional-dependencies", {})
        required = [project.get("name", ""), *project.get("dependencies", [])]
        wanted = _distribution(package)
        if wanted in map(_distribution, required):
            return []
        return [name for name, needs in groups.items() if wanted in map(_distribution, needs)]
    except (TypeError, AttributeError):  # Tables of the wrong shape declare no extra, so excuse nothing.
        return []


def _distribution(requirement: object) -> str:
    """The normalised name at the start of a requirement."""
    name = re.split(r"[^\w.-]", requirement.strip())[0] if isinstance(requirement, str) else ""
    return re.sub(r"[-_.]+", "-", name).lower()
