"""Format 1 is frozen: every later version must open these committed files. Never regenerate them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files.description import describe_pin
from param_decomp.parity.files.pin_format import read_pin
from tests.parity.findings import fails_at

STORED = Path(__file__).with_name("format_1.npz")
SUMMARISED = Path(__file__).with_name("format_1_summarised.npz")
W = (np.arange(12, dtype="float32").reshape(4, 3) - 5) / 7


def reference(params, x, key, config, activation):
    y = jnp.tanh(x @ params["w"]) * params["scale"] + config["eps"]
    return {"y": y, "top": y.argmax(-1), "half": params["half"] * 2, "key": key, "kind": config["kind"]}


def case(w=W, **options):
    """Every kind of entry that format 1 has, as it was given when the files were written."""
    w = jnp.asarray(w)
    params = {"w": w, "tied": w, "scale": jnp.asarray(0.3), "half": W[0].astype(ml_dtypes.bfloat16)}
    config = {"eps": 1e-3, "kind": "é", "odd": (None, np.inf, 1j, b"\0", jnp.float16, np.int8(3), range(2))}
    return parity.Case(
        reference, params, W.T[:2] / 3, jax.random.key(7), config, jnp.tanh, grad=True, **options
    )


def test_its_inputs_come_back():
    seen = []
    assert parity.frozen(STORED).check(lambda *args: seen.append(args) or reference(*args)).ok
    params, x, key, config, activation = seen[0]
    assert parity.compare((params, x, key), case().args[:3], rtol=0, atol=0).ok
    assert params["w"] is params["tied"] and params["scale"].weak_type
    assert config["odd"][:6] == [None, np.inf, 1j, b"\0", np.dtype("float16"), 3]
    assert repr(activation) == "<tanh, not stored>"


@pytest.mark.parametrize(
    "wrong, leaf",
    [
        (lambda w: w * 1.00003, "output"),  # Inside the fixed tolerance.
        (lambda w: w + (w - jax.lax.stop_gradient(w)) * 0.001, "gradient"),
    ],
)
def test_its_noise_and_gradients_still_judge(wrong, leaf):
    with fails_at(leaf):
        parity.frozen(STORED).check(
            lambda params, *rest: reference(params | {"w": wrong(params["w"])}, *rest)
        )


@pytest.mark.parametrize(
    "w, status", [(W, "current"), (W * np.float32(1 + 2**-23), "current"), (W * np.float32(1.001), "moved")]
)
def test_its_summaries_still_tell_rounding_from_a_change(bench, w, status):
    bench.file.parent.mkdir(parents=True)
    bench.file.write_bytes(SUMMARISED.read_bytes())
    bench.define(lambda: case(w, store_inputs=False))
    assert bench.regen(check=True).status == status


@pytest.mark.parametrize("file", [STORED, SUMMARISED])
def test_it_can_be_loaded_and_shown(file):
    expected = np.tanh((W.T[:2] / 3).astype("float64") @ W) * 0.3 + 1e-3
    np.testing.assert_allclose(parity.load(file)["output['y']"], expected, rtol=1e-5)
    assert "gradient of args[0]['w']  float32[4, 3]" in describe_pin(read_pin(file))
