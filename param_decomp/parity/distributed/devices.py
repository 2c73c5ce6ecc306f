"""`@pytest.mark.parity_devices(n)`: run a test in a child pytest that has n CPU devices.

JAX fixes its devices once per process, so only another process leaves the other tests alone. The marked
tests of one file share a child for each n. The parent's side comes first. The child loads this module as
a plugin, collects the one file, and runs each test that the parent asks for.
"""

import builtins
import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Literal, NoReturn

import pytest

from ..errors import UnusableError
from ..processes import environment, stacks
from ..processes.child import Child, Event, Link, module_command
from ..settings import settings

_Phase = Literal["setup", "call", "teardown"]

_HOST_PLUGIN = "parity-device-host"

# Options by which the child would start workers, wait for a terminal, or write over the parent's files.
_DISABLED_OPTIONS = {
    "numprocesses": 0,
    "distload": False,
    "looponfail": False,
    "usepdb": False,
    "trace": False,
    "lf": False,
    "stepwise": False,
    "cacheclear": False,
    "pyargs": False,
    "xmlpath": None,
    "report_log": None,
    "htmlpath": None,
    "debug": None,
    "log_file": os.devnull,
}


@dataclasses.dataclass
class _HostProcess:
    child: Child
    scratch: str
    # How many characters of its output, and of its stack dumps, have been passed on.
    shown: int = 0
    relayed: int = 0

    def relay_stacks(self) -> None:
        """Copy the child's stack dumps to our stderr, where `parity check` looks for them at its limit."""
        news = stacks.requested_dumps(self.child.output())[self.relayed :]
        self.relayed += len(news)
        print(news, end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        self.child.end()
        shutil.rmtree(self.scratch, ignore_errors=True)


class _Hosts:
    """The living children, by file and count. A plugin, since any test may be the last of its file."""

    def __init__(self) -> None:
        self.living: dict[tuple[Path, int], _HostProcess] = {}

    def keep_for(self, nextitem: pytest.Item | None) -> None:
        """End the children that the next test's file cannot use."""
        for file, count in list(self.living):
            if nextitem is None or file != nextitem.path:
                self.living.pop((file, count)).close()

    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        self.keep_for(nextitem)

    def pytest_unconfigure(self) -> None:
        self.keep_for(None)


_HOSTS = pytest.StashKey[_Hosts]()


def run_elsewhere(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Run pytest's protocol for a marked test, with the reports from the child.

    Returns None if this is the child.
    """
    if item.config.pluginmanager.has_plugin(_HOST_PLUGIN):
        return None
    if _HOSTS not in item.config.stash:
        item.config.pluginmanager.register(item.config.stash.setdefault(_HOSTS, _Hosts()))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        reports = _run(item, _count(item))
    except UnusableError as error:
        reports = [_report(item, "setup"), _report(item, "call", str(error)), _report(item, "teardown")]
    item.config.stash[_HOSTS].keep_for(nextitem)
    # The fixtures of earlier tests are still set up in this process. pytest has no public way to end them.
    ending = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(nextitem), "teardown")
    if ending.excinfo:
        reports[-1] = pytest.TestReport.from_item_and_call(item, ending)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _count(item: pytest.Item) -> int:
    mark = item.get_closest_marker("parity_devices")
    assert mark
    given = [*mark.args, *mark.kwargs.values()]
    if len(given) != 1 or type(given[0]) is not int or given[0] < 1:
        raise UnusableError(
            "parity_devices takes one positive integer, as in @pytest.mark.parity_devices(4)."
        )
    return given[0]


def _run(item: pytest.Item, count: int) -> list[pytest.TestReport]:
    hosts, key, limit = item.config.stash[_HOSTS].living, (item.path, count), settings().timeout
    host = hosts[key] = hosts.get(key) or _start(item, count)
    try:
        if reports := _reports(item, host, limit):
            return reports
        cause = f"passed the `timeout` setting of {limit:g} s."
    except pytest.fail.Exception as error:  # From pytest-timeout's signal handler.
        cause = f"was interrupted: {error}"
    with contextlib.closing(hosts.pop(key)):
        child = host.child
        ending = f"{cause}\n{child.stack()}" if child.status is None else child.describe_exit()
        raise UnusableError(f"The process that ran this test on {count} devices {ending}")


def _reports(item: pytest.Item, host: _HostProcess, limit: float) -> list[pytest.TestReport] | None:
    """Have the child run a test. None if it died or ran out of time."""
    reports = []
    host.child.send({"test": _identity(item)})
    for event in host.child.follow(limit, meanwhile=host.relay_stacks):
        if event["kind"] == "report":
            reports.append(_deserialise_report(item, event))
        elif event["kind"] == "warning":
            _warn(item, event)
        elif event["kind"] == "refused":
            raise UnusableError(event["reason"])
        elif event["kind"] == "done":
            if item.config.getoption("capture") != "fd":
                output = host.child.output()
                sys.stdout.write(output[host.shown :])
                host.shown = len(output)
            return reports
    return None


def _start(item: pytest.Item, count: int) -> _HostProcess:
    """Start the same pytest command once more, so that the project's own options hold in the child too."""
    invocation = item.config.invocation_params
    command = module_command("pytest", "-p", __name__, *map(str, invocation.args))
    child = Child(command, environment.with_devices(count).all_variables(), invocation.dir)
    scratch = tempfile.mkdtemp(prefix="parity-")
    child.send({"file": str(item.path), "devices": count, "scratch": scratch})
    return _HostProcess(child, scratch)


def _deserialise_report(item: pytest.Item, event: Event) -> pytest.TestReport:
    # JSON has no tuples, and pytest insists on one for a skip's reason.
    data = {**event["data"], "nodeid": item.nodeid, "location": item.location}
    if isinstance(data["longrepr"], list):
        data["longrepr"] = tuple(data["longrepr"])
    data["user_properties"] = [tuple(pair) for pair in data["user_properties"]]
    report: pytest.TestReport = item.config.hook.pytest_report_from_serializable(
        config=item.config, data=data
    )
    return report


def _warn(item: pytest.Item, event: Event) -> None:
    # xdist sends a warning on by the name of its class, which must therefore exist in every process.
    category = getattr(builtins, event["category"], None)
    text = event["message"] if category else f"{event['category']}: {event['message']}"
    message = warnings.WarningMessage(text, category or UserWarning, event["file"], event["line"])
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    )


def _report(item: pytest.Item, when: _Phase, problem: str | None = None) -> pytest.TestReport:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(
        item.nodeid, item.location, keywords, "failed" if problem else "passed", problem, when
    )


def _identity(item: pytest.Item) -> list[str]:
    """Return a test's place within its file. Unlike a node id, no plugin rewrites it."""
    return [node.name for node in item.listchain() if node.path == item.path]


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # The one hook that runs before pytest captures stdin and stdout.
    pluginmanager.register(_HostPlugin(), _HOST_PLUGIN)


class _HostPlugin:
    def __init__(self) -> None:
        self.link = Link()
        self.job = self.link.receive()
        self.items: list[pytest.Item] = []
        self.problems: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_DISABLED_OPTIONS, basetemp=self.job["scratch"])
        config.args = [self.job["file"]]
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        self.config = session.config
        while True:
            wanted = self.link.receive()["test"]
            item = next((item for item in self.items if _identity(item) == wanted), None)
            if item is None:
                cause = "\n".join(self.problems) or "Its name must not depend on chance or on the devices."
                self.link.send("refused", reason=f"A second pytest did not collect this test.\n{cause}")
            elif (found := _devices(self.job["devices"])) != self.job["devices"]:
                self.link.send(
                    "refused",
                    reason=f"This test asks for {self.job['devices']} devices, but an import had "
                    f"already started JAX with {found}. Remove the project's jax_num_cpu_devices setting.",
                )
            else:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                sys.stdout.flush()
                self.link.send("done")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        self.link.send("report", data=data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self.link.send(
                "warning",
                message=str(warning_message.message),
                category=warning_message.category.__name__,
                file=warning_message.filename,
                line=warning_message.lineno,
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        # The parent prints the progress.
        return "", "", ""


def _devices(wanted: int) -> int:
    """Count JAX's devices, after overruling whatever a conftest.py asked for if JAX has not started yet."""
    import jax

    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", wanted)
    return jax.device_count()
