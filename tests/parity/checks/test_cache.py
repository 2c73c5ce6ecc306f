"""Measurements are kept between runs, and no entry can change a verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

from param_decomp import parity
from param_decomp.parity.checks import cache, measure
from param_decomp.parity.cli.main import main
from param_decomp.parity.noise.estimate import estimate

X = jnp.linspace(0.5, 2, 64)


def reference(x, factor=1.5):
    return {"b": jnp.exp(x * factor), "a": x.sum()}


class Kept:
    def __init__(self, folder):
        self.folder, self.measured = folder / "cache", 0

    def files(self):
        return sorted(self.folder.glob("*.npz"))

    def misses(self, function=reference, x=X):
        """Whether a check had to measure."""
        before = self.measured
        assert parity.assert_parity(function, function, x)
        return self.measured > before

    def set(self, text):
        (self.folder.parent / "pyproject.toml").write_text(f"[tool.parity]\n{text}")


@pytest.fixture
def kept(tmp_path, monkeypatch):
    kept = Kept(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARITY_CACHE", str(kept.folder))

    def counted(sampler):
        kept.measured += 1
        return estimate(sampler)

    monkeypatch.setattr(measure, "estimate", counted)
    return kept


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_second_check_measures_nothing_and_says_the_same(kept, dtype, without_diagnosis):
    def texts():
        with pytest.raises(parity.Mismatch) as caught:
            parity.assert_parity(lambda x: reference(x, 1.75), reference, X.astype(dtype))
        close = lambda x: reference(x) | {"b": jnp.exp(x + x / 2)}
        return str(caught.value), str(parity.assert_parity(close, reference, X.astype(dtype)))

    first, count = texts(), kept.measured
    assert texts() == first and kept.measured == count > 0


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
    for name, value in (("describe", lambda: {"jax": "9"}), ("_source_digest", lambda: "edited")):
        monkeypatch.setattr(cache, name, value)
        assert kept.misses()


def test_a_device_has_entries_of_its_own(kept, monkeypatch):
    function = lambda x: jnp.tanh(x)
    parity.measure(function, X)
    monkeypatch.setenv("PARITY_DEVICE", "tpu-v5e")
    assert kept.misses(function) and not kept.misses(function)


def test_code_that_we_cannot_see_is_never_kept(kept):
    assert kept.misses(lambda x: jax.pure_callback(np.exp, jax.typeof(x), x)) and not kept.files()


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
    assert kept.misses() and kept.misses() and not kept.files()
    kept.set("")
    kept.folder.write_text("a file is in the way")
    assert kept.misses() and kept.misses()
    monkeypatch.setenv("PARITY_CACHE", "off")
    assert "is off" in CliRunner().invoke(main, ["cache"]).output


def test_the_command_counts_and_clears_only_entries(kept):
    kept.misses()
    (kept.folder / "weights.npz").write_text("the user's")
    assert "1 measurement, 0.0 MB of at most 1000 MB" in CliRunner().invoke(main, ["cache"]).output
    assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert [file.name for file in kept.files()] == ["weights.npz"]
