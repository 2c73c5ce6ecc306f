"""A build counts only while it is complete and up to date."""

import sys

import pytest

from param_decomp.parity.processes.packages import Release
from param_decomp.parity.profiles import table as profiles
from param_decomp.parity.profiles.setup import builds, other_release

from .packages import install, quiet

PROFILE = profiles.release_profile(Release("jax", "0.8.0"))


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

    monkeypatch.setattr(other_release, "build", build)
    return folders


def test_a_build_is_made_once_and_then_joins_all(project, built):
    assert "not set up" in builds.problem(PROFILE)
    builds.set_up(PROFILE, quiet)
    builds.set_up(PROFILE, quiet)
    assert len(built) == 1 and builds.problem(PROFILE) is None and builds.cached_versions() == [PROFILE]
    assert builds.differences_from_user(PROFILE) == ["flax 1 stands in for your 2"]


@pytest.mark.parametrize("stamp", [None, "", '{"packages": [', '{"packages": []}'])
def test_an_interrupted_set_up_is_never_taken_for_a_whole_one(built, stamp):
    builds.set_up(PROFILE, quiet)
    file = built[0] / "complete.json"
    file.write_text(stamp) if stamp is not None else file.unlink()
    assert "did not finish" in builds.problem(PROFILE)
    builds.set_up(PROFILE, quiet)
    assert len(built) == 2 and builds.problem(PROFILE) is None


def test_a_build_is_out_of_date_once_a_package_or_a_reinstalled_project_changes(theirs, built):
    install(theirs, "mine", files={"mine.py": "old"}, direct=True)
    builds.set_up(PROFILE, quiet)
    install(theirs, "mine", files={"mine.py": "new"}, direct=True)
    install(theirs, "optax")
    assert "changed since it was set up (mine, optax)" in builds.problem(PROFILE)


def test_a_version_that_cannot_be_built_is_status_2_and_leaves_nothing(project, theirs, unprobed):
    result, runs = project.check("--profile", PROFILE.name)
    assert result.exit_code == 2 and "Cannot find jax==0.8.0" in runs[PROFILE.name]["problem"]
    assert not builds.folder_of(PROFILE).exists()
