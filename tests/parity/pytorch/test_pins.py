"""A pin of a PyTorch reference is checked, and its failures located, where PyTorch is not installed."""

import sys
import zipfile

import numpy as np
import pytest

from param_decomp import parity

PROJECT = """
import jax.numpy as jnp
import numpy as np
import pytest
from param_decomp import parity

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(size=shape).astype("f4") for name, shape in [("0.weight", (8, 8)), ("0.bias", 8)]}
X = RNG.normal(size=(4, 8)).astype("f4")

def load_model():
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())
    model.load_state_dict({name: torch.tensor(x) for name, x in WEIGHTS.items()})
    return model

@parity.pin
def plain():
    return parity.Case(load_model(), X)

@parity.pin
def with_gradients():
    reference = lambda weights, x: parity.from_torch(load_model()).apply(weights, x)
    return parity.Case(reference, WEIGHTS, X, grad=True, store_inputs=False)

@parity.pin
def eager():
    program = parity.from_torch(load_model())
    return parity.Case(program.apply, program.weights, X, store_inputs=False)

def port(w, x, gain=1):
    y = x @ w["0.weight"].T + w["0.bias"]
    return y / (1 + jnp.exp(-gain * y))

def test_right():
    plain.check(lambda x: port(WEIGHTS, jnp.asarray(x)))
    with_gradients.check(port)

def test_line():
    for pin in (plain, parity.frozen("pins/test_port/plain.npz")):
        with pytest.raises(parity.Mismatch, match=r"(?s)-1.01 at test_port.py:.*gain . y.*there: 1 at"):
            pin.check(lambda x: port(WEIGHTS, jnp.asarray(x), gain=1.01))

def test_weight():
    with pytest.raises(parity.Mismatch, match="the weight 0.weight is used transposed"):
        plain.check(lambda x: port(WEIGHTS | {"0.weight": WEIGHTS["0.weight"].T}, jnp.asarray(x)))

def test_a_generator_that_needs_pytorch():
    with pytest.raises(parity.PinError, match="it imports torch. Import and load the PyTorch model inside"):
        eager.check(port)
"""


@pytest.mark.slow
def test_a_pin_is_written_and_audited_with_pytorch_and_checked_without(pytester):
    pytester.makepyprojecttoml("")
    pytester.makepyfile(test_port=PROJECT)
    command = sys.executable, "-m", "param_decomp.parity"
    assert pytester.run(*command, "regen").ret == 0
    pytester.run(*command, "audit", "plain").stdout.fnmatch_lines(["*seen*linear.py:*by 1e-0*"])

    weight = np.random.default_rng(0).normal(size=72).astype("f4")
    for file in pytester.path.glob("pins/*/*.npz"):
        with zipfile.ZipFile(file) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert str(pytester.path).encode() not in content and b"site-packages" not in content
        assert not any(x.tobytes() in content or x.astype("f8").tobytes() in content for x in weight)
    assert parity.load(pytester.path / "pins/test_port/plain.npz")

    pytester.makeconftest("import sys; sys.modules['torch'] = None")
    pytester.runpytest_subprocess().assert_outcomes(passed=4)
