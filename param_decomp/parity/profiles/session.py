"""The pytest plugin that `parity check` adds to its child: it tells the parent what happens as it happens."""

import json
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

import pytest_parity

from ..errors import PinError
from ..processes import environment, stacks
from ..processes.child import Link
from ..reports.codec import to_json_value
from ..settings import settings

# The profile's name, for the one process that answers the parent. It is removed before xdist starts a worker.
REPORTING = "PARITY_REPORTING"
# The variables that make the profile what it is, as JSON.
WANTED = "PARITY_WANTED"


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    # The one hook that runs before pytest captures stdin, stdout and stderr.
    if profile := os.environ.pop(REPORTING, None):
        pluginmanager.register(_Reporter(Link(), profile))
    stacks.enable_dumps()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """Run the `tests` setting unless the arguments name tests; options alone, such as -k, do not."""
    if not early_config.pluginmanager.is_registered(pytest_parity):
        early_config.pluginmanager.register(pytest_parity)
        pytest_parity.pytest_load_initial_conftests()
    known, project = early_config.known_args_namespace, settings()
    if not known.pyargs and not any(os.path.exists(word.partition("::")[0]) for word in known.file_or_dir):
        paths = [str(project.root / path) for path in project.tests]
        args += paths
        known.file_or_dir += paths


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs: list[Any]) -> None:
    """Pass the profile's variables to each worker.

    One on another host inherits nothing, and would run natively under the profile's name.
    """
    names = [WANTED, *environment.DEFAULTS, *_profile_variables()]
    for spec in specs:
        spec.env.update({name: os.environ[name] for name in names if name in os.environ})


def pytest_collection_finish(session: pytest.Session) -> None:
    """Notice a conftest.py that has undone the profile, which preflight cannot see."""
    found = dict(os.environ)
    if "jax" in sys.modules:
        config = sys.modules["jax"].config.values
        on_cpu = config.get("jax_platform_name") == "cpu"
        found["JAX_PLATFORMS"] = "cpu" if on_cpu else config["jax_platforms"] or ""
    session.config.pluginmanager.register(
        _MissingVariables(environment.missing_settings(_profile_variables(), found))
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[None],
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Note a `PinError` on the report, since the exception itself does not leave a worker or a child."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(PinError):
        vars(report)["parity_pin_error"] = True
    return report


class _MissingVariables:
    """Writes on each test's report which of the profile's variables this process has lost.

    That overwrites what a `parity_devices` child wrote, whose environment differs on purpose.
    """

    def __init__(self, lost: list[str]) -> None:
        self.lost = lost

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        vars(report)["parity_lost"] = self.lost


class _Reporter:
    def __init__(self, link: Link, profile: str) -> None:
        self.link, self.profile = link, profile

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Give each profile its own folder under `--basetemp`.

        Profiles run side by side, and each pytest would empty the others'.
        """
        if shared := config.getoption("basetemp", None):
            os.makedirs(shared, exist_ok=True)
            config.option.basetemp = os.path.join(shared, self.profile)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.link.send("started", test=nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.link.send("ended", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.link.send(
            "phase",
            test=report.nodeid,
            outcome=_outcome(report),
            checks=to_json_value(pytest_parity.checks_of(report)),
            lost=getattr(report, "parity_lost", []),
        )
        if report.failed:
            self._fail(report, unusable=getattr(report, "parity_pin_error", False))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self.link.send("crashed", test=crashitem)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._fail(report, unusable=True)

    def pytest_unconfigure(self) -> None:
        self.link.send("finished")

    def _fail(self, report: pytest.TestReport | pytest.CollectReport, unusable: bool) -> None:
        text = "\n".join([report.longreprtext, *(f"{title}:\n{body}" for title, body in report.sections)])
        self.link.send("failure", test=report.nodeid, text=text.rstrip(), unusable=unusable)


def _profile_variables() -> dict[str, str]:
    return dict(json.loads(os.environ.get(WANTED, "{}")))


def _outcome(report: pytest.TestReport) -> str | None:
    """Return how the test ended, if this phase says."""
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return report.outcome if report.failed or report.when == "call" else None
