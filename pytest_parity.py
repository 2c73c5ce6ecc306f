"""The pytest plugin: gathers every check's report, and prints the checks closest to their limit.

pytest loads this module into every suite of the environment. So it imports only pytest and the standard
library, and changes nothing in a project that does not use the framework.
"""

import contextlib
import dataclasses
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

# The checks that one line of a test made under one name with one verdict, as plain JSON.
Check = dict[str, Any]

# Enough to show where the margin is thin without burying pytest's own summary.
_SHOWN = 5
_IMPORT = re.compile(rb"param_decomp(\.parity|\s+import\s.*parity)")
_PINS = ("pins/*/*.npz", "test*/pins/*/*.npz", "test*/*/pins/*/*.npz")


@dataclasses.dataclass
class Gathering:
    """The checks of a running test. Repeats fold into one, since a property test makes hundreds."""

    file: str = ""
    function: str = ""
    checks: dict[tuple[object, ...], Check] = dataclasses.field(default_factory=dict)

    def add(self, check: Check) -> None:
        check = {**check, "line": self._line()}
        key = (check["name"], check["line"], check["verdict"])
        if earlier := self.checks.get(key):
            # Of failures the last is kept, which is the one that Hypothesis has shrunk.
            kept = max(earlier, check, key=_share) if check["verdict"] == "pass" else check
            dtypes = sorted({*earlier["dtypes"], *check["dtypes"]})
            check = {**kept, "count": earlier["count"] + check["count"], "dtypes": dtypes}
        self.checks[key] = check

    def drain(self) -> list[Check]:
        checks, self.checks = self.checks, {}
        return list(checks.values())

    def _line(self) -> int | None:
        """The line of the test function that is running, or else of whatever else in its file is."""
        frame, line = inspect.currentframe(), None
        while frame:
            if frame.f_globals.get("__file__") == self.file:
                if frame.f_code.co_name == self.function:
                    return frame.f_lineno
                line = line or frame.f_lineno
            frame = frame.f_back
        return line


# A stack, because a test may run pytest itself.
_gatherings: list[Gathering] = []


def record(report: Any) -> None:
    """Note a `Report` against the running test, if there is one."""
    if _gatherings:
        full = report.to_json()
        brief = {key: full[key] for key in ("name", "verdict", "used", "dtypes")}
        absorb([{**brief, "count": 1, "report": None if full["verdict"] == "pass" else full}])


def absorb(checks: Iterable[Check]) -> None:
    """Note checks against the running test, such as those that its child processes made."""
    if _gatherings:
        for check in checks:
            _gatherings[-1].add(check)


@contextlib.contextmanager
def gathering(file: str = "", function: str = "") -> Iterator[Gathering]:
    """A context in which checks are noted."""
    _gatherings.append(Gathering(file, function))
    try:
        yield _gatherings[-1]
    finally:
        _gatherings.pop()


def checks_of(report: pytest.TestReport) -> list[Check]:
    """The checks of one phase of a test. Unless the test failed, it expected any that did not pass."""
    return [
        {**check, "test": report.nodeid, "expected": check["verdict"] != "pass" and not report.failed}
        for check in json.loads(getattr(report, "parity_checks", "[]"))
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    """Make the project importable as `parity regen` does, so that tests and generators need no settings."""
    if _project_uses_parity(Path.cwd()):
        _prepare()


def pytest_collectstart(collector: pytest.Collector) -> None:
    """The same for a project whose only sign of us is in a test file."""
    if isinstance(collector, pytest.Module):
        with contextlib.suppress(OSError):
            if _IMPORT.search(collector.path.read_bytes()):
                _prepare()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity_devices(n): run this test in a process that has n CPU devices")
    config.pluginmanager.register(_Summary())


def pytest_collection_finish() -> None:
    """The last chance, for a project that gave no sign before it imported us."""
    if "param_decomp.parity" in sys.modules:
        _give_a_worker_its_defaults()


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
def pytest_runtest_protocol_gathering(item: pytest.Item) -> Generator[None, object, object]:
    with gathering(str(item.path), getattr(item, "originalname", item.name)):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if item.get_closest_marker("parity_devices") is None:
        return None
    from param_decomp.parity.distributed import devices

    return devices.run_elsewhere(item, nextitem)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _gatherings and (checks := _gatherings[-1].drain()):
        # A string on the report crosses xdist's channel, outlives a crash and stays out of JUnit XML.
        vars(report)["parity_checks"] = json.dumps(checks)
    return report


class _Summary:
    def __init__(self) -> None:
        self.checks: list[Check] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.checks += [{**check, "report": None} for check in checks_of(report) if not check["expected"]]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.checks:
            return
        total = sum(check["count"] for check in self.checks)
        title = f"parity: {total} check{'s' * (total != 1)}, closest to their limit first"
        terminalreporter.section(title, sep="-")
        ranked = sorted(self.checks, key=lambda c: (c["verdict"] == "pass", -_share(c), c["test"]))
        for check in ranked[:_SHOWN]:
            share = f"{_share(check):.1%}" if check["verdict"] == "pass" else check["verdict"]
            what = check["name"] or (f"line {check['line']}" if check["line"] else "")
            line = f"{share:>12}  {check['test']}  {what}".rstrip()
            terminalreporter.line("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _share(check: Check) -> float:
    return math.inf if check["used"] is None else float(check["used"])


def _prepare() -> None:
    """What must come before the project's imports, any of which may start JAX."""
    from param_decomp.parity.settings import import_from, project_root

    import_from(project_root(Path.cwd()))
    _give_a_worker_its_defaults()


def _give_a_worker_its_defaults() -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:
        from param_decomp.parity.processes import environment

        os.environ.update(environment.build().variables)


def _project_uses_parity(start: Path) -> bool:
    """Whether the project around `start` has our settings, generators in fixtures/, or pins."""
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
    """Whether a file under pins/<module>/ lies beside that module, as ours do."""
    return (pin.parents[2] / f"{pin.parent.name}.py").is_file()
