"""`at` with a git revision: all of the old code runs, none of today's, and nothing is left changed."""

import pickle
import sys

import jax
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind

from .conftest import Repository

X = np.linspace(0.5, 2, 6, dtype="float32")
SCALE = "def scale(x):\n    return x * 2.5\n"


def test_a_slip_is_put_at_its_line_beside_the_revisions(repository):
    repository.write("src/lm/__init__.py", "")
    repository.write("src/lm/layers.py", SCALE)
    repository.module("src/lm/train.py", "from .layers import scale\nloss = lambda x: jnp.sin(scale(x))\n")
    repository.commit()
    repository.edit("src/lm/layers.py", "2.5", "2.501")
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(repository.today("lm.train").loss, parity.at("HEAD", "lm.train:loss"), X)
    for part in (" src/lm/layers.py:2", "return x * 2.501\n", "HEAD:src/lm/layers.py:2", "return x * 2.5\n"):
        assert part in str(caught.value)
    assert Kind.REVISION_UNCHANGED not in caught.value.report.kinds


def test_a_check_against_the_same_files_says_so(repository):
    repository.write("lm.py", SCALE)
    repository.commit()
    report = parity.assert_parity(repository.today("lm").scale, parity.at("HEAD", "lm:scale"), X, grad=True)
    assert Kind.REVISION_UNCHANGED in report.kinds and report.weakened
    assert not parity.assert_parity(lambda x: x * 2 + x / 2, parity.at("HEAD", "lm:scale"), X).weakened


IMPORTS = {
    "at the top": "from lm.layers import scale as f",
    "in the function": "def f(x):\n    import lm.layers\n    return lm.layers.scale(x)",
    "by name": "import importlib\nf = lambda x: importlib.import_module('lm.layers').scale(x)",
    "in a backward rule": """
        import jax
        def backward(_, g):
            from .layers import scale
            return (scale(g),)
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), backward)
    """,
    "along an added path": """
        import os, sys
        sys.path.insert(0, os.path.dirname(__file__))
        def f(x):
            import layers
            return layers.scale(x)
    """,
}


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("way", IMPORTS)
def test_its_imports_come_from_the_revision_and_leave_no_trace(repository, way, is_imported):
    repository.write("lm/layers.py", SCALE)  # It has no __init__.py, which makes it a namespace package.
    repository.write("lm/train.py", IMPORTS[way])
    repository.commit()
    repository.edit("lm/layers.py", "2.5", "7.0")
    if is_imported:
        repository.today("lm.layers")

    def state():
        ours = {name: x for name, x in sys.modules.items() if name.startswith(("lm", "layers"))}
        return ours, list(sys.path), list(sys.meta_path)

    before = state()
    assert jax.grad(parity.at("HEAD", "lm.train:f"))(1.0) == 2.5
    assert state() == before
    assert jax.grad(repository.today("lm.train").f)(1.0) == 7


def test_revisions_do_not_mix_and_each_finds_its_own_layout_and_data(repository):
    reader = "import pathlib\nfactor = lambda: pathlib.Path(__file__).with_name('factor.txt').read_text()\n"
    repository.write("lm/__init__.py", reader)
    repository.write("lm/factor.txt", "first")
    repository.write(".gitattributes", "*.txt export-ignore")
    repository.commit()
    (repository.root / "src").mkdir()
    repository.git("mv", "lm", "src/lm")
    repository.write("src/lm/factor.txt", "second")
    repository.commit()
    repository.git("rm", "-r", "src")
    first, second = parity.at("HEAD~1", "lm:factor"), parity.at("HEAD", "lm:factor")
    assert [first(), second(), pickle.loads(pickle.dumps(first))()] == ["first", "second", "first"]


def test_a_project_that_is_imported_from_an_installed_copy_is_still_the_revisions(repository, monkeypatch):
    repository.write("src/lm.py", SCALE)
    repository.write("numpy/log.txt", "A folder that only has the name of a package.")
    repository.edit("src/lm.py", "def", "import numpy\ndef")
    repository.commit()
    installed = repository.write(".venv/site-packages/lm.py", SCALE.replace("2.5", "7.0"))
    monkeypatch.syspath_prepend(installed.parent)
    assert (repository.today("lm").scale(1), parity.at("HEAD", "lm:scale")(1)) == (7, 2.5)


def test_a_submodule_is_at_the_commit_that_the_revision_records(repository, tmp_path):
    vendored = Repository(tmp_path / "vendored")
    vendored.write("layers.py", SCALE)
    vendored.commit()
    repository.git("init")
    repository.git("submodule", "add", vendored.root, "vendored")
    repository.commit()
    repository.edit("vendored/layers.py", "2.5", "7.0")
    assert parity.at("HEAD", "vendored.layers:scale")(1) == 2.5


def test_neither_the_working_tree_nor_the_index_is_touched(repository, monkeypatch):
    repository.write("lm.py", SCALE)
    repository.commit()
    repository.git("config", "core.splitIndex", "true")
    repository.edit("lm.py", "2.5", "7.0")
    repository.git("add", "lm.py")
    repository.write(".git/hooks/post-index-change", "#!/bin/sh\ntouch ran").chmod(0o755)
    monkeypatch.setenv("GIT_INDEX_FILE", str(repository.root / ".git/index"))  # As under a commit's hook.
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    files = lambda: {
        x: (x.read_bytes(), x.stat().st_mtime_ns) for x in repository.root.rglob("*") if x.is_file()
    }
    before = files()
    assert parity.at("HEAD", "lm:scale")(1) == 2.5
    assert files() == before


@pytest.mark.parametrize(
    "revision, name, message",
    [
        ("mian", "lm:scale", "git knows no revision 'mian'"),
        ("--all", "lm:scale", "git knows no revision"),
        ("HEAD:lm.py", "lm:scale", "git knows no revision"),
        ("HEAD", "lm:scaled", "lm:scaled did not exist at HEAD.*Did you mean 'scale'"),
        ("HEAD", "new:scale", "The module new did not exist at HEAD"),
        ("HEAD", "needy:scale", "The module new did not exist at HEAD, and needy imports it"),
        ("HEAD", "optax:adam", "HEAD has no version of its own of the module optax"),
        ("HEAD", "lm:SIZE", "is a int at HEAD, and cannot be called"),
        ("optax>=0.2", "lm:scale", "Write an exact version"),
    ],
)
def test_what_is_not_there_is_named(repository, revision, name, message):
    repository.write("lm.py", f"{SCALE}SIZE = 3\n")
    repository.write("needy.py", "from new import scale")
    repository.commit()
    repository.write("new.py", SCALE)
    repository.edit("lm.py", "scale", "scaled")
    with pytest.raises(parity.RevisionError, match=message):
        parity.at(revision, name)


def test_a_repository_that_lacks_the_history_is_named(repository, tmp_path, monkeypatch):
    repository.write("lm.py", SCALE)
    with pytest.raises(TypeError, match="package.module:function"):
        parity.at("HEAD", "lm.scale")
    with pytest.raises(parity.RevisionError, match="needs a git repository"):
        parity.at("HEAD", "lm:scale")
    repository.git("init")
    with pytest.raises(parity.RevisionError, match="no commit yet"):
        parity.at("HEAD", "lm:scale")
    repository.commit()
    repository.edit("lm.py", "2.5", "7.0")
    repository.commit()
    repository.git("clone", "--depth=1", repository.root.as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    assert parity.at("HEAD", "lm:scale")(1) == 7
    with pytest.raises(parity.RevisionError, match="shallow clone.*fetch-depth: 0"):
        parity.at("HEAD~1", "lm:scale")


def test_the_framework_is_todays_even_where_the_revision_holds_one(repository):
    repository.write("param_decomp/__init__.py", "")
    repository.write("param_decomp/parity.py", "raise AssertionError")
    repository.write("lm.py", "from param_decomp import parity\nframework = lambda: parity")
    repository.commit()
    assert parity.at("HEAD", "lm:framework")() is parity


@pytest.mark.sweep
def test_four_workers_share_a_revision(repository, pytester, monkeypatch):
    repository.write("lm.py", SCALE)
    repository.commit()
    repository.edit("lm.py", "x * 2.5", "x * 2 + x / 2")
    test = """
        import lm
        old = parity.at("HEAD", "lm:scale")
        @pytest.mark.parametrize("size", range(1, 9))
        def test_it(size):
            parity.assert_parity(lm.scale, old, jnp.linspace(1, 2, size))
            with pytest.raises(parity.Mismatch, match="HEAD:lm.py:2"):
                parity.assert_parity(lambda x: x * 2.51, old, jnp.linspace(1, 2, size))
    """
    repository.module("test_it.py", test)
    monkeypatch.chdir(repository.root)
    pytester.runpytest_subprocess("-n4").assert_outcomes(passed=8)
