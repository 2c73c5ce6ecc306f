"""`frozen`: a pin checked from its file alone."""

import dataclasses
import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from tests.parity.findings import fails_at

X = np.linspace(0.5, 2, 6, dtype="float32")
exact = {"rtol": 0, "atol": 0}


@dataclasses.dataclass
class Old:
    layers: tuple
    eps: float


def frozen_with(bench, *args, **options):
    bench.write(lambda: parity.Case(lambda *_: X, *args, **exact, **options))
    return parity.frozen(bench.file)


def test_classes_come_back_as_dicts_and_sequences_as_lists(bench):
    seen = []
    old = Old(({"w": 1, "b": None}, {}), 1e-5)
    frozen_with(bench, old, {0: "a", 1: "b"}, ()).check(lambda *args: seen.append(args) or X)
    assert seen == [({"layers": [{"w": 1, "b": None}, {}], "eps": 1e-5}, {0: "a", 1: "b"}, [])]
    assert list(seen[0][0]["layers"][0]) == ["w", "b"]


def test_python_values_and_dtypes_come_back_from_the_file(bench):
    given = [True, 2**80, -0.0, math.inf, 1 - 2j, "é", b"\0", None, jnp.bfloat16, np.dtype("int8")]
    seen = []
    frozen_with(bench, *given, math.nan).check(lambda *args: seen.extend(args) or X)
    assert seen[:-1] == given and math.isnan(seen[-1])
    assert [type(value) for value in seen[:7]] == [type(value) for value in given[:7]]


@pytest.mark.parametrize(
    "value, use, called",
    [
        (jnp.tanh, lambda f: f(X), "tanh"),
        (object(), lambda config: config.eps, "object"),
        (enum.Enum("RegenOptions", ["FAST"]).FAST, lambda mode: mode == "fast", "RegenOptions.FAST"),
        ("/home/someone/weights", open, "absolute path"),
    ],
)
def test_what_a_file_cannot_hold_may_be_ignored_and_is_named_when_used(bench, value, use, called):
    pin = frozen_with(bench, value)
    assert pin.check(lambda _: X).ok
    with pytest.raises(parity.PinError, match=rf"used args\[0\] \({called}\), which a pin cannot store"):
        pin.check(use)
    assert b"someone" not in bench.file.read_bytes()


def test_it_is_judged_by_the_stored_noise_and_gradients(bench):
    bench.write(lambda: parity.Case(lambda p: p["w"] ** 2, {"w": jnp.asarray(X)}, grad=True))
    pin = parity.frozen(bench.file)
    assert pin.check(lambda p: p["w"] * p["w"]).ok
    with fails_at("gradient"):
        pin.check(lambda p: p["w"] * jax.lax.stop_gradient(p["w"]))
    with pytest.raises(parity.Mismatch):
        pin.check(lambda p: p["w"] ** 2 * 1.00002)
    assert pin.check(lambda p: p["w"] ** 2 * 1.00002, rtol=1e-4).ok


def test_a_pin_without_inputs_cannot_be_frozen(bench):
    with pytest.raises(parity.PinError, match="store_inputs=False"):
        frozen_with(bench, X, store_inputs=False).check(lambda x: x)


def test_x64_is_named_here_too(bench):
    pin = frozen_with(bench, X)
    with jax.enable_x64(True), pytest.raises(parity.PinError, match="jax_enable_x64"):
        pin.check(lambda x: x)


def test_a_relative_path_is_found_from_a_subfolder(bench, project, monkeypatch):
    frozen_with(bench, X)
    monkeypatch.chdir(project.root / "pins")
    assert parity.frozen("pins/module/case.npz").check(lambda x: x).ok
    with pytest.raises(parity.PinError, match="absent.npz: there is no such file"):
        parity.frozen("absent.npz").check(lambda x: x)
