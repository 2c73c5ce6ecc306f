"""Simulated devices as profiles, and profiles on a machine that has a real accelerator."""

import jax
import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.profiles import preflight, probe, survey, table
from param_decomp.parity.settings import settings

DEVICES = ["t4", "a100", "h100", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x"]
TESTS = """
    from param_decomp.parity.reports.findings import Finding, Kind
    from param_decomp.parity.reports.ledger import record
    from param_decomp.parity.reports.report import LeafReport, Report

    WARNING = Finding(Kind.SWAMPED_LEAF, name="<here>")

    def record_pass(used, **fields):
        record(Report((LeafReport((), "", "pass", used, 1),), **fields))

    def test_product():
        device = os.getenv("PARITY_DEVICE", "")
        record_pass(0.25, simulated=device, looser=310.0 if device else 1.0, caveats=(WARNING,))
    def test_values():
        check(0.9)
    def test_some():
        for device in (os.getenv("PARITY_DEVICE", ""), ""): record_pass(0.1, simulated=device)
"""


def chosen(*names):
    return {choice.profile.name: choice.profile for choice in survey.choose(names, settings())}


def test_simulated_names_every_arithmetic_and_all_names_none(project):
    project.settings("devices.mine.like = 'h100'")
    assert list(chosen("simulated")) == [*DEVICES, "mine"]
    assert chosen("h100")["h100"].variables() == {"JAX_PLATFORMS": "cpu", "PARITY_DEVICE": "h100"}
    assert chosen("b200")["b200"].device == "b200"
    assert not any(profile.device for profile in chosen("all").values())


@pytest.mark.parametrize("name", ["h100", "simulated", "all", "native"])
@pytest.mark.parametrize("kind", ["profile", "device"])
def test_a_name_means_one_profile_or_one_device(project, kind, name):
    project.settings(f"{kind}s.{name}.platform = 'cuda'")
    with pytest.raises(UnusableError, match=f"'{name}' cannot name a {kind}"):
        chosen("native")


def test_a_profile_may_choose_a_device_and_a_precision(project, monkeypatch):
    project.settings("profiles.fast = { device = 'h100', matmul_precision = 'default' }")
    for name, value in chosen("fast")["fast"].variables().items():
        monkeypatch.setenv(name, value)
    assert settings().matmul_precision == "default" and chosen("fast")["fast"].device == "h100"
    monkeypatch.setenv("PARITY_MATMUL_PRECISION", "best")
    with pytest.raises(UnusableError, match="PARITY_MATMUL_PRECISION: matmul_precision must be one of"):
        settings()


@pytest.mark.parametrize(
    "row, message",
    [("device = 'h10'", "Did you mean 'h100'"), ("device = 'h100', platform = 'cuda'", "cannot be cuda")],
)
def test_a_bad_choice_of_device_is_refused(project, row, message):
    project.settings(f"profiles.a = {{ {row} }}")
    with pytest.raises(UnusableError, match=message):
        table.table(settings())


def test_the_table_labels_a_simulation_and_counts_only_what_was_simulated(project, unprobed, monkeypatch):
    monkeypatch.setenv("PARITY_DEVICE", "a100")  # It must not make a simulation of native.
    project.tests(TESTS)
    result, runs = project.check("--profile", "native", "--profile", "h100", "--html", "page.html", "-v")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    start = lines.index("native h100 (simulated) test_it.py")
    assert [line.partition(" line")[0] for line in lines[start + 1 : start + 4]] == [
        "25.0% 25.0% of 310x test_product",
        "90.0% not simulated test_values",
        "10.0% not simulated test_some",
    ]
    assert "h100 (simulated): passed; 1 check, 3 not simulated; tests: 3 passed" in lines
    assert {
        "warning: rounding noise swamps <here>, so every check of it is inconclusive",
        "2 checks could not be simulated, which is not a pass.",
    } <= set(lines)
    assert "Passed: native, h100 (simulated)." in lines and result.exit_code == 0
    assert (
        "parity: 1 check on a simulated h100" in result.stdout
        and "h100, limit 310x the CPU's)" in result.stdout
    )
    assert [check["simulated"] for check in runs["h100"]["checks"]] == ["h100", "", ""]
    page = (project.root / "page.html").read_text()
    assert "<td>not simulated</td>" in page and "h100 (simulated)" in page and "swamps &lt;here&gt;" in page


def test_a_run_in_which_nothing_was_simulated_is_no_pass(project, unprobed):
    project.tests("def test_values(): check(0.1)")
    result, _ = project.check("--profile", "tpu-v6e")
    assert result.exit_code == 2 and "No check could be simulated" in result.output


@pytest.mark.parametrize("command", ["regen", "audit"])
def test_a_command_that_simulates_nothing_refuses_a_simulated_device(project, monkeypatch, command):
    monkeypatch.setenv("PARITY_DEVICE", "h100")
    result = project.parity(command)
    assert result.exit_code == 2 and "only checks are simulated" in result.output


def test_jaxs_default_precision_moves_no_canary_and_draws_a_note(project, unprobed):
    plain = probe.canary()
    with jax.default_matmul_precision("F16_F16_F16"):
        assert probe.canary() == plain
    project.settings("profiles.low.env.JAX_DEFAULT_MATMUL_PRECISION = 'bfloat16'")
    listing = project.parity("profiles").output
    assert "does not reach the checks" in listing and "h100 (simulated): NVIDIA H100" in listing


def machine_with(monkeypatch, device):
    """Profiles get the accelerator unless they choose the CPU, and XLA's flags change nothing."""

    def inspect(launch, seconds, stop):
        found = "cpu" if launch.profile.platform == "cpu" else device
        return preflight.ProbeResult({"device": found}, {"matmul": found})

    monkeypatch.setattr(preflight, "inspect", inspect)


def test_beside_a_gpu_cpu_profiles_take_the_cpu_and_are_compared_with_it(project, monkeypatch):
    project.settings("profiles.old.env.XLA_FLAGS = '--xla_cpu_max_isa=SSE4_2'")
    machine_with(monkeypatch, "gpu (NVIDIA H100)")
    native, *others = survey.run_all(survey.choose(["all"], settings()), survey.Plan(settings()))
    assert native.machine["device"] != "cpu"
    assert {(run.machine["device"], tuple(run.moved)) for run in others} == {("cpu", ())}


def test_profiles_take_turns_on_a_tpu(project, monkeypatch):
    machine_with(monkeypatch, "tpu (TPU v4)")
    project.settings("profiles.a.platform = 'tpu'\nprofiles.b.env.B = '1'")
    # Like the TPU, this folder can have one owner at a time, from a process's start to its end.
    project.write("conftest.py", "import atexit, os\nos.mkdir('taken')\natexit.register(os.rmdir, 'taken')")
    project.tests("def test_it(): check(0.1); time.sleep(0.3)")
    result, _ = project.check("--profile=native", "--profile=a", "--profile=b", "--jobs=3")
    assert result.exit_code == 0, result.output
