import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from param_decomp.parity.engine.compiled import compiled
from param_decomp.parity.engine.interpreter import TO_FLOAT64, Interpreter
from param_decomp.parity.programs.jax_internals import known_options
from param_decomp.parity.programs.program import from_jaxpr, signature

X = np.random.default_rng(0).standard_normal((3, 3)).astype(np.float32)
TABLE = np.arange(3, dtype=np.float32)


def program(fn, *args):
    block, constants = from_jaxpr(jax.make_jaxpr(fn)(*args))
    return block, [*args, *constants]


def with_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
    return g


STEPS = st.sampled_from(
    [
        jnp.tanh,
        jax.nn.relu,
        lambda x: x @ x.T / 3,
        lambda x: x * TABLE - 0.5,
        lambda x: jnp.cumsum(x, 1),
        lambda x: x.at[jnp.array([0, 0, 2])].add(x),
        lambda x: jnp.take_along_axis(x, jnp.argsort(x), 1),
        lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
        lambda x: x + jax.random.normal(jax.random.key(1), x.shape),
        lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(3), x),
    ]
)
WRAPPERS = st.sampled_from(
    [
        lambda f, g: lambda x: f(g(x)),
        lambda f, g: jax.jit(lambda x: f(x) + g(x)),
        lambda f, g: lambda x: jax.checkpoint(f)(with_custom_vjp(g)(x)),
        lambda f, g: lambda x: lax.cond(x[0, 0] > 0, f, g, x),
        lambda f, g: lambda x: lax.scan(lambda c, row: (f(c) + row * x, g(c)[0]), x, x, reverse=True)[1],
        lambda f, g: (
            lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1]) * x), (0, g(x)))[1]
        ),
    ]
)
PROGRAMS = st.recursive(
    STEPS, lambda parts: st.builds(lambda w, f, g: w(f, g), WRAPPERS, parts, parts), max_leaves=4
)


@settings(max_examples=25)
@given(PROGRAMS)
def test_without_noise_the_interpreter_equals_jax(fn):
    block, inputs = program(fn, X)
    (ours,) = compiled(lambda values: Interpreter().run(block, values), hasty=True)(inputs)
    np.testing.assert_array_equal(ours, compiled(fn, hasty=True)(X))


def test_a_vmapped_while_loop_lets_each_row_stop_on_its_own():
    fn = jax.vmap(lambda x: lax.while_loop(lambda y: y < 10, lambda y: y * 2, x))
    block, inputs = program(fn, np.float32([1, 3, 20]))
    assert Interpreter().run(block, inputs)[0].tolist() == [16, 12, 20]


def test_a_scan_stays_a_scan():
    block, inputs = program(lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=1000)[0], X)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(Interpreter().run, 0)(block, inputs).eqns] == [
        "scan"
    ]


def test_widening_skips_every_rounding():
    def fn(x):
        halves = jnp.zeros(2, jnp.bfloat16).at[jnp.array([0, 0])].add(x.astype(jnp.bfloat16))
        return halves[0] + lax.reduce_precision(x, 8, 7)[0]

    block, inputs = program(fn, np.float32([1 + 2**-20, 2**-40]))
    with jax.enable_x64(True):
        assert float(Interpreter(TO_FLOAT64).run(block, inputs)[0]) == 2 + 2**-19 + 2**-40


def test_prints_and_dead_code_are_dropped():
    def fn(x):
        jax.debug.print("{}", jnp.exp(x))
        return -x

    assert [op.name for op in program(fn, X)[0].walk()] == ["neg"]


@pytest.mark.parametrize("other", [lambda x: x * 3 + x, lambda x: x * 2 - x, lambda x: x * 2 + x.T])
def test_signatures_tell_programs_apart(other):
    same = [signature(program(lambda x: x * 2 + x, X)[0]) for _ in range(2)]
    assert same[0] == same[1] != signature(program(other, X)[0])


def test_a_cached_library_function_is_charged_to_each_of_its_callers():
    def fn(x):
        first = jax.nn.silu(x)
        return jax.nn.silu(first)

    lines = [op.source.text for op in program(fn, X)[0].walk() if op.name == "logistic"]
    assert lines == ["first = jax.nn.silu(x)", "return jax.nn.silu(first)"]


def test_a_compiler_option_that_jaxlib_lacks_is_left_out():
    real = ("xla_backend_optimization_level", 0)
    assert known_options(real, ("xla_no_such_option", True)) == dict([real])
