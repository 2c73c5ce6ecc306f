import pytest

from param_decomp.parity.profiles import preflight
from param_decomp.parity.profiles.setup import builds

from .miniature import CHECKS, Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working folder, with a cache of its own."""
    made = Project(tmp_path / "project")
    made.write("checks.py", CHECKS)
    made.settings("")
    monkeypatch.chdir(made.root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Other projects' plugins are half of a child's start-up.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("XLA_FLAGS", "PJRT_NPROC", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    return made


@pytest.fixture
def unprobed(monkeypatch):
    """Spares a test the start of JAX. A profile's canary moves if it sets any variable but INERT."""

    def inspect(launch, seconds, stop):
        if launch.profile.is_built:
            raise preflight.UnavailableError(builds.problem(launch.profile))
        moving = sorted(launch.profile.variables().keys() - {"INERT"})
        return preflight.ProbeResult({"jax": "0.0", "cpu": "Test CPU"}, {"matmul": str(moving)})

    monkeypatch.setattr(preflight, "inspect", inspect)
