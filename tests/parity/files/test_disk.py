"""A write that fails, or is killed, loses nothing."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files import disk as files
from tests.parity.pins.project import text_of

X = np.linspace(0.5, 2, 6, dtype="float32")


@pytest.fixture
def moved(bench):
    """A pin that --accept will try to replace. After the test it must be as it was, and alone."""
    bench.write(lambda: parity.Case(lambda x: x, X, rtol=0, atol=0))
    before = bench.file.read_bytes()
    bench.define(lambda: parity.Case(lambda x: -x, X, rtol=0, atol=0))
    yield bench
    assert {file: file.read_bytes() for file in bench.file.parent.iterdir()} == {bench.file: before}


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    "owner, step, code",
    [(Path, "open", errno.EROFS), (os, "fsync", errno.ENOSPC), (Path, "replace", errno.EACCES)],
)
def test_a_read_only_folder_or_a_full_disk_is_named(moved, owner, step, code):
    real, fail = getattr(owner, step), failing(OSError(code, os.strerror(code)))
    with pytest.MonkeyPatch.context() as patch:
        is_read = lambda args: step == "open" and args[1:2] != ("xb",)
        patch.setattr(owner, step, lambda *args, **kwargs: (real if is_read(args) else fail)(*args, **kwargs))
        outcome = moved.regen(accept=True)
    assert outcome.status == "failed"
    assert f"case.npz: {os.strerror(code)}. Nothing was changed" in text_of(outcome)


def test_ctrl_c_during_a_write_ends_the_run(moved):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", failing(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            moved.regen(accept=True)


def write_in_a_child(file, first_line):
    code = f"""import os, pathlib, sys; from param_decomp.parity.files.disk import write_atomically
{first_line}
write_atomically(pathlib.Path(sys.argv[1]), bytes(100_000))"""
    return subprocess.run([sys.executable, "-B", "-c", code, file], capture_output=True, text=True)


def test_a_write_that_the_system_cuts_short_leaves_the_old_pin(moved):
    line = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    assert "Nothing was changed" in write_in_a_child(moved.file, line).stderr


def test_a_kill_leaves_the_old_pin_and_a_draft_that_a_later_run_removes(moved):
    killed = write_in_a_child(moved.file, "os.fsync = lambda _: os.kill(os.getpid(), 9)")
    assert killed.returncode == -signal.SIGKILL
    (draft,) = set(moved.file.parent.iterdir()) - {moved.file}
    for is_old in (False, True):
        if is_old:
            os.utime(draft, (0, 0))
        files._remove_abandoned_drafts.cache_clear()
        files.write_atomically(moved.file, moved.file.read_bytes())
        assert draft.exists() != is_old  # A young draft may be another writer's.
