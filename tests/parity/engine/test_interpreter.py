import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from param_decomp import parity
from param_decomp.parity.engine.arithmetic import PLAIN, noisy, wide
from param_decomp.parity.engine.compiled import CompiledRun, jit_block, jit_for_few_runs
from param_decomp.parity.engine.lanes import Lane, Mode, seeds
from param_decomp.parity.engine.stepwise import run_stepwise
from param_decomp.parity.programs.jax_internals import known_options

from .programs import program_of

X = np.random.default_rng(0).standard_normal((3, 3)).astype(np.float32)
TABLE = np.arange(3, dtype=np.float32)


def stepwise(program, arithmetic):
    return [output.value for output in run_stepwise(program, arithmetic)]


either_runner = pytest.mark.parametrize(
    "run", [lambda *given: CompiledRun(*given)(), stepwise], ids=["compiled", "stepwise"]
)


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
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(
            CompiledRun(program_of(fn, jnp.array(X)), PLAIN)()[0], jit_for_few_runs(fn, 0)(X)
        )


def test_both_runners_make_the_same_noise():
    def fn(x):
        rows = lax.scan(lambda h, row: (jnp.tanh(h @ x) + row,) * 2, x[0], x)[1]
        return lax.cond(x[0, 0] > 0, jnp.exp, jnp.sin, jnp.where(rows > 0, rows, rows / 3))

    program = program_of(fn, jnp.array(X))
    arithmetic, gains = noisy(program.block), np.float32([0, *[1e3] * 63])
    lane = Lane(
        seeds(0, 64), gains, gains, np.full((64, len(arithmetic.noise.decisions)), Mode.REPLAY, np.int8)
    )
    whole, stepped = (
        CompiledRun(program, arithmetic)(lane)[0],
        run_stepwise(program, arithmetic, lane)[0].lanes,
    )
    np.testing.assert_allclose(stepped[0], whole[0], rtol=1e-5)
    # The noise is a hash of each value's bits, so a fused multiply-add changes the draws but not their size.
    np.testing.assert_allclose(stepped.std(0), np.std(whole, 0), rtol=0.5)
    assert stepped.std(0).min() > 1e-6


def test_a_scan_stacks_keys_and_rows_that_noise_reaches_late():
    def step(carry, _):
        h, key = carry
        return (jnp.tanh(h), jax.random.fold_in(key, 1)), carry

    def fn(x):
        rows, keys = lax.scan(step, (x, jax.random.key(0)), length=3)[1]
        return rows, jax.random.key_data(keys)

    program = program_of(fn, jnp.array(X))
    gains = np.float32([0, 1e3, 1e3])
    lane = Lane(seeds(0, 3), gains, gains, np.zeros((3, 0), np.int8))
    rows, keys = (x.lanes for x in run_stepwise(program, noisy(program.block), lane))
    np.testing.assert_array_equal(keys[0], fn(X)[1])
    np.testing.assert_allclose(rows[0], fn(X)[0], rtol=1e-6)
    assert (rows[:, 0] == X).all()
    assert (rows[1, 1:] != rows[2, 1:]).any()


@either_runner
def test_a_vmapped_while_loop_lets_each_row_stop_on_its_own(run):
    fn = jax.vmap(lambda x: lax.while_loop(lambda y: y < 10, lambda y: y * 2, x))
    assert run(program_of(fn, np.float32([1, 3, 20])), PLAIN)[0].tolist() == [16, 12, 20]


def test_a_scan_stays_a_scan():
    program = program_of(lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=1000)[0], X)
    assert str(jit_block(program.block, PLAIN).trace(program.inputs, None).jaxpr).count("sin") == 1


def test_an_operation_is_compiled_once_however_often_it_occurs():
    def chain(steps):
        return program_of(
            lambda x: functools.reduce(lambda h, i: jnp.cbrt(h) * (i + 1.5), range(steps), x), X
        )

    stepwise(chain(1), PLAIN)
    with parity.max_compiles(0):
        stepwise(chain(20), PLAIN)


@either_runner
def test_widening_skips_every_rounding_but_a_quantisers(run):
    def fn(x):
        halves = jnp.zeros(2, jnp.bfloat16).at[jnp.array([0, 0])].add(x.astype(jnp.bfloat16))
        return halves[0], lax.reduce_precision(x, 8, 7)[0], (x * 1.1).astype(jnp.float8_e4m3fn)[0]

    outputs = run(program_of(fn, np.float32([1 + 2**-20, 2**-40])), wide(64))
    assert list(map(float, outputs)) == [1 + 2**-20 + 2**-40, 1, 1.125]


def test_prints_and_dead_code_are_dropped():
    def fn(x):
        jax.debug.print("{}", jnp.exp(x))
        return -x

    assert [op.name for op in program_of(fn, X).block.walk()] == ["neg"]


@pytest.mark.parametrize("other", [lambda x: x * 3 + x, lambda x: x * 2 - x, lambda x: x * 2 + x.T])
def test_signatures_tell_programs_apart(other):
    same = [program_of(lambda x: x * 2 + x, jnp.array(X)).block.signature for _ in range(2)]
    assert same[0] == same[1] != program_of(other, jnp.array(X)).block.signature


def test_a_cached_library_function_is_charged_to_each_of_its_callers():
    def fn(x):
        first = jax.nn.silu(x)
        return jax.nn.silu(first)

    lines = [op.source.text for op in program_of(fn, X).block.walk() if op.name == "logistic"]
    assert lines == ["first = jax.nn.silu(x)", "return jax.nn.silu(first)"]


def test_a_compiler_option_that_jaxlib_lacks_is_left_out():
    real = ("xla_backend_optimization_level", 0)
    assert known_options(real, ("xla_no_such_option", True)) == dict([real])
