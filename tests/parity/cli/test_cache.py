"""A cache folder that cannot be used gives an error that names the cause."""

import errno
import os
from pathlib import Path

import jax.numpy as jnp
import pytest
from click.testing import CliRunner

from param_decomp import parity
from param_decomp.parity.cli.main import main
from param_decomp.parity.errors import UnusableError


def cache(*words):
    result = CliRunner().invoke(main, ["cache", *words], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    file = tmp_path / f"{'a' * 64}.npz"
    file.write_bytes(b"measured")
    return file


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_read_only_cache_cannot_be_cleared(entry, monkeypatch, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "unlink", refuse)
    status, output = cache("--clear")
    assert status == 2
    assert f"Cannot clear the cache in {entry.parent}: {os.strerror(code)}." in output


def test_an_entry_that_is_gone_by_the_time_it_is_read_is_not_counted(entry):
    entry.with_stem("b" * 64).symlink_to("gone")
    status, output = cache()
    assert status == 0
    assert "1 measurement," in output


def test_an_unknown_home_folder_is_named_by_the_command_and_by_a_check(monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", "~nobody_here/x")
    status, output = cache()
    assert status == 2
    assert "no home folder for '~nobody_here'" in output
    with pytest.raises(UnusableError, match="PARITY_CACHE is '~nobody_here/x'"):
        parity.measure(jnp.exp, jnp.ones(3))
