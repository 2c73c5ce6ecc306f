import json
import os

import pytest

from param_decomp.parity.processes import packages

from .packages import install


@pytest.fixture
def theirs(project, tmp_path, monkeypatch):
    """The user's site-packages."""
    install(tmp_path / "theirs", "jax", "0.10.0")
    monkeypatch.setattr(packages, "site_folders", lambda: [tmp_path / "theirs"])
    return tmp_path / "theirs"


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A folder of wheels, which is all that the real uv can reach."""
    folder = tmp_path / "index"
    folder.mkdir()
    closed = "no-index = true\noffline = true\npython-downloads = 'never'"
    (tmp_path / "uv.toml").write_text(f"{closed}\nfind-links = {json.dumps([str(folder)])}")
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(tmp_path / "uv-pythons"))
    return folder
