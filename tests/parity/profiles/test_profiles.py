"""The table of profiles, and how a row resolves to a command."""

import json
import subprocess
import sys

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.processes import environment
from param_decomp.parity.profiles import launch as launching
from param_decomp.parity.profiles import table as profiles
from param_decomp.parity.settings import settings


@pytest.mark.parametrize("host, emulated", [("x86-64", "arm64"), ("arm64", "x86-64")])
def test_every_built_in_profile_resolves_with_its_defaults(project, monkeypatch, host, emulated):
    monkeypatch.setattr("platform.machine", lambda: {"x86-64": "x86_64", "arm64": "aarch64"}[host])
    names = list(profiles.table(settings()))
    assert names == ["native", "no-fma", "other-matmul", "one-thread", "fast-math", emulated]
    launches = [
        launching.launch(profiles.resolve(n, settings()), project.root) for n in [*names, "jax==0.8.0"]
    ]
    for launch in launches:
        assert not environment.missing_settings(
            launch.profile.variables(), launch.environment.all_variables()
        )
        assert launch.environment.notes == ()
        assert (launch.python == sys.executable) != launch.profile.is_built
    assert len({json.dumps(launch.environment.variables) for launch in launches}) == len(launches)
    with pytest.raises(UnusableError, match="nothing to emulate"):
        profiles.resolve(host, settings())


@pytest.mark.parametrize(
    "name, message",
    [("nofma", "Did you mean 'no-fma'"), ("jax>=0.8", "exact version"), ("jax==../x", "exact version")],
)
def test_an_unknown_name_is_refused(project, name, message):
    result = project.parity("check", "--profile", name)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    "row, message",
    [
        ("native = {}", "cannot name a profile"),
        ("'a b' = {}", "cannot name a profile"),
        ("a = 3", "must be a table"),
        ("a = { prefx = [] }", "Did you mean 'prefix'"),
        ("a = { env = { 'A=B' = '1' } }", "env must be a table of variables"),
        ("a = { prefix = [1] }", "prefix must be a list of words"),
        ("a = { prefix = 'ssh \"box' }", "cannot be split into words"),
        ("a = { directory = '/src' }", "only beside prefix"),
        ("a = { jax = '0.8.0', python = 'python3' }", "both jax and python"),
        ("a = { platform = 'gpu' }", 'one JAX platform, such as "cuda"'),
        ("a = { timeout = 0 }", "positive number"),
        ("a = { timeout = true }", "positive number"),
        ("a = { shell = false }", "shell has a meaning only beside prefix"),
        ("a = { jax = '../0.8' }", "jax must be a version"),
        ("a = { python = '' }", "python must be the name or path"),
        ("a = { description = '' }", "description must be a string that is not empty"),
        ('a = { env = { A = "\\u0000" } }', "env must be a table of variables"),
        ("a = { emulates = 'arm64' }", "unknown setting 'emulates'"),
    ],
)
def test_a_bad_row_is_refused(project, row, message):
    project.settings(f"[tool.parity.profiles]\n{row}")
    with pytest.raises(UnusableError, match=message):
        profiles.table(settings())


def test_an_interpreter_may_lie_in_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    launch = launching.launch(profiles.Profile("other", python="~/env/bin/python"), project.root)
    assert launch.python == "/home/someone/env/bin/python"


@pytest.mark.parametrize("prefix", ["'env -i'", "['{root}/ssh', 'box']"])
def test_variables_folder_and_words_cross_a_prefix_that_keeps_nothing(project, monkeypatch, prefix):
    # Like the real one, this ssh joins its words for a shell that has neither our variables nor our folder.
    project.write("ssh", '#!/bin/sh\nshift; cd /; exec env -i sh -c "$*"')
    (project.root / "ssh").chmod(0o755)
    project.settings(f"profiles.far = {{ prefix = {prefix}, env = {{ A = 'a $b; c', ON = true, N = 1 }} }}")
    project.write("sub folder/file", "")
    monkeypatch.chdir("sub folder")
    launch = launching.launch(profiles.resolve("far", settings()), project.root)
    command = launch.with_prefix(["sh", "-c", 'echo "$A|$ON|$N|$0|$(pwd -P)"', "$(echo no) 'x'"])
    printed = subprocess.check_output(command, text=True)
    assert printed == f"a $b; c|true|1|$(echo no) 'x'|{project.root}/sub folder\n"


def test_any_command_runs_under_each_profile_and_the_worst_status_counts(project, unprobed, capfd):
    program = "import os; flags = os.getenv('XLA_FLAGS'); print('flags:', flags); exit(3 if flags else 0)"
    result = project.parity("profiles", "--run", "no-fma", "--run", "native", "--", "python", "-c", program)
    assert result.exit_code == 1 and "no-fma: the command exited with status 3" in result.output
    assert capfd.readouterr().out == "flags: --xla_cpu_max_isa=AVX\nflags: None\n"


def test_a_command_under_a_profile_that_cannot_run_is_status_2(project, unprobed):
    assert project.parity("profiles", "--run", "jax==0.8.0", "--", "python", "-V").exit_code == 2
    assert project.parity("profiles", "--run", "native", "--", "./no-such-program").exit_code == 2
    assert project.parity("profiles", "--run", "native").exit_code == 2


def test_the_list_says_what_is_ready_and_how_to_set_up_the_rest(project, unprobed):
    result = project.parity("profiles")
    assert result.exit_code == 0
    assert "native: ready" in result.output and "Run `parity profiles --setup " in result.output
