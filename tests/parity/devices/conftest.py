import pytest

from param_decomp.parity.accelerators import SIMULATED_DEVICE
from param_decomp.parity.settings import MATMUL_PRECISION


@pytest.fixture
def simulate(monkeypatch):
    """A function that chooses the simulated device and the precision for the rest of the test."""

    def choose(device, precision="highest"):
        monkeypatch.setenv(SIMULATED_DEVICE, device)
        monkeypatch.setenv(MATMUL_PRECISION, precision)

    return choose
