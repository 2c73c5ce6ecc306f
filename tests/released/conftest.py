import sys

import pytest
from click.testing import CliRunner

from param_decomp.parity.cli.main import main


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working folder. Its modules are forgotten afterwards."""
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    known = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - known:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


@pytest.fixture
def command():
    """Runs `parity` in this process, requires an exit status, and gives the output."""

    def run(*words, status):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run
