"""The emulated machine's set-up, with no network: where its Python comes from, and apt's private state."""

import subprocess

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.profiles import table as profiles
from param_decomp.parity.profiles.setup import emulation


class Archive:
    """Stands in for apt, with one version of Python."""

    def __init__(self, python):
        self.versions, self.unpacked = {"python3": python, f"python{python}": python}, []

    def update(self):
        return "no lists"

    def version(self, package):
        return self.versions.get(package)

    def unpack(self, packages, root):
        self.unpacked += packages


@pytest.fixture
def unpack_python(tmp_path, monkeypatch):
    """Chooses the guest's Python for a user who has 3.13."""

    def unpack(archive):
        monkeypatch.setattr(emulation, "OWN_PYTHON", (3, 13))
        monkeypatch.setattr(emulation, "_private_apt", lambda *args, foreign: archive)
        return emulation._unpack_python(emulation._ARCHITECTURES["arm64"], tmp_path, tmp_path / "apt")

    return unpack


@pytest.mark.parametrize("minor", [13, 11])
def test_apts_python_serves_if_it_is_the_users_version_or_uv_can_fetch_none(unpack_python, tmp_path, minor):
    archive = Archive(f"3.{minor}")
    assert unpack_python(archive) == ((3, minor), tmp_path / f"root/usr/bin/python3.{minor}")
    assert f"python3.{minor}" in archive.unpacked


def test_uv_fetches_the_users_version_where_apt_has_another(unpack_python, tmp_path, monkeypatch):
    interpreter = tmp_path / "python/cpython/bin/python3.13"

    def uv(*arguments):
        assert arguments[-2:] == (tmp_path / "python", "cpython-3.13-linux-aarch64-gnu")
        interpreter.parent.mkdir(parents=True)
        interpreter.touch()

    monkeypatch.setattr(emulation, "uv", uv)
    assert unpack_python(Archive("3.11")) == ((3, 13), interpreter)


@pytest.mark.parametrize(
    "python, message", [("3.10", "apt has only 3.10, and uv cannot fetch"), (None, "no Python for arm64")]
)
def test_a_guest_without_a_usable_python_is_refused(unpack_python, python, message):
    with pytest.raises(UnusableError, match=message):
        unpack_python(Archive(python))


def test_emulation_elsewhere_says_what_to_use_instead(project, theirs, monkeypatch):
    monkeypatch.setattr("platform.freedesktop_os_release", lambda: {"ID": "fedora"})
    result = project.parity("profiles", "--setup", profiles.built_in_profiles()[-1].name)
    assert result.exit_code == 2 and "docker run --platform" in result.output


@pytest.mark.skipif(emulation._family() is None, reason="needs apt")
def test_the_private_apt_runs_none_of_the_systems_hooks_and_keeps_to_its_folder(tmp_path, monkeypatch):
    (tmp_path / "system.conf").write_text('APT::Update::Post-Invoke { "rm the-systems-cache"; };')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "system.conf"))
    assert "the-systems-cache" in subprocess.check_output(["apt-config", "dump"], text=True)
    emulation._private_apt(tmp_path / "apt", "arm64", foreign=False)
    dump = subprocess.check_output(["apt-config", "-c", tmp_path / "apt" / "apt.conf", "dump"], text=True)
    assert "the-systems-cache" not in dump and f'Dir::State::lists "{tmp_path}' in dump
    assert [line for line in dump.splitlines() if "APT::Architectures::" in line] == [
        'APT::Architectures:: "arm64";'
    ]


@pytest.mark.parametrize(
    "address, architecture, twin",
    [
        ("http://de.archive.ubuntu.example/ubuntu/", "arm64", "http://ports.ubuntu.example/ubuntu-ports"),
        ("http://ports.ubuntu.example/ubuntu-ports", "amd64", "http://archive.ubuntu.example/ubuntu"),
        ("https://mirror.example/pub/ubuntu", "arm64", "https://mirror.example/pub/ubuntu-ports"),
    ],
)
def test_ubuntus_other_archive_follows_from_the_configured_one(address, architecture, twin):
    assert emulation._archive_for(address, architecture) == twin
