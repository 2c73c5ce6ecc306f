import dataclasses
import importlib
import subprocess
import sys

import pytest

from param_decomp.parity.revisions.namespace import namespaces
from param_decomp.parity.revisions.releases import under_release
from tests.parity.pins.project import Project


@dataclasses.dataclass
class Repository(Project):
    def git(self, *words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgSign=false"]
        command = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, words)]
        return subprocess.check_output(command, cwd=self.root, text=True, stderr=subprocess.STDOUT)

    def commit(self):
        self.git("init")
        self.git("add", "--all")
        self.git("commit", "--message", "A commit")

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def today(self, module):
        importlib.invalidate_caches()
        return importlib.import_module(module)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A project that is the working folder, and whose modules are forgotten afterwards."""
    made = Repository(tmp_path / "project")
    monkeypatch.chdir(made.root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    for folder in (made.root, made.root / "src"):
        monkeypatch.syspath_prepend(folder)
    yield made
    namespaces.clear()
    under_release.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(getattr(module, "__dict__", {}).get("__spec__")):
            del sys.modules[name]
