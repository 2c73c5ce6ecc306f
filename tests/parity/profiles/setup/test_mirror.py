"""The user's packages on another CPU: what is linked, what uv fetches, and what is left out."""

import subprocess
import sys

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.processes import packages
from param_decomp.parity.profiles.setup import mirror

from .packages import OWN_TAG, install, publish, quiet

ARM = mirror.WheelTarget(mirror.OWN_PYTHON, "aarch64")
ARM_TAG, HOST_TAG = f"{OWN_TAG}-manylinux2014_aarch64", f"{OWN_TAG}-manylinux2014_x86_64"


def test_the_mirror_has_the_users_packages_and_source_and_names_what_it_lacks(theirs, index, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "model.py").write_text("")
    (theirs / "by-hand.pth").write_text(f"{tmp_path / 'source'}\n")
    install(theirs, "private")
    for name in ("numpy", "same", "older", "unported", "jax_cuda12_plugin", "nvidia_cublas", "secret"):
        install(theirs, name, "2.0+cpu", files={f"{name}.so": "own"}, tag=HOST_TAG, direct=name == "secret")
        if name not in ("older", "unported"):
            publish(index, name, "2.0", ARM_TAG, files={f"{name}.so": "2.0"})
            publish(index, name, "3.0", ARM_TAG, files={f"{name}.so": "3.0"})
    publish(index, "older", "1.0", ARM_TAG, files={"older.so": "1.0"})
    publish(index, "unported", "2.0", HOST_TAG)
    site = tmp_path / "mirror" / "site"
    assert [note.split()[0] for note in mirror.fill(site, ARM, quiet)] == ["secret", "unported"]
    fetched = {file.name: file.read_text() for file in site.glob("*.so")}
    assert fetched == {"numpy.so": "2.0", "same.so": "2.0", "older.so": "1.0"}
    assert "older 1.0 stands in for your 2.0+cpu" in mirror.changes(site)
    program = "import site, sys; site.addsitedir(sys.argv[1]); import model, private, jax; print(jax.VERSION)"
    assert subprocess.check_output([sys.executable, "-ISc", program, site]) == b"0.10.0\n"


def test_a_mirror_without_jaxlib_is_an_error(theirs, tmp_path):
    install(theirs, "jaxlib", tag=HOST_TAG)
    with pytest.raises(UnusableError, match="Cannot fetch jaxlib==1.0 for Python 3"):
        mirror.fill(tmp_path / "mirror" / "site", ARM, quiet)


def test_wheels_are_chosen_for_the_targets_python_and_not_for_our_own(index, tmp_path):
    newer = (3, mirror.OWN_PYTHON[1] + 1)
    publish(index, "modern", tag=f"cp3{newer[1]}-none-any")
    with pytest.raises(UnusableError, match="modern"):
        mirror.fetch(["modern"], tmp_path / "site", mirror.WheelTarget(mirror.OWN_PYTHON))
    mirror.fetch(["modern"], tmp_path / "site", mirror.WheelTarget(newer))
    assert (tmp_path / "site" / "modern.py").exists()


def test_a_uv_without_its_program_is_named(monkeypatch):
    def find_uv_bin():
        raise FileNotFoundError

    monkeypatch.setattr(packages, "find_uv_bin", find_uv_bin)
    with pytest.raises(UnusableError, match="Install uv again"):
        packages.uv("--version")
