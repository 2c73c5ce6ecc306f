import pytest

from .project import Bench, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
