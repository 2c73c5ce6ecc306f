"""`parity check` on miniature projects: the table, the record and the exit status."""

import sys

import pytest

from param_decomp.parity.profiles import preflight

pytestmark = pytest.mark.usefixtures("unprobed")


def test_the_matrix_has_each_check_under_each_ready_profile(project, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "8")
    project.settings("profiles.idle.env.INERT = '1'")
    project.tests(
        """
        def test_logits():
            check(0.4 if "fast_math" in os.getenv("XLA_FLAGS", "") else 0.1, "model/logits")
        def test_twice():
            check(0.0)
            for share in (0.2, 0.3): check(share)
        def test_planted():
            with pytest.raises(AssertionError): check(50.0, "planted")
        @pytest.mark.skipif(os.getenv("PJRT_NPROC") == "1", reason="")
        def test_threads():
            check(0.0001)
        """
    )
    result, runs = project.check("--profile", "all")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0 and "no-fma has finished" in result.stderr
    assert lines[2:7] == [
        "native no-fma other-matmul one-thread fast-math idle* test_it.py",
        "10.0% 10.0% 10.0% 10.0% 40.0% 10.0% test_logits model/logits",
        "0.0% 0.0% 0.0% 0.0% 0.0% 0.0% test_twice line 7",
        "30.0% 30.0% 30.0% 30.0% 30.0% 30.0% test_twice line 8, worst of 2",
        "<0.1% <0.1% <0.1% - <0.1% <0.1% test_threads line 13",
    ]
    assert "native: passed; 5 checks, 1 expected failure; tests: 4 passed" in lines
    assert "note: PJRT_NPROC=1 replaces your PJRT_NPROC=8" in lines
    assert lines[-5:-1] == [
        "Worst margin: 40.0% of the tolerance, under fast-math, in test_it.py::test_logits (model/logits).",
        "1 check did not run under every profile, shown as '-'.",
        "Passed: native, no-fma, other-matmul, one-thread, fast-math.",
        "Passed, but same bits as native: idle.",
    ]
    assert lines[-1].startswith("Not run: ") and "Run `parity profiles --setup" in result.output
    assert runs["no-fma"]["variables"]["XLA_FLAGS"] == "--xla_cpu_max_isa=AVX"
    assert runs["no-fma"]["machine"]["jax"] == "0.0"


@pytest.mark.parametrize(
    "source, status, message",
    [
        ("def test_it(): check(3.0, 'logits')", 1, "FAIL 3x  test_it  logits"),
        ("def test_it(): check(0.1); assert 'other' == 'reason'", 1, "assert 'other' == 'reason'"),
        ("def test_it(): pass", 2, "No parity check was made"),
        ("", 2, "No parity check was made"),
        ("@pytest.mark.xfail\ndef test_it(): check(3.0)", 2, "No parity check was made"),
        ("import absent", 2, "No module named 'absent'"),
        ("from param_decomp.parity import PinError\ndef test_it(): raise PinError('gone')", 2, "gone"),
        ("def test_a(): check(0.1)\ndef test_b(): os._exit(0)", 1, "test_b, pytest exited with status 0"),
        ("def test_a(): check(0.1)\ndef test_b(): pytest.exit('enough', 0)", 2, "enough"),
        ("def test_it(): check(3.0, '\\x1b[2J[bold]')", 1, "test_it  \\x1b[2J[bold]"),
    ],
)
def test_only_checks_that_agree_in_tests_that_pass_are_a_pass(project, source, status, message):
    project.tests(source)
    result, _ = project.check()
    assert result.exit_code == status and message in result.output


@pytest.mark.parametrize("workers", ["-n0", pytest.param("-n1", marks=pytest.mark.slow)])
def test_a_pin_error_is_told_by_its_type_and_not_by_its_text(project, workers):
    project.tests(
        "from param_decomp.parity import PinError\nclass Lost(PinError): pass\ndef test_it(): raise Lost"
    )
    assert project.check("--", "-p", "xdist", workers, "--tb=native")[0].exit_code == 2


def test_a_weakened_check_passes_and_is_marked_with_its_reason(project):
    project.tests(
        """
        def test_it():
            check(0.25, "logits", weakened=("it cannot be traced",) * (os.getenv("PJRT_NPROC") == "1"))
        def test_planted():
            with pytest.raises(AssertionError): check(50.0, weakened=("of no interest",))
        """
    )
    result, runs = project.check("--profile", "native", "--profile", "one-thread")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0 and "of no interest" not in result.output
    assert lines[3:7] == [
        "25.0% weak 25.0% test_it logits",
        "",
        "weakened: it cannot be traced",
        "test_it.py::test_it (logits), under one-thread",
    ]
    assert "1 check used a weaker rule than the measured one, shown as 'weak'." in lines
    assert [run["checks"][0]["weakened"] for run in runs.values()] == [[], ["it cannot be traced"]]


def test_the_tests_setting_holds_unless_arguments_name_tests(project, monkeypatch):
    project.settings("tests = ['chosen']")
    project.tests("def test_a(): check(0.1, 'a')\ndef test_b(): check(0.1, 'b')", "chosen/test_chosen.py")
    project.tests("def test_c(): check(0.1, 'c')", "other/test_other.py")
    monkeypatch.chdir("other")

    def names(*arguments):
        return sorted(check["name"] for check in project.check("--", *arguments)[1]["native"]["checks"])

    assert names() == ["a", "b"]
    assert names("-p", "xdist", "-n1", "-k", "not test_a") == ["b"]
    assert names("test_other.py::test_c") == ["c"]


def test_a_byte_order_mark_that_stops_pytest_is_named_and_crlf_alone_is_read(project):
    (project.root / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.parity]\r\ntests = ["chosen.py"]\r\n')
    project.tests("def test_it(): check(0.1)", "chosen.py")
    result, _ = project.check()
    assert result.exit_code == 2 and "starts with a byte order mark" in result.stderr
    (project.root / "pyproject.toml").write_bytes(b'[tool.parity]\r\ntests = ["chosen.py"]\r\n')
    result, runs = project.check()
    assert result.exit_code == 0 and runs["native"]["checks"][0]["test"] == "chosen.py::test_it"


def test_a_bad_pytest_argument_is_status_2_in_pytests_words(project):
    result, _ = project.check("--", "--no-such-option")
    assert result.exit_code == 2 and "unrecognized arguments: --no-such-option" in result.output


def test_a_named_profile_that_cannot_run_is_status_2_and_the_others_report(project, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    project.tests("def test_it(): check(0.1)")
    result, runs = project.check("--profile", "arm64", "--profile", "native", "-v")
    assert result.exit_code == 2 and "parity profiles --setup arm64" in runs["arm64"]["problem"]
    assert runs["native"]["status"] == "passed" and "1 passed in" in result.output


@pytest.mark.parametrize("operator, status", [("=", 2), ("+=", 0)])
def test_a_conftest_that_undoes_the_profile_is_caught(project, operator, status):
    project.write("conftest.py", f"import os\nos.environ['XLA_FLAGS'] {operator} ' --xla_theirs=1'")
    project.tests("def test_it(): check(0.1)")
    result, _ = project.check("--profile", "no-fma")
    assert result.exit_code == status
    assert ("undid --xla_cpu_max_isa=AVX" in result.output) == bool(status)


@pytest.mark.slow
def test_an_undone_profile_is_caught_although_every_test_runs_in_a_child(project):
    project.settings(
        "profiles.gpu = { platform = 'cuda', env.XLA_FLAGS = '--xla_cpu_enable_fast_math=true' }"
    )
    project.write(
        "conftest.py",
        "import os, jax\nos.environ['XLA_FLAGS'] = ''\njax.config.update('jax_platform_name', 'cpu')",
    )
    project.tests("@pytest.mark.parity_devices(2)\ndef test_it(): check(0.1)")
    result, _ = project.check("--profile", "gpu")
    assert result.exit_code == 2
    assert "undid --xla_cpu_enable_fast_math=true, JAX_PLATFORMS=cuda,cpu," in result.output


def test_a_machine_on_which_native_cannot_run_is_never_passed_over(project, monkeypatch):
    def inspect(launch, seconds, stop):
        raise preflight.UnavailableError("No module named 'jaxlib'")

    monkeypatch.setattr(preflight, "inspect", inspect)
    _, runs = project.check("--profile", "all")
    assert (runs["native"]["status"], runs["fast-math"]["status"]) == ("unusable", "not run")


def test_profiles_do_not_share_a_basetemp(project):
    project.tests("def test_it(tmp_path): (tmp_path / 'made').touch(); check(0.1)")
    project.check("--profile=native", "--profile=one-thread", "--", "--basetemp=scratch")
    assert sorted(made.parts[-3] for made in project.root.glob("scratch/*/test_it0/made")) == [
        "native",
        "one-thread",
    ]


def test_a_worker_that_inherits_nothing_still_runs_under_the_profile(project):
    project.tests("def test_it(): check(0.1); assert os.environ['PJRT_NPROC'] == '1'")
    far = f"popen//python=env -i PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable}"
    assert project.check("--profile", "one-thread", "--", "-p", "xdist", "-d", "--tx", far)[0].exit_code == 0


def test_a_report_that_cannot_be_written_is_refused_before_any_test(project):
    project.tests("open('ran', 'w').close()")
    result = project.parity("check", "--html", "checks.py/report.html")
    assert result.exit_code == 2 and not (project.root / "ran").exists()
