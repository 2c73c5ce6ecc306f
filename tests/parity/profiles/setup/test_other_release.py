"""Environments around another release of a package, built by the real uv from a folder of tiny wheels."""

import subprocess
import sys

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.processes.packages import Release
from param_decomp.parity.profiles.setup import mirror, other_release

from .packages import install, publish, quiet

MINOR = mirror.OWN_PYTHON[1]
JAX = Release("jax", "0.8.0")


def publish_jax(index, minor=MINOR):
    publish(index, "jax", "0.8.0")
    publish(index, "jaxlib", "0.8.0", f"cp3{minor}-none-any")


def versions(folder, *names):
    program = f"for name in {names}: print(__import__(name).VERSION)"
    return subprocess.check_output([folder / "env/bin/python", "-Ic", program], text=True).split()


def test_only_what_refuses_the_other_jax_moves_and_the_users_files_stay(theirs, index, tmp_path):
    publish_jax(index)
    install(theirs, "flax", "2.0", requires=["jax>=0.10"])
    install(theirs, "zoo", "2.0", requires=["flax (>=2)"])
    install(theirs, "optax", "1.0", requires=["jax"])
    install(theirs, "plots", "1.0", requires=["jax>=0.10; extra == 'jax'"])
    install(theirs, "private", "1.0", requires=["jax"])
    install(theirs, "mine", "1.0", requires=["jax>=0.10"], direct=True)
    publish(index, "flax", "1.0", requires=["jax"])
    publish(index, "zoo", "1.0", requires=["flax"])
    for name in ("optax", "plots", "mine"):
        publish(index, name, "9.0")
    before = {file: file.read_bytes() for file in theirs.rglob("*") if file.is_file()}
    notes = other_release.build(JAX, tmp_path / "build", quiet)
    assert notes == ["flax 1.0 stands in for your 2.0", "zoo 1.0 stands in for your 2.0"]
    found = versions(tmp_path / "build", "jax", "flax", "zoo", "optax", "plots", "private", "mine")
    assert found == ["0.8.0"] + ["1.0"] * 6
    assert before == {file: file.read_bytes() for file in theirs.rglob("*") if file.is_file()}


def test_any_package_can_be_at_another_release_and_jax_stays(theirs, index, tmp_path):
    install(theirs, "optax", "2.0", requires=["jax"])
    install(theirs, "flax", "2.0", requires=["optax>=2"])
    publish(index, "optax", "1.0", requires=["jax", "chex"])
    publish(index, "flax", "1.5", requires=["optax"])
    publish(index, "chex", "3.0")
    publish(index, "jax", "0.11.0")
    notes = other_release.build(Release("optax", "1.0"), tmp_path / "build", quiet)
    assert notes == ["flax 1.5 stands in for your 2.0"]
    assert versions(tmp_path / "build", "optax", "flax", "chex", "jax") == ["1.0", "1.5", "3.0", "0.10.0"]


def test_a_package_with_no_version_for_the_other_jax_is_named(theirs, index, tmp_path):
    publish_jax(index)
    install(theirs, "flax", requires=["jax>=0.10"])
    with pytest.raises(UnusableError, match="(?s)beside your other packages.*flax"):
        other_release.build(JAX, tmp_path / "build", quiet)


@pytest.mark.parametrize("way", ["PATH", "UV_PYTHON"])
def test_a_newer_python_is_found_in_uvs_own_ways(theirs, index, tmp_path, monkeypatch, way):
    # The user's Python is said to be older, so that the real one can play the newer.
    for module in (mirror, other_release):
        monkeypatch.setattr(module, "OWN_PYTHON", (3, MINOR - 1))
    publish_jax(index)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python3").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    monkeypatch.setenv(way, str(tmp_path / "bin") if way == "PATH" else sys.executable)
    notes = other_release.build(JAX, tmp_path / "build", quiet)
    assert notes == [f"Python 3.{MINOR} stands in for your 3.{MINOR - 1}"]
    assert versions(tmp_path / "build", "jax") == ["0.8.0"]


@pytest.mark.parametrize("named, cause", [("", "uv exited"), (sys.executable, "is none of those")])
def test_without_a_python_that_fits_the_error_says_which_and_how(
    theirs, index, tmp_path, monkeypatch, named, cause
):
    needed = f"3.{MINOR + 2}"
    publish_jax(index, MINOR + 2)
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    monkeypatch.setenv("UV_PYTHON", named)
    advice = f"needs Python {needed}, and .*PATH.*UV_PYTHON.*`uv python install {needed}`"
    with pytest.raises(UnusableError, match=f"{advice}.\n.*{cause}"):
        other_release.build(JAX, tmp_path / "build", quiet)
