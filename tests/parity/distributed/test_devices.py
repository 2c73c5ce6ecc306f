"""The `parity_devices` marker, through a miniature project."""

import pytest

CONFTEST = """
import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

def pytest_addoption(parser):
    parser.addoption("--colour")
"""

SUITE = """
import os, signal, warnings
import jax, pytest
from param_decomp import parity

@pytest.fixture(scope="module")
def shared():
    yield
    open("torn-down", "a").write("x")

def test_before(shared, tmp_path):
    (tmp_path / "kept").touch()
    assert jax.device_count() == 2

@pytest.mark.parity_devices(3)
class TestMarked:
    @pytest.mark.parametrize("value", [1.0, 2.0])
    def test_checks(self, value, request, tmp_path):
        assert jax.device_count() == 3 and request.config.getoption("colour") == "red"
        warnings.warn("from the child")
        parity.assert_close(value, value)

    def test_fails(self):
        print("said by the child")
        assert jax.device_count() == 5

    def test_skips(self):
        pytest.skip("not today")

    def test_crashes(self):
        os.kill(os.getpid(), signal.SIGSEGV)
"""

OTHER = """
import os, jax, pytest

def test_after(tmp_path):
    assert jax.device_count() == 2 and "JAX_NUM_CPU_DEVICES" not in os.environ
    assert list(tmp_path.parent.glob("*/kept")) and open("torn-down").read() == "x"

@pytest.mark.parity_devices("many")
def test_misuse():
    pass
"""


@pytest.mark.parametrize("workers", [pytest.param("-n0", marks=pytest.mark.slow), "-n1"])
def test_marked_tests_get_devices_and_report_like_any_other(pytester, monkeypatch, workers):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES", raising=False)
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_a=SUITE, test_b=OTHER)
    result = pytester.runpytest_subprocess(workers, "--colour=red", "-rs", "--junitxml=out.xml")
    result.assert_outcomes(passed=4, failed=3, skipped=1)
    result.stdout.fnmatch_lines_random(
        [
            "E*assert 3 == 5",
            "said by the child",
            "SKIPPED*not today",
            "*UserWarning: from the child",
            "*on 3 devices was killed by SIGSEGV.",
            '*test_a.py", line * in test_crashes',
            "parity_devices takes one positive integer*",
            "*parity: 2 checks*",
        ]
    )
    assert 'tests="8"' in (pytester.path / "out.xml").read_text()


@pytest.mark.slow
def test_a_marked_test_that_hangs_ends_at_our_time_limit_or_a_plugins_and_the_next_one_runs(pytester):
    pytester.makepyprojecttoml("[tool.parity]\ntimeout = 600")
    pytester.makeconftest(
        """
        import os, signal, time, types, pytest
        from param_decomp.parity.processes import child

        # As pytest-timeout does.
        signal.signal(signal.SIGALRM, lambda *_: pytest.fail("Timeout of theirs."))
        leap = lambda: time.monotonic() + 600 * os.path.exists("asleep")
        child.time = types.SimpleNamespace(monotonic=leap, sleep=time.sleep)
        """
    )
    pytester.makepyfile(
        """
        import os, signal, time, pytest
        pytestmark = pytest.mark.parity_devices(2)
        def test_sleeps():
            open("asleep", "w"); time.sleep(3600)
        def test_alarms():
            os.kill(os.getppid(), signal.SIGALRM); time.sleep(3600)
        def test_next():
            pass
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*passed the `timeout` setting of 600 s.", "*line 4 in test_sleeps"])
    result.stdout.fnmatch_lines(["*was interrupted: Timeout of theirs.", "*line 6 in test_alarms"])


@pytest.mark.slow
def test_a_project_that_has_fixed_its_devices_is_told_so(pytester):
    pytester.makeconftest("import jax\njax.config.update('jax_num_cpu_devices', 2)\njax.devices()")
    pytester.makepyfile("import pytest\n@pytest.mark.parity_devices(3)\ndef test_it(): pass")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*asks for 3 devices, but*started JAX with 2*"])


@pytest.mark.slow
def test_a_child_ends_with_its_file_and_never_runs_a_namesake_of_another_files_test(pytester):
    suite = """
        import pytest
        @pytest.mark.parity_devices(2)
        def test_marked():
            assert {}
        def test_unmarked():
            pass
        """
    idle = "import psutil\ndef test_no_child_is_left():\n    assert not psutil.Process().children()"
    pytester.makepyfile(**{"a/test_x": suite.format(True), "b/test_x": suite.format(False), "c/test_y": idle})
    result = pytester.runpytest_subprocess("--import-mode=importlib")
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["FAILED b/test_x.py::test_marked - assert False"])
