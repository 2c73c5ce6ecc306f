"""The pytest plugin that `parity review` adds to the suite's run.

It measures a test's assertions once the test is over, teardown and time limit included, so that nothing it
does can change an outcome. Each process appends what it finds to a file of its own, which outlives a crash.
"""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..reports.review import FOLDER
from ..settings import settings
from .forms import Sides
from .hooks import Hooks
from .sites import Route

if TYPE_CHECKING:
    from .reviewer import Reviewer


class _Plugin:
    """Starts a reviewer as soon as the suite has imported JAX, and passes everything on to that."""

    def __init__(self, folder: Path) -> None:
        self._file, self._settings = folder / f"{os.getpid()}.jsonl", settings()
        self._reviewer: Reviewer | None = None
        self._item: pytest.Item | None = None
        self._failures: list[tuple[str, int]] = []
        self._watching, self._start_of_call = contextlib.ExitStack(), sys.maxsize
        self._start_of_run, self.hooks = time.time(), Hooks(self)

    def on_import(self) -> None:
        if self._reviewer is None and "jax" in sys.modules:
            from .reviewer import Reviewer

            self._reviewer = Reviewer(self._settings, self._file)
            # What a test module computes as it is imported may be a side too.
            self._reviewer.watcher.history.watch.is_on = True
            self._watch()
        if self._reviewer:
            self._reviewer.watcher.watch_pytorch()

    def on_conversion(self, source: Any, result: Any) -> None:
        if self._reviewer:
            self._reviewer.watcher.on_conversion(source, result)

    def on_load(self, file: Any, result: Any) -> None:
        # A file that this run has written holds this machine's values, wherever it runs.
        is_old = os.path.getmtime(file.name if hasattr(file, "read") else file) < self._start_of_run
        if self._reviewer and is_old:
            self._reviewer.watcher.history.note_saved(result)

    def on_assertion(self, read: Callable[[], Sides], route: Route, answer: Any) -> None:
        self._start()
        if self._reviewer:
            self._reviewer.watcher.on_assertion(read, route, answer)

    def pause(self) -> contextlib.AbstractContextManager[Any]:
        return self._reviewer.watcher.pause() if self._reviewer else contextlib.nullcontext()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._start()
        self._item, self._failures, self._start_of_call = item, [], sys.maxsize
        with self._watching:
            self._watch()
            result = yield
        self._item = None
        if self._reviewer:
            with self.hooks.nested():
                self._reviewer.review(item.nodeid, self._failures)
            self._reviewer.watcher.history.release_since(self._start_of_call)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self._reviewer:
            self._start_of_call = self._reviewer.watcher.history.now()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo:
            self._failures += [
                (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(call.excinfo.tb)
            ]
        return report

    def _start(self) -> None:
        """Try again where the suite imported JAX through this package, which could not then import itself."""
        with self.hooks.nested():
            self.on_import()

    def _watch(self) -> None:
        if self._reviewer and (item := self._item):
            name = getattr(item, "originalname", item.name)
            self._watching.enter_context(self._reviewer.watcher.watch(name, str(item.path)))


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # This is the one hook that runs before a conftest.py, which may import the assertions by name.
    if folder := os.environ.get(FOLDER):
        pluginmanager.register(plugin := _Plugin(Path(folder)))
        plugin.hooks.install()
