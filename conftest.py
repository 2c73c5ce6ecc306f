"""Settings for the whole suite."""

import collections
import os

import hypothesis
import pytest

# Tests change rules and count compilations, so none may be served by an earlier run. Those of the cache
# give it a folder of their own.
os.environ["PARITY_CACHE"] = "off"

pytest_plugins = ["pytester"]

# Seeded, so that a red run is red for everyone; no deadline, since a first call compiles.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the cases that `sweep_after` names, and group the tests for the workers.

    Under `--dist loadgroup`, one worker takes a whole file, so that what its tests share is made once.

    That is their compiled programs, and the child process of `parity_devices`. Any other slow test goes
    to whichever worker is free, so that no worker ends the run alone with a file of them.
    """
    cases = collections.Counter()
    for item in items:
        if first := item.get_closest_marker("sweep_after"):
            cases[item.parent, item.originalname] += 1
            if cases[item.parent, item.originalname] > first.args[0]:
                item.add_marker(pytest.mark.sweep)
        marks = {mark.name for mark in item.iter_markers()}
        if "xdist_group" not in marks and ("slow" not in marks or "parity_devices" in marks):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


@pytest.fixture
def without_diagnosis(monkeypatch):
    """Failures keep their verdict, and skip the seconds that it takes to locate and explain them."""
    monkeypatch.setenv("PARITY_LOCATE", "off")
