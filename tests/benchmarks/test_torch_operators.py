import subprocess
import sys

import pytest

WITH_A_WRONG_ROW = """
from benchmarks.torch_operators import main
from param_decomp.parity.programs.pytorch.operations import OPERATIONS

OPERATIONS["exp"] = OPERATIONS["sin"]
main(["exp", "cos"])
"""


@pytest.mark.sweep
def test_the_sweep_names_a_wrong_row_and_no_other():
    # Importing PyTorch's samples freezes its backend flags, so they get a process of their own.
    command = [sys.executable, "-c", WITH_A_WRONG_ROW]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert {line.split(" | ")[0] for line in printed.splitlines() if "| differs | output" in line} == {"exp"}
    assert "2 operators" in printed
