"""The one builder of environments, and the description of a machine."""

import getpass
import socket

import jax

from param_decomp.parity.processes import environment, machine


def test_defaults_merge_into_the_users_flags_and_yield_to_them():
    user = {"XLA_FLAGS": "--a=user  --b='two words'", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    built = environment.build(defaults={"XLA_FLAGS": "--a=ours --c=ours"}, user=user)
    assert built.variables == {**user, "XLA_FLAGS": "--a=user --c=ours --b='two words'"}
    assert built.notes == ()


def test_a_profile_wins_and_says_so():
    user = {"XLA_FLAGS": "--a=0 --a=1 --b=2 --c=3", "N": "4", "SAME": "5"}
    built = environment.build({"XLA_FLAGS": "--a= --c=3", "N": "1", "SAME": "5", "NEW": "6"}, user=user)
    assert built.variables["XLA_FLAGS"] == "--a= --b=2 --c=3" and built.variables["N"] == "1"
    assert built.notes == ("--a= replaces your --a=1", "N=1 replaces your N=4")


def test_no_flags_leave_the_variable_unset_for_a_conftest_that_uses_setdefault():
    assert environment.build(user={}).variables == environment.DEFAULTS


def test_a_file_of_flags_merges_like_the_flags_themselves(tmp_path):
    (tmp_path / "flags").write_bytes(b"\xef\xbb\xbf--a=1\r\n--b=2\r\n")
    built = environment.build({"XLA_FLAGS": "--b=3"}, user={"XLA_FLAGS": str(tmp_path / "flags")})
    assert built.variables["XLA_FLAGS"] == "--a=1 --b=3"


def test_a_setting_is_lost_if_it_is_dropped_or_overruled_but_not_if_others_join_it():
    wanted = {"XLA_FLAGS": "--a=1 --b=2 --c=3", "N": "1"}
    assert environment.missing_settings(wanted, {"XLA_FLAGS": "--z=0 --a=1 --b=2 --b=9"}) == [
        "--b=2",
        "--c=3",
        "N=1",
    ]


def test_a_description_has_flags_and_settings_but_nothing_private(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_z=1 --xla_dump_to=dump --xla_data_dir=/home/someone --xla_a=2")
    with jax.default_matmul_precision("highest"):
        facts = machine.describe()
    assert facts["XLA_FLAGS"] == "--xla_a=2 --xla_z=1"
    assert facts["jax"] == jax.__version__ and facts["jax_default_matmul_precision"] == "highest"
    assert not {getpass.getuser(), socket.gethostname()} & set(" ".join(facts.values()).split())


def test_differences_name_what_changed_came_and_went():
    found = machine.differences(
        {"jax": "0.8.0", "cpu": "a", "old": "1"}, {"jax": "0.9.0", "cpu": "a", "new": "2"}
    )
    assert found == ["jax: 0.8.0 -> 0.9.0", "new: not set -> 2", "old: 1 -> not set"]
