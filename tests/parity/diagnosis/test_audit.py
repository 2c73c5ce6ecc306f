import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.checks.audit import audit
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.errors import UnusableError

RNG = np.random.default_rng(0)
X, W, BIAS = (RNG.standard_normal(shape).astype(np.float32) for shape in ((4, 8), (8, 8), 8))


def rare(x):
    return jnp.sin(x) * 3


def model(x, w, bias, mask, threshold):
    hidden = jnp.tanh(x) * 1.5
    x = x + hidden @ w
    x = x + bias
    x = x * mask
    x = jnp.where(mask > 0.25, x, -x)
    x = x + lax.cond(x.sum() > threshold, rare, jnp.cos, x)
    return jax.nn.log_softmax(x)


def audit_of(fn, *args, pinned=None):
    options = Options()
    return audit(Side(fn, args, options), standard_of(Side(pinned or fn, args, options)))


def audited(*args):
    planted = audit_of(model, *args)
    with parity.max_compiles(0):
        return {line.source.text: line for line in planted}


def test_lines_that_the_inputs_never_exercise_are_blind():
    lines = audited(X, 0 * W, 0 * BIAS, np.ones(8, np.float32), np.float32(1e9))
    assert lines["hidden = jnp.tanh(x) * 1.5"].smallest is None
    assert lines["return jnp.sin(x) * 3"].smallest is None
    assert lines["x = x + bias"].idle == ("a term is all zeros",)
    assert lines["x = x * mask"].idle == ("a factor is all ones",)
    assert lines["x = jnp.where(mask > 0.25, x, -x)"].idle == ("one branch of a where is never taken",)
    assert not lines["return jax.nn.log_softmax(x)"].is_blind


def test_better_inputs_leave_no_line_blind_and_show_small_faults():
    lines = audited(X, W, BIAS, np.linspace(0.1, 0.9, 8, dtype=np.float32), np.float32(-1e9))
    assert [text for text, line in lines.items() if line.is_blind and "lax.cond" not in text] == []
    assert lines["hidden = jnp.tanh(x) * 1.5"].smallest.endswith(("by 1e-05", "by 0.0001"))


def test_a_reference_that_already_fails_or_cannot_be_traced_is_not_audited():
    with pytest.raises(UnusableError, match="no fault planted"):
        audit_of(rare, X, pinned=jnp.sin)
    with pytest.raises(UnusableError, match="cannot trace"):
        audit_of(np.sin, X, pinned=jnp.sin)


def test_the_maximum_that_softmax_subtracts_is_not_taken_for_an_idle_term():
    def attend(x):
        return jax.nn.softmax(x).astype(jnp.bfloat16)

    [line] = audit_of(attend, X)
    assert not line.is_blind


def windowed(x, width, limit):
    distance = jnp.arange(4)[:, None] - jnp.arange(4)
    near = distance < width
    unused = distance * 3
    x = jnp.clip(x, -limit, limit)
    return (near & (unused != 100)) @ x


def test_masks_integers_and_clips_that_the_inputs_never_exercise_are_blind():
    def blind(width, limit):
        lines = audit_of(lambda x: windowed(x, width, limit), X)
        return {line.source.text: line.idle for line in lines if line.is_blind}

    assert blind(2, 0.5) == {"unused = distance * 3": ()}
    lines = blind(128, 30.0)
    assert "an axis of 129 in place of 4" in lines["near = distance < width"][0]
    assert "never clips" in lines["x = jnp.clip(x, -limit, limit)"][0]


def test_a_layer_of_a_library_is_audited_by_its_own_lines():
    from flax import linen

    layer = lambda params, x: linen.Dense(8).apply({"params": params}, x)
    [line] = [line for line in audit_of(layer, {"kernel": W, "bias": 0 * BIAS}, X) if line.is_blind]
    assert "flax" in line.source.file and line.idle == ("a term is all zeros",)
