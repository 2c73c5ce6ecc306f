"""Measurements are kept between runs, and no entry can change a verdict."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

from param_decomp import parity
from param_decomp.parity.cli.main import main

X = jnp.linspace(0.5, 2, 64)


def reference(x, factor=1.5):
    return {"b": jnp.exp(x * factor), "a": x.sum()}


class Kept:
    def __init__(self, folder):
        self.folder = folder / "cache"

    def files(self):
        return sorted(self.folder.glob("*.npz"))

    def versions(self):
        """An entry is written as a new file, which then takes the old one's name."""
        return {(file.name, file.stat().st_ino) for file in self.files()}

    def misses(self, function=reference, x=X):
        """Whether a check had to measure, and so wrote an entry."""
        before = self.versions()
        assert parity.assert_parity(function, function, x)
        return bool(self.versions() - before)

    def set(self, text):
        (self.folder.parent / "pyproject.toml").write_text(f"[tool.parity]\n{text}")


@pytest.fixture
def kept(tmp_path, monkeypatch):
    kept = Kept(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARITY_CACHE", str(kept.folder))
    return kept


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_second_check_measures_nothing_and_says_the_same(kept, dtype, without_diagnosis):
    def texts():
        with pytest.raises(parity.Mismatch) as caught:
            parity.assert_parity(lambda x: reference(x, 1.75), reference, X.astype(dtype))
        close = lambda x: reference(x) | {"b": jnp.exp(x + x / 2)}
        return str(caught.value), str(parity.assert_parity(close, reference, X.astype(dtype)))

    first, entries = texts(), kept.versions()
    assert entries and texts() == first and kept.versions() == entries


def test_whatever_goes_into_a_measurement_is_in_its_key(kept, monkeypatch):
    table = np.ones(64, np.float32)
    closing = lambda x: x * jnp.array(table.copy())
    assert [kept.misses(), kept.misses(), kept.misses(closing), kept.misses(closing)] == [True, False] * 2
    table[7] = 1.1
    assert kept.misses(closing)
    assert kept.misses(x=X.at[3].add(1e-6))
    assert kept.misses(lambda x: reference(x, 1.5000001))
    assert kept.misses(lambda x: {"c": reference(x)})
    kept.set("measure_megabytes = 1")
    assert kept.misses()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX")
    assert kept.misses()


@pytest.mark.slow
def test_an_entry_does_not_outlive_an_edit_of_the_framework(kept, tmp_path):
    shutil.copytree(Path(parity.__file__).parents[1], tmp_path / "param_decomp")
    program = "import jax.numpy as jnp; from param_decomp import parity; parity.measure(jnp.exp, jnp.ones(3))"
    for count in (1, 2):
        subprocess.run([sys.executable, "-c", program], check=True)
        assert len(kept.files()) == count
        with open("param_decomp/parity/engine/rules/table.py", "a") as file:
            file.write("# An edit.\n")


def test_a_device_has_entries_of_its_own(kept, monkeypatch):
    function = lambda x: jnp.tanh(x)
    parity.measure(function, X)
    monkeypatch.setenv("PARITY_DEVICE", "tpu-v5e")
    assert kept.misses(function) and not kept.misses(function)


def test_code_that_we_cannot_see_is_never_kept(kept):
    assert not kept.misses(lambda x: jax.pure_callback(np.exp, jax.typeof(x), x)) and not kept.files()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: b"",
        lambda content, other: content[: len(content) // 2],
        lambda content, other: content[:-400] + bytes([content[-400] ^ 1]) + content[-399:],
        lambda content, other: other,
    ],
    ids=["empty", "half written", "one bit", "another entry"],
)
def test_a_damaged_entry_is_measured_anew(kept, damage):
    kept.misses(x=X * 100 / 99)
    (other,) = kept.files()
    kept.misses()
    (file,) = set(kept.files()) - {other}
    whole = file.read_bytes()
    file.write_bytes(damage(whole, other.read_bytes()))
    assert kept.misses() and file.read_bytes() == whole


def test_the_entries_used_longest_ago_make_room(kept):
    kept.set("cache_megabytes = 0.012")
    for number in range(12):
        kept.misses(x=X + number)
    assert 0 < sum(file.stat().st_size for file in kept.files()) <= 12_000
    assert not kept.misses(x=X + 11) and kept.misses(x=X)


def test_it_can_be_turned_off_or_be_unwritable(kept, monkeypatch):
    kept.set("cache_megabytes = 0")
    assert not kept.misses() and not kept.files()
    kept.set("")
    kept.folder.write_text("a file is in the way")
    assert not kept.misses() and kept.folder.is_file()
    monkeypatch.setenv("PARITY_CACHE", "off")
    assert "is off" in CliRunner().invoke(main, ["cache"]).output


def test_the_command_counts_and_clears_only_entries(kept):
    kept.misses()
    (kept.folder / "weights.npz").write_text("the user's")
    assert "1 measurement, 0.0 MB of at most 1000 MB" in CliRunner().invoke(main, ["cache"]).output
    assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert [file.name for file in kept.files()] == ["weights.npz"]
