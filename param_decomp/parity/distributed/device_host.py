"""The child pytest of `devices.py`: collects one file, then runs each test that the parent asks for."""

import contextlib
import os
import sys
import warnings
from collections.abc import Generator
from typing import NoReturn

import pytest

from ..processes.child import Link

NAME = "parity-device-host"

# Options by which the child would start workers, wait for a terminal, or write over the parent's files.
_WITHDRAWN = {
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


def identity(item: pytest.Item) -> list[str]:
    """A test's place within its file. Unlike a node id, no plugin rewrites it."""
    return [node.name for node in item.listchain() if node.path == item.path]


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # The one hook that runs before pytest captures stdin and stdout.
    pluginmanager.register(_HostPlugin(), NAME)


class _HostPlugin:
    def __init__(self) -> None:
        self.link = Link()
        self.orders = self.link.receive()
        self.items: list[pytest.Item] = []
        self.problems: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_WITHDRAWN, basetemp=self.orders["scratch"])
        config.args = [self.orders["file"]]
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
            item = next((item for item in self.items if identity(item) == wanted), None)
            if item is None:
                cause = "\n".join(self.problems) or "Its name must not depend on chance or on the devices."
                self.link.send("refused", reason=f"A second pytest did not collect this test.\n{cause}")
            elif (found := _devices(self.orders["devices"])) != self.orders["devices"]:
                self.link.send(
                    "refused",
                    reason=f"This test asks for {self.orders['devices']} devices, but an import had "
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
    """How many devices JAX has, after overruling whatever a conftest.py asked for, if there is still time."""
    import jax

    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", wanted)
    return jax.device_count()
