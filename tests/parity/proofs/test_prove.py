"""Pairs that are one function are proved, and pairs that differ on any input are not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.extend.core import Primitive
from jax.numpy.linalg import norm

from param_decomp import parity
from param_decomp.parity.programs.program import Origin
from param_decomp.parity.proofs.prove import LARGEST_CHANCE, prove
from tests.parity.engine.programs import program_of

f32 = np.float32
X = np.linspace(1, 2, 16, dtype=f32).reshape(4, 4)
# Each function names the arguments that it takes. The mask is full and the indices are in order.
ARGUMENTS = {"x": X, "y": X.T, "m": X > 0, "i": np.arange(4, dtype=np.int32), "key": jax.random.key(0)}
ABOVE_ONE = np.nextafter(f32(1), f32(2))
TRIANGLE = np.tri(4, dtype=bool)


def attempt(candidate, reference):
    args = [ARGUMENTS[name] for name in reference.__code__.co_varnames[: reference.__code__.co_argcount]]
    return prove(program_of(candidate, *args), program_of(reference, *args))


def online_softmax(x):
    top, total = jnp.full(4, -jnp.inf), jnp.zeros(4)
    for block in (x[:, :2], x[:, 2:]):
        higher = jnp.maximum(top, block.max(1))
        top, total = higher, total * jnp.exp(top - higher) + jnp.exp(block - higher[:, None]).sum(1)
    return jnp.exp(x - top[:, None]) / total[:, None]


def until(limit, step, x):
    return lax.while_loop(lambda x: x.sum() < limit, step, x)


def nested(x, inner_step):
    return until(99, lambda outer: until(50, lambda inner: inner_step(outer, inner), outer), x)


def through(dtype, x):
    return x.astype(dtype).astype(x.dtype)


SAME = {
    "distributed": (lambda x, y: (x + y) @ x, lambda x, y: x @ x + y @ x),
    "decimals": (lambda x: x * 0.1 * 0.3, lambda x: x * 3 / 100),
    "roots": (lambda x: x * 8**-0.5, lambda x: x / jnp.sqrt(8.0)),
    "constants from Python": (lambda x: x / (1 - 0.95**4), lambda x: x / (1 - jnp.float32(0.95) ** 4)),
    "online softmax": (online_softmax, lambda x: nn.softmax(x)),
    "logsumexp": (lambda x: x - nn.logsumexp(x, 1, keepdims=True), lambda x: nn.log_softmax(x)),
    "running logsumexp": (
        lambda x: lax.cumlogsumexp(nn.log_softmax(x), 0, reverse=True)[1],
        lambda x: nn.logsumexp(nn.log_softmax(x)[1:], 0),
    ),
    "product in log space": (
        lambda x, y: jnp.log(jnp.exp(x - x.max()) @ jnp.exp(y)) + x.max(),
        lambda x, y: nn.logsumexp(x[:, :, None] + y, 1),
    ),
    "exponential of a sum": (lambda x: jnp.exp(x.cumsum(0)), lambda x: jnp.exp(x).cumprod(0)),
    "tanh": (lambda x: 2 * nn.sigmoid(2 * x) - 1, lambda x: jnp.tanh(x)),
    "relu": (lambda x: jnp.where(x > 0, x, 0), lambda x: nn.relu(x)),
    "mask multiplies": (lambda x, m: x * m, lambda x, m: jnp.where(m, x, 0)),
    "mask is added": (
        lambda x, m: nn.softmax(x + jnp.where(m, 0, -jnp.inf)),
        lambda x, m: nn.softmax(jnp.where(m, x, -jnp.inf)),
    ),
    "known mask": (
        lambda x: jnp.exp(x) * TRIANGLE / (jnp.exp(x) * TRIANGLE).sum(1, keepdims=True),
        lambda x: nn.softmax(jnp.where(TRIANGLE, x, -jnp.inf)),
    ),
    "count": (lambda m: m.sum().astype(f32), lambda m: m.astype(f32).sum()),
    "clamped variance": (lambda x: jnp.maximum((x * x).mean() - x.mean() ** 2, 0), lambda x: x.var()),
    "gather first": (lambda x, y, i: x[i] @ y, lambda x, y, i: (x @ y)[i]),
    "gradient of a gather": (
        lambda x, i: jax.grad(lambda x: (x[i] * x).sum())(x),
        lambda x, i: x[i].at[i].add(x),
    ),
    "scan": (lambda x: lax.scan(lambda c, r: (c + r,) * 2, 0 * x[0], x)[1], lambda x: x.cumsum(0)),
    "cond": (
        lambda x, m: lax.cond(m[0, 0], lambda: x * 2, lambda: x * x),
        lambda x, m: x * jnp.where(m[0, 0], 2, x),
    ),
    "while": (lambda x: until(99, lambda x: x * (x + 1), x), lambda x: until(99, lambda x: x * x + x, x)),
    "sort": (lambda x, y: jnp.sort(x * (y + 1)), lambda x, y: jnp.sort(x + y * x)),
    "draws": (
        lambda x, key: 2 * (x + jax.random.normal(key, x.shape)),
        lambda x, key: 2 * x + 2 * jax.random.normal(key, x.shape),
    ),
    "factor under a root": (lambda x: jnp.sqrt(x / 0.19), lambda x: jnp.sqrt(x) / jnp.sqrt(0.19)),
    "product of norms": (
        lambda x, y: jnp.sqrt((x * x).sum() * (y * y).mean()),
        lambda x, y: norm(x) * norm(y) / 4,
    ),
    "root of an exponential": (lambda x: jnp.sqrt(jnp.exp(x)), lambda x: jnp.exp(x / 2)),
    "square of a norm": (lambda x: norm(x) ** 2, lambda x: (x * x).sum()),
    "modulus": (
        lambda x: abs(jnp.fft.fft(x)) ** 2,
        lambda x: jnp.fft.fft(x).real ** 2 + jnp.fft.fft(x).imag ** 2,
    ),
    "clipped norm": (
        lambda x: x * jnp.minimum(1, 2 / norm(x)),
        lambda x: jnp.where(norm(x) < 2, x, x / norm(x) * 2),
    ),
    "factor in a masked count": (lambda x, m: x / (3 * (x * m).sum()), lambda x, m: x / 3 / (x * m).sum()),
    "integers that wrap alike": (lambda i: (i + 1) * i, lambda i: i * i + i),
}

DIFFERENT = {
    "next float": (lambda x: x * ABOVE_ONE, lambda x: x * 1),
    "next to a decimal": (lambda x: x * np.nextafter(f32(0.1), f32(1)), lambda x: x * 0.1),
    "next to a root": (lambda x: x * np.nextafter(f32(2**0.5), f32(2)), lambda x: x * 2**0.5),
    "cancelling constants": (lambda x: (x * ABOVE_ONE - x) * 1e7, lambda x: x * 0),
    "cancelling in a constant": (lambda x: x * ((jnp.float32(ABOVE_ONE) - 1) * 1e7), lambda x: x * 1),
    "swallowed constant": (lambda x: x * (jnp.float32(1e8) + 1 - 1e8), lambda x: x * 1),
    "floor of a constant": (lambda x: x * jnp.floor(jnp.float32(3) - 1e-9), lambda x: x * 2),
    "tiny term": (lambda x: x + 1e-30, lambda x: x + 0),
    "closed-over table": (lambda x: x * np.where(TRIANGLE, X, X * ABOVE_ONE), lambda x: x * X),
    "unused mask": (lambda x, m: jnp.where(m, x, 0), lambda x, m: x + 0),
    "mask that cancels": (lambda x, m: jnp.where(m, x / m, 0), lambda x, m: x + 0),
    "finite fill": (
        lambda x, m: nn.softmax(jnp.where(m, x, -1e9)),
        lambda x, m: nn.softmax(jnp.where(m, x, -jnp.inf)),
    ),
    "zero times infinity": (lambda x, m: x + ~m * -jnp.inf, lambda x, m: jnp.where(m, x, -jnp.inf)),
    "minus infinity": (lambda x, m: jnp.where(m, x, -jnp.inf), lambda x, m: x + 0),
    "division by zero": (lambda x: x / (x - x), lambda x: x * 0),
    "unused indices": (lambda x, i: x[i], lambda x, i: x + 0),
    "indices out of range": (
        lambda x, i: jnp.take(x, i, 0, mode="clip"),
        lambda x, i: jnp.take(x, i, 0, mode="fill", fill_value=0),
    ),
    "repeated indices": (lambda x, i: (0 * x).at[i].set(x), lambda x, i: (0 * x).at[i].add(x)),
    "overflow in a comparison": (lambda i: i + 1 > i, lambda i: i - i + 1 > 0),
    "overflow before a cast": (lambda i: (i * i).astype(f32), lambda i: i.astype(f32) ** 2),
    "overflow of a count": (
        lambda m: (m.astype(jnp.int8) * 100).sum(dtype=jnp.int8).astype(f32),
        lambda m: (m.astype(f32) * 100).sum(),
    ),
    "integer division": (lambda i: lax.div(i, 2) * 2, lambda i: i + 0),
    "narrow integers": (lambda i: through(jnp.int8, i), lambda i: i + 0),
    "integers through floats": (lambda i: through(f32, i), lambda i: i + 0),
    "truncation": (lambda x: through(jnp.int32, x), lambda x: x + 0),
    "rounding cast": (lambda x: through(jnp.bfloat16, x), lambda x: x + 0),
    "another rounding cast": (lambda x: through(jnp.bfloat16, x), lambda x: through(jnp.float16, x)),
    "rounded constant": (lambda x: x * through(jnp.bfloat16, jnp.float32(0.1)), lambda x: x * 0.1),
    "rounding product": (lambda x: jnp.dot(x, x, precision="BF16_BF16_F32"), lambda x: x @ x),
    "tie": (lambda x, y: x > y, lambda x, y: x >= y),
    "tie of an argmax": (lambda x: 3 - x[::-1].argmax(0), lambda x: x.argmax(0)),
    "sign under a root": (lambda x: jnp.sqrt(x * x), lambda x: x + 0),
    "next float under a root": (lambda x: jnp.sqrt(x * ABOVE_ONE), lambda x: jnp.sqrt(x)),
    "two signs under a root": (lambda x, y: jnp.sqrt(x * y), lambda x, y: jnp.sqrt(x) * jnp.sqrt(y)),
    "sum under a root": (lambda x, y: jnp.sqrt(x + y), lambda x, y: jnp.sqrt(x) + jnp.sqrt(y)),
    "square of any root": (lambda x: jnp.sqrt(x) ** 2, lambda x: jnp.maximum(x, 0)),
    "half of a modulus": (lambda x: abs(jnp.fft.fft(x)) ** 2, lambda x: 2 * jnp.fft.fft(x).real ** 2),
    "clip by a signed sum": (
        lambda x: jnp.minimum(1, 2 / x.sum()) * norm(x),
        lambda x: jnp.where(x.sum() > 2, 2 / x.sum(), 1) * norm(x),
    ),
    "clip at another norm": (
        lambda x: x * jnp.minimum(1, 2 / norm(x)),
        lambda x: jnp.where(norm(x) < 1, x, x / norm(x) * 2),
    ),
    "clamp": (lambda x, y: jnp.maximum(x * y, 0), lambda x, y: x * y),
    "test for NaN": (lambda x: jnp.where(jnp.isnan(x), 0, x), lambda x: x + 0),
    "parameter": (lambda x: lax.sort(x, 0), lambda x: lax.sort(x, 1)),
    "second result": (lambda x: lax.linalg.qr(x)[0], lambda x: lax.linalg.qr(x)[1]),
    "order of operands": (lambda x, y: lax.atan2(x, y), lambda x, y: lax.atan2(y, x)),
    "branch not taken": (lambda x, m: lax.cond(m[0, 0], lambda: x, lambda: -x), lambda x, m: x + 0),
    "third branch": (
        lambda x, i: lax.switch(i[0], [lambda: x, lambda: -x, lambda: x]),
        lambda x, i: lax.switch(i[0], [lambda: x, lambda: -x, lambda: -x]),
    ),
    "loop without trips": (lambda x: until(0, jnp.exp, x), lambda x: x + 0),
    "test of a loop": (lambda x: until(0, jnp.exp, x), lambda x: until(1, jnp.exp, x)),
    "later trips": (lambda x: until(99, lambda y: y + x, x), lambda x: until(99, lambda y: y + y, x)),
    "state of the outer loop": (lambda x: nested(x, jnp.add), lambda x: nested(x, lambda _, y: y + y)),
    "another key": (
        lambda key: jax.random.bits(jax.random.fold_in(key, 1)),
        lambda key: jax.random.bits(jax.random.fold_in(key, 2)),
    ),
    "unused key": (lambda key: jax.random.bits(ARGUMENTS["key"]), lambda key: jax.random.bits(key)),
    "uninitialised memory": (lambda x: x + lax.empty((4, 4), f32) * x, lambda x: x + x * x),
    "backward rule": (
        lambda x: jax.grad(lambda x: (x * lax.stop_gradient(x)).sum())(x),
        lambda x: jax.grad(lambda x: (x * x).sum())(x),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_one_function_is_proved(name):
    proof = attempt(*SAME[name])
    assert proof.proved, proof
    assert 0 < proof.chance < LARGEST_CHANCE


@pytest.mark.parametrize("name", DIFFERENT)
def test_two_functions_are_run_to_the_end_and_not_proved(name):
    for pair in (DIFFERENT[name], DIFFERENT[name][::-1]):
        proof = attempt(*pair)
        assert not proof.proved
        assert "no identity" in proof.obstacle


def squared(times, x):
    return lax.fori_loop(0, times, lambda _, x: x * x + 1, x)


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "what pure_callback computes at"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, (0,)), "what reduce computes"),
        (lambda x: x.at[0].apply(jnp.sin), "what scatter computes"),
        (lambda x: jnp.broadcast_to(x, (2**20, 4, 4)).sum(), "too large"),
        (lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] * 1, -s[1]), (0, x))[1], "too large"),
        (lambda x: squared(80, x), "too deep"),
        (lambda x: x * (1 - jnp.float32(0.9) > 0.1), "rounding settles a decision"),
        (lambda x: None, "no array"),
    ],
)
def test_what_cannot_be_followed_is_not_even_proved_equal_to_itself(function, words):
    proof = attempt(function, function)
    assert not proof.proved
    assert words in proof.obstacle


def test_a_deep_program_is_run_in_more_lanes_until_its_chance_is_small():
    assert 0 < attempt(lambda x: squared(45, x), lambda x: squared(45, x)).chance < LARGEST_CHANCE


def test_quotients_are_hidden_where_they_make_a_program_too_deep():
    iterate = lambda x: lax.fori_loop(0, 80, lambda _, y: y * y / x, x)
    assert attempt(iterate, iterate).proved


def test_outputs_of_another_dtype_are_not_proved():
    assert "dtype" in attempt(lambda m: m.astype(jnp.int32), lambda m: m.astype(f32)).obstacle


def test_a_registered_rule_is_not_taken_for_the_kernel():
    primitive = Primitive("said_to_double")
    primitive.def_abstract_eval(lambda x: x)
    parity.register_rule(primitive, lambda x: 2 * x)
    assert "registered rule" in attempt(primitive.bind, lambda x: 2 * x).obstacle


def test_a_recording_of_pytorch_is_not_proved():
    program = program_of(jnp.sin, X)
    program.block.ops[0].origin = Origin((), "", "sin", False)
    assert "PyTorch" in prove(program, program).obstacle


def test_an_error_is_an_obstacle():
    program = program_of(jnp.sin, X)
    assert "ValueError" in prove(dataclasses.replace(program, argument_paths=()), program).obstacle


def test_differences_name_the_constant_and_the_decision_with_their_lines():
    def candidate(x):
        shifted = x + 1e-12
        return jnp.maximum(shifted, -5)

    line = candidate.__code__.co_firstlineno
    constant, decision = attempt(candidate, lambda x: x + 1e-6).differences
    assert constant.startswith("1e-12 against 1e-06 at ") and constant.endswith(f"test_prove.py:{line + 1}")
    assert decision.startswith("only the candidate clamps") and decision.endswith(f":{line + 2}")
