"""Settings for the whole suite."""

import hypothesis
import pytest

pytest_plugins = ["pytester"]

# Seeded, so that a red run is red for everyone; no deadline, since a first call compiles.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def without_diagnosis(monkeypatch):
    """Failures keep their verdict, and skip the seconds that it takes to locate and explain them."""
    monkeypatch.setattr("param_decomp.parity.checks.judge.explained", lambda failure: failure.report)
