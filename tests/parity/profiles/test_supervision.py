"""Nothing hangs: crashes, time limits and interrupts, and no process left behind."""

import signal
import subprocess
import sys

import pytest

from param_decomp.parity.processes import child

from .miniature import clock_that_leaps, eventually, is_gone

TROUBLE = """
    import subprocess
    def test_first():
        check(0.1)
    def test_trouble():
        trouble = os.getenv("TROUBLE")
        if trouble:
            helper = subprocess.Popen(["sleep", "3600"], start_new_session=trouble == "sleep")
            with open("draft" + trouble, "w") as file:
                print(os.getpid(), helper.pid, file=file)
            os.rename(file.name, trouble)
        if trouble == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if trouble == "sleep":
            time.sleep(3600)
"""
# A worker can be well into a test before its controller has told us so.
ANNOUNCING = """
    import os, pytest
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logstart(nodeid):
        if "trouble" in nodeid and "PYTEST_XDIST_WORKER" not in os.environ:
            open(f"announced-{os.getenv('TROUBLE')}", "w").close()
"""
PROFILES = """
    profiles.segfault = { env.TROUBLE = "segfault" }
    profiles.sleep = { env.TROUBLE = "sleep", timeout = 600 }
"""


def all_gone(file):
    return eventually(lambda: all(is_gone(int(pid)) for pid in file.read_text().split()))


@pytest.mark.parametrize("workers", ["-n0", pytest.param("-n1", marks=pytest.mark.slow)])
def test_a_child_that_segfaults_and_one_that_sleeps_are_errors_and_the_others_report(
    project, unprobed, monkeypatch, workers
):
    is_stuck = lambda: (project.root / "sleep").exists() and (project.root / "announced-sleep").exists()
    monkeypatch.setattr(child, "time", clock_that_leaps(600, when=is_stuck))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    project.write("conftest.py", ANNOUNCING)
    project.tests(TROUBLE)
    project.settings(PROFILES)
    names = ["--profile=sleep", "--profile=segfault", "--profile=native"]
    result, runs = project.check(*names, "--", "-p", "xdist", workers, "--max-worker-restart=0")
    assert result.exit_code == 1
    assert (runs["sleep"]["status"], runs["native"]["status"]) == ("timed out", "passed")
    assert "While running test_it.py::test_trouble" in runs["sleep"]["problem"]
    assert " in test_trouble" in runs["sleep"]["problem"] and "pluggy" not in runs["sleep"]["problem"]
    crash = runs["segfault"]["problem"] or runs["segfault"]["failures"][0]["text"]
    assert "test_it.py::test_trouble" in crash and "line 15 in test_trouble" in crash
    assert all(len(run["checks"]) == 1 for run in runs.values())
    assert all_gone(project.root / "sleep") and all_gone(project.root / "segfault")


@pytest.mark.slow
def test_a_marked_test_that_passes_the_commands_limit_is_reported_with_its_stack(
    project, unprobed, monkeypatch
):
    monkeypatch.setattr(child, "time", clock_that_leaps(600, when=(project.root / "asleep").exists))
    project.tests("@pytest.mark.parity_devices(2)\ndef test_it(): open('asleep', 'w'); time.sleep(3600)")
    _, runs = project.check("--timeout=600")
    assert 'test_it.py", line 4 in test_it' in runs["native"]["problem"]
    assert "pytest_parity" not in runs["native"]["problem"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [signal.SIGINT, *(pytest.param(s, marks=pytest.mark.slow) for s in (signal.SIGTERM, signal.SIGKILL))],
)
def test_no_process_outlives_the_command(project, monkeypatch, ending):
    monkeypatch.setenv("TROUBLE", "sleep")
    project.tests(TROUBLE)
    # A shell starts background jobs with SIGINT ignored, and this suite may be one.
    program = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "runpy.run_module('param_decomp.parity')"
    )
    with subprocess.Popen([sys.executable, "-c", program, "check"], stderr=subprocess.PIPE) as command:
        started = eventually((project.root / "sleep").exists)
        command.send_signal(ending)
        assert started and b"Traceback" not in command.stderr.read()
    assert command.returncode != 0 and all_gone(project.root / "sleep")
