"""Importing test files by running pytest's own collection, so that the command and pytest cannot differ.

That brings in each conftest.py, `pythonpath`, `testpaths`, `python_files`, the import mode and ignored paths.
"""

import contextlib
import dataclasses
import io
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import UnusableError
from .pyproject import pytest_options

# What importing or running a user's code can raise, short of Ctrl-C.
USER_ERRORS = (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception)
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


@dataclasses.dataclass(eq=False)
class Collection:
    """A pytest plugin that imports the files that `is_wanted` accepts, and collects no test from them."""

    is_wanted: Callable[[Path], bool]
    extra_paths: Sequence[Path]
    folders: set[Path] = dataclasses.field(default_factory=set)
    errors: dict[Path, BaseException] = dataclasses.field(default_factory=dict)
    import_path: list[str] = dataclasses.field(default_factory=list)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    interruption: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # The settings may name the report and the log of a real run.
        config.option.xmlpath, config.option.log_file = None, os.devnull
        config.args += [str(path) for path in self.extra_paths if path.exists()]

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        is_wanted = collection_path.is_dir() or self.is_wanted(collection_path)
        return None if is_wanted else True  # None leaves the choice to the project's own settings.

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.Directory):
            self.folders.add(collector.path)
        if not isinstance(collector, pytest.File):
            return None
        if isinstance(collector, pytest.Module):
            try:
                _ = collector.obj
            except USER_ERRORS as error:
                self.errors[collector.path] = _unwrapped(error)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_exception_interact(self, node: pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        """A folder fails to collect when its conftest.py does."""
        if call.excinfo is not None:
            error = call.excinfo.value
            self.errors[getattr(error, "path", None) or node.path] = _unwrapped(error)

    def pytest_collection_finish(self) -> None:
        self.import_path, self.environment = list(sys.path), dict(os.environ)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interruption = excinfo.value


def collect(root: Path, is_wanted: Callable[[Path], bool], extra_paths: Sequence[Path]) -> Collection:
    """Import as `pytest` would from `root`, and leave `sys.path` and the environment as a test finds them."""
    collection, output = Collection(is_wanted, extra_paths), io.StringIO()
    with tempfile.TemporaryDirectory() as cache, contextlib.chdir(root), contextlib.redirect_stdout(output):
        options = ["--collect-only", "--quiet", "--capture=no", "--assert=plain", "--maxfail=0"]
        options += ["--continue-on-collection-errors", "-o", f"cache_dir={cache}"]
        options += ["-p", "no:unraisableexception"]  # It ends with five passes of the garbage collector.
        status = pytest.main([*options, *pytest_options(root, Path(cache))], [collection])
    if isinstance(collection.interruption, KeyboardInterrupt):
        raise collection.interruption
    if not collection.import_path or status not in _FINISHED:
        raise UnusableError(
            f"pytest could not collect the tests in {root}, so their generators cannot be found. "
            f"`pytest --collect-only` shows the cause.\n{output.getvalue()}".strip()
        )
    sys.path[:] = collection.import_path
    os.environ.update(collection.environment)
    return collection


def _unwrapped(error: BaseException) -> BaseException:
    """The user's own error, from inside the one that pytest raises about it."""
    is_wrapper = type(error).__module__.startswith("_pytest") and isinstance(error, Exception)
    return (getattr(error, "cause", None) or error.__cause__ or error) if is_wrapper else error
