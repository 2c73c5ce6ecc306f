"""`parity show`."""

import shutil

import jax
import numpy as np
import pytest

from tests.parity.pins.project import Project, generator


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    args = "{'w': jnp.array([0.3, 2.5]), '\\x1b[2J': 1e-5}, jnp.tanh"
    project.module("fixtures/m.py", generator("a", "lambda p, f: f(p['w'])", args), generator("b"))
    project.parity("regen", "m/a")
    return project


def test_it_gives_leaves_noise_and_provenance_by_name_or_by_any_file_name(project):
    ran = project.parity("show", "m/a", folder="fixtures")
    assert ran.status == 0 and "\x1b" not in ran.text
    for part in ("args[0]['w']  float32[2]  0.3 to 2.5", "1e-05", "<tanh, not stored>", "noise: "):
        assert part in ran.text
    assert f"jax: {jax.__version__}" in ran.text
    shutil.copy(project.root / "fixtures/pins/m/a.npz", project.root / "git-blob-XYZ")
    assert project.parity("show", "git-blob-XYZ").text == ran.text


def test_one_changed_bit_changes_one_line_as_git_needs(project):
    values = np.arange(5, dtype="float32")
    np.savez(project.root / "old.npz", x=values, y=values, text=["a", "b"], odd=[np.nan, 1j], none=[])
    values_after = np.where(values == 2, np.nextafter(values, 9), values)
    np.savez(project.root / "new.npz", x=values, y=values_after, text=["a", "b"], odd=[np.nan, 1j], none=[])
    old, new = (project.parity("show", name).text.splitlines() for name in ("old.npz", "new.npz"))
    assert [a.split()[0] for a, b in zip(old, new, strict=True) if a != b] == ["y"]


@pytest.mark.parametrize(
    "target, message",
    [("m/b", "`parity regen m/b`"), ("m/aa", "Did you mean 'm/a'"), ("gone.npz", "no such file")],
)
def test_what_cannot_be_shown_exits_with_2(project, target, message):
    ran = project.parity("show", target)
    assert ran.status == 2 and message in ran.text


def test_a_module_that_does_not_import_is_given_as_the_cause(project):
    project.module("fixtures/m.py", "1 / 0")
    assert "ZeroDivisionError" in project.parity("show", "m/a").text
