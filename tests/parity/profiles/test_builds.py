"""Built profiles, with no network: stamps, mirroring, finding a Python, and apt's private state."""

import subprocess
import sys
import zipfile

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.profiles import table as profiles
from param_decomp.parity.profiles.setup import builds, debian, installer, inventory, other_jax
from param_decomp.parity.profiles.setup import mirror as mirroring
from param_decomp.parity.profiles.setup.installer import Target

PROFILE = profiles.of_jax("0.8.0")
ARM = Target(inventory.OWN_PYTHON, "aarch64")


def quiet(step):
    pass


def install(site, name, version="1.0", files=None, tag="py3-none-any", direct=False, requires=()):
    files = files or {f"{name}.py": f"VERSION = {version!r}"}
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {line}\n" for line in requires)
    files |= {
        f"{info}/METADATA": f"Name: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Tag: {tag}",
    }
    files |= {f"{info}/direct_url.json": "{}"} if direct else {}
    files[f"{info}/RECORD"] = "".join(
        f"{path},{hash(files.get(path))},\n" for path in [*files, f"{info}/RECORD"]
    )
    for path, text in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


@pytest.fixture
def theirs(project, tmp_path, monkeypatch):
    """The user's site-packages."""
    install(tmp_path / "theirs", "jax", "0.10.0")
    monkeypatch.setattr(inventory, "site_folders", lambda: [tmp_path / "theirs"])
    return tmp_path / "theirs"


@pytest.fixture
def built(theirs, monkeypatch):
    """Stands in for the download, and lists the builds that were made."""
    folders = []

    def build(version, folder, say):
        assert not any(folder.iterdir())
        builds.python_of(PROFILE).parent.mkdir(parents=True)
        builds.python_of(PROFILE).symlink_to(sys.executable)
        folders.append(folder)
        return ["flax 1 stands in for your 2"]

    monkeypatch.setattr(other_jax, "build", build)
    return folders


def test_a_build_is_made_once_and_then_joins_all(project, built):
    assert "not set up" in builds.problem(PROFILE)
    builds.set_up(PROFILE, quiet)
    builds.set_up(PROFILE, quiet)
    assert len(built) == 1 and builds.problem(PROFILE) is None and builds.cached_versions() == [PROFILE]
    assert builds.departures(PROFILE) == ["flax 1 stands in for your 2"]


@pytest.mark.parametrize("stamp", [None, '{"packages": ['])
def test_an_interrupted_set_up_is_never_taken_for_a_whole_one(built, stamp):
    builds.set_up(PROFILE, quiet)
    file = built[0] / "complete.json"
    file.write_text(stamp) if stamp else file.unlink()
    assert "did not finish" in builds.problem(PROFILE)
    builds.set_up(PROFILE, quiet)
    assert len(built) == 2 and builds.problem(PROFILE) is None


def test_a_build_is_out_of_date_once_a_package_or_a_reinstalled_project_changes(theirs, built):
    install(theirs, "mine", files={"mine.py": "old"}, direct=True)
    builds.set_up(PROFILE, quiet)
    install(theirs, "mine", files={"mine.py": "new"}, direct=True)
    install(theirs, "optax")
    assert "changed since it was set up (mine, optax)" in builds.problem(PROFILE)


def test_a_version_that_cannot_be_built_is_status_2_and_leaves_nothing(
    project, theirs, unprobed, monkeypatch
):
    monkeypatch.setattr(installer, "choose", lambda packages: Index({}))
    result, runs = project.check("--profile", PROFILE.name)
    assert result.exit_code == 2 and "Cannot find jax==0.8.0" in runs[PROFILE.name]["problem"]
    assert not builds.folder_of(PROFILE).exists()


class Index:
    """An installer that has one version of each of a few wheels, for Pythons from `oldest` up."""

    def __init__(self, wheels, oldest=(3, 0)):
        self.wheels, self.oldest, self.asked = wheels, oldest, set()

    def fetch(self, requirements, folder, target, *options):
        wanted = [requirement.partition("==")[::2] for requirement in requirements]
        self.asked |= {name for name, _ in wanted}
        missing = [
            name
            for name, version in wanted
            if name not in self.wheels or version not in ("", self.wheels[name])
        ]
        if missing or target.python < self.oldest:
            raise UnusableError("no such wheel")
        for name, _ in wanted if not options else ():
            install(folder, name, self.wheels[name], {f"{name}.so": "fetched"})


def test_the_mirror_has_the_users_packages_and_source_and_names_what_it_lacks(theirs, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "model.py").write_text("")
    (theirs / "by-hand.pth").write_text(f"{tmp_path / 'source'}\n")
    install(theirs, "private")
    for name in ("numpy", "older", "unported", "jax_cuda12_plugin", "nvidia_cublas", "secret"):
        install(
            theirs, name, "2.0+cpu", {f"{name}.so": "native"}, "cp311-cp311-linux", direct=name == "secret"
        )
    index, site = Index({"numpy": "2.0", "older": "1.0", "secret": "2.0"}), tmp_path / "mirror" / "site"
    notes = mirroring.mirror(site, ARM, index, quiet)
    assert [note.split()[0] for note in notes] == ["secret", "unported"]
    assert index.asked == {"numpy", "older", "unported"}
    assert {file.name: file.read_text() for file in site.glob("*.so")} == {
        "numpy.so": "fetched",
        "older.so": "fetched",
    }
    assert "older 1.0 stands in for your 2.0+cpu" in mirroring.changes(site)
    program = "import site, sys; site.addsitedir(sys.argv[1]); import model, private, jax; print(jax.VERSION)"
    assert subprocess.check_output([sys.executable, "-ISc", program, site]) == b"0.10.0\n"


def test_a_mirror_without_jaxlib_is_an_error(theirs, tmp_path):
    install(theirs, "jaxlib", tag="cp311-cp311-linux")
    with pytest.raises(UnusableError, match="Cannot fetch jaxlib==1.0: no such wheel"):
        mirroring.mirror(tmp_path / "mirror" / "site", ARM, Index({}), quiet)


def test_only_what_needs_jax_may_move_with_it(theirs):
    install(theirs, "Flax", requires=["jax>=0.10"])
    install(theirs, "zoo", requires=["flax (>=1)"])
    install(theirs, "plots", requires=["jax; extra == 'jax'"])
    assert inventory.dependents("jax", inventory.packages()) == {"flax", "zoo"}


@pytest.mark.parametrize(
    "program, script",
    [
        ("python{}", 'echo "$0"'),
        ("micromamba", 'mkdir -p "$5/bin"; touch "$5/bin/python{}"'),
        ("uv", '[ "$2" = install ] && mkdir -p "$5/cpython/bin" && touch "$5/cpython/bin/python{}"'),
        (None, None),
    ],
)
def test_a_newer_python_is_found_or_fetched_or_asked_for(tmp_path, monkeypatch, program, script):
    needed = (3, inventory.OWN_PYTHON[1] + 2)
    name = inventory.dotted(needed)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    choose = lambda: other_jax._choose_python(["jax==9"], Index({"jax": "9"}, needed), tmp_path, quiet)
    if program is None:
        with pytest.raises(
            UnusableError, match=f"needs python{name}, which is not on PATH.*uv or micromamba"
        ):
            choose()
        return
    (tmp_path / program.format(name)).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script.format(name)}")
    (tmp_path / program.format(name)).chmod(0o755)
    version, interpreter = choose()
    assert version == needed and interpreter.is_relative_to(tmp_path) and interpreter.name == f"python{name}"


def test_pip_fetches_for_the_targets_python_and_not_for_its_own(tmp_path, monkeypatch):
    major, minor = inventory.OWN_PYTHON
    with zipfile.ZipFile(tmp_path / "modern-1-py3-none-any.whl", "w") as wheel:
        needs = f"Requires-Python: >={major}.{minor + 1}"
        wheel.writestr("modern.py", "")
        wheel.writestr(
            "modern-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: modern\nVersion: 1\n{needs}"
        )
        wheel.writestr("modern-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("modern-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    pip = installer.Installer(None)
    with pytest.raises(UnusableError, match="requires a different Python"):
        pip.fetch(["modern"], tmp_path / "site", Target((major, minor)))
    pip.fetch(["modern"], tmp_path / "site", Target((major, minor + 1)))
    assert (tmp_path / "site" / "modern.py").exists()


def test_emulation_elsewhere_says_what_to_use_instead(project, theirs, monkeypatch):
    monkeypatch.setattr(debian, "family", lambda: None)
    result = project.parity("profiles", "--setup", profiles.built_in()[-1].name)
    assert result.exit_code == 2 and "docker run --platform" in result.output


@pytest.mark.skipif(debian.family() is None, reason="needs apt")
def test_the_private_apt_runs_none_of_the_systems_hooks_and_keeps_to_its_folder(tmp_path, monkeypatch):
    (tmp_path / "system.conf").write_text('APT::Update::Post-Invoke { "rm the-systems-cache"; };')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "system.conf"))
    assert "the-systems-cache" in subprocess.check_output(["apt-config", "dump"], text=True)
    debian.private_apt(tmp_path / "apt", "arm64", foreign=False)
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
    assert debian.twin_archive(address, architecture) == twin
