import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import devices


@pytest.mark.parametrize("result, status", [(1.0, 0), (1 + 2.0**-23, 1)])
def test_recorded_bits_are_counted(tmp_path, result, status):
    """Rounding to nearest would give the second result. A tensor core truncates."""
    arrays = {"a": [[2.0**-12, 2.0**-13]], "b": [[2.0**-12, 2.0**-12]], "c": [1.0], "d": [result]}
    np.savez(tmp_path / "made.npz", **{f"h100/tf32/{key}": np.float32(x) for key, x in arrays.items()})
    outcome = CliRunner().invoke(devices.main, ["bits", str(tmp_path / "made.npz")])
    assert (outcome.exit_code, outcome.output) == (status, f"h100/tf32: {1 - status} of 1\n")


@pytest.mark.parametrize("real, twin, status", [("h100", "h100", 0), ("Tesla P100", "t4", 0), ("", None, 1)])
def test_a_gpu_is_set_beside_its_simulation_and_a_cpu_is_refused(monkeypatch, real, twin, status):
    checks = []

    def run(command, env=None, **options):
        if env:
            checks.append((command[4:8], env["PARITY_MATMUL_PRECISION"]))
        return subprocess.CompletedProcess(command, 0, f"{real}\n{twin}\n" if real else "")

    monkeypatch.setattr(subprocess, "run", run)
    assert CliRunner().invoke(devices.main, "beside-gpu").exit_code == status
    profiles = ["--profile", "native", "--profile", twin]
    assert checks == ([(profiles, "highest"), (profiles, "default")] if twin else [])
