"""The pytest plugin: opens a ledger of checks for each test, and prints those closest to their limit.

pytest loads this module into every suite of the environment. So it imports the framework only in a project
that uses it, changes nothing in any other, and never imports JAX or NumPy.
"""

import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from param_decomp.parity.reports.ledger import Ledger
    from param_decomp.parity.reports.record import Check

_IMPORT = re.compile(rb"param_decomp(\.parity|\s+import\s.*parity)")
_PINS = ("pins/*/*.npz", "test*/pins/*/*.npz", "test*/*/pins/*/*.npz")
_ON_THE_CPU = "it judges values or behaviour of the CPU, and has no candidate to run on the device"
_LEDGER: "pytest.StashKey[Ledger]" = pytest.StashKey()


def checks_of(report: pytest.TestReport) -> list["Check"]:
    """Return the checks of one phase of a test.

    If the test did not fail, any check that did not pass counts as an expected failure.
    """
    if not (written := getattr(report, "parity_checks", None)):
        return []
    from param_decomp.parity.accelerators import SIMULATED_DEVICE
    from param_decomp.parity.reports.codec import from_json_value
    from param_decomp.parity.reports.record import Check

    checks = from_json_value(list[Check], json.loads(written))
    if os.environ.get(SIMULATED_DEVICE):
        # Whatever kind of check it is, it counts as simulated only if it says so itself.
        checks = [
            c if c.simulated or c.unsimulated else dataclasses.replace(c, unsimulated=_ON_THE_CPU)
            for c in checks
        ]
    return [
        dataclasses.replace(check, test=report.nodeid, expected=check.verdict != "pass" and not report.failed)
        for check in checks
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    """Make the project importable as `parity regen` does, so that tests and generators need no settings."""
    if _project_uses_parity(Path.cwd()):
        _prepare()


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Make the project importable if its only sign of the framework is an import in a test file."""
    if isinstance(collector, pytest.Module):
        with contextlib.suppress(OSError):
            if _IMPORT.search(collector.path.read_bytes()):
                _prepare()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity_devices(n): run this test in a process that has n CPU devices")
    config.pluginmanager.register(_ClosingSummary())


def pytest_collection_finish() -> None:
    """Set up a project that showed no sign of the framework until collection imported it."""
    if _is_in_use():
        _give_a_worker_its_defaults()


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
def pytest_runtest_protocol_with_ledger(item: pytest.Item) -> Generator[None, object, object]:
    if not _is_in_use():
        return (yield)
    from param_decomp.parity.reports import ledger

    with ledger.open_ledger(str(item.path), getattr(item, "originalname", item.name)) as item.stash[_LEDGER]:
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if item.get_closest_marker("parity_devices") is None:
        return None
    from param_decomp.parity.distributed import devices

    return devices.run_elsewhere(item, nextitem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo and report.failed and item.config.getoption("verbose") > 0 and _is_in_use():
        from param_decomp.parity.errors import Mismatch

        if isinstance(error := call.excinfo.value, Mismatch) and error.report.details != str(error.report):
            report.sections.append(("The whole parity report", error.report.details))
    if _LEDGER in item.stash and (checks := item.stash[_LEDGER].drain()):
        from param_decomp.parity.reports.codec import to_json_value

        # A string on the report crosses xdist's channel, outlives a crash and stays out of JUnit XML.
        vars(report)["parity_checks"] = json.dumps(to_json_value(checks))
    return report


class _ClosingSummary:
    def __init__(self) -> None:
        self.checks: list[Check] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.checks += [dataclasses.replace(c, report=None) for c in checks_of(report) if not c.expected]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.checks:
            from param_decomp.parity.views import terminal

            terminalreporter.section(terminal.summary_title(self.checks), sep="-")
            for line in terminal.summary_lines(self.checks):
                terminalreporter.line(line)


def _is_in_use() -> bool:
    """Return whether the project, or `_prepare` on its behalf, has imported the framework."""
    return "param_decomp.parity" in sys.modules


def _prepare() -> None:
    """Set up `sys.path` and the environment.

    This must come before the project's imports, any of which may start JAX.
    """
    from param_decomp.parity.settings import import_from, project_root

    import_from(project_root(Path.cwd()))
    _give_a_worker_its_defaults()


def _give_a_worker_its_defaults() -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:
        from param_decomp.parity.processes import environment

        os.environ.update(environment.build().variables)


def _project_uses_parity(start: Path) -> bool:
    """Return whether the project around `start` has our settings, generators in fixtures/, or pins."""
    with contextlib.suppress(OSError):
        for folder in (start, *start.parents):
            settings = folder / "pyproject.toml"
            if settings.is_file() and b"[tool.parity" in settings.read_bytes():
                return True
            if any(_IMPORT.search(file.read_bytes()) for file in folder.glob("fixtures/*.py")):
                return True
            if any(_has_generator(pin) for pattern in _PINS for pin in folder.glob(pattern)):
                return True
            if settings.is_file() or (folder / ".git").exists():
                break
    return False


def _has_generator(pin: Path) -> bool:
    """Return whether a file under pins/<module>/ lies beside that module, as ours do."""
    return (pin.parents[2] / f"{pin.parent.name}.py").is_file()
