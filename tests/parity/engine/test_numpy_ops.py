"""Operations give in NumPy what they give in XLA, and the rules' methods give them the same noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.engine import numpy_ops
from param_decomp.parity.engine.arithmetic import PLAIN, noisy, wide
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.engine.lanes import Lane, Mode, seeds
from param_decomp.parity.engine.rules.table import RULES, definition_of
from param_decomp.parity.engine.stepwise import run_stepwise
from param_decomp.parity.noise.samples import COARSE_GAIN, FINE_GAIN
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.jax_internals import primitives
from param_decomp.parity.programs.trace import trace

A, B = np.random.default_rng(0).standard_normal((2, 32, 32))
NAMES = sorted(numpy_ops.NUMPY_OPS.keys() & RULES.keys() & primitives().keys())


def corners(a, b):
    """Parameters and values that the table's examples do not reach."""
    cube, whole = a.reshape(4, 8, 32), (a * 9).astype(jnp.int32)
    odd = jnp.array([np.nan, np.inf, -np.inf, 3e9, -3e9, -0.0, -2.5], a.dtype)
    return [
        lax.pad(a, b[0, 0], [(-1, 2, 1), (3, -4, 0)]),
        lax.reshape(cube, (32, 32), (2, 0, 1)),
        lax.dot_general(cube, b.reshape(32, 4, 8), (((2,), (0,)), ((0,), (1,)))),
        lax.dot_general(cube, cube, (((2, 0), (2, 0)), ((), ()))),
        lax.slice(a, (1, 0), (30, 32), (3, 2)),
        lax.dynamic_slice(a, (whole[0, 0] + 99, whole[0, 1]), (3, 4)),
        lax.dynamic_update_slice(a, b[:3, :3], (whole[0, 0] + 99, whole[0, 1])),
        lax.cumsum(a, 0, reverse=True),
        lax.broadcasted_iota(a.dtype, (2, 3, 4), 1),
        lax.select_n(abs(whole) % 3, a, b, -a),
        lax.div(whole, (b * 3).astype(jnp.int32)),
        *(odd.astype(kind) for kind in (jnp.int32, jnp.uint8, bool)),
        *(lax.max(odd, odd[::-1]), lax.sign(odd), odd[1:].argmax(), odd.argmin(), (a * 0).argmax(1)),
    ]


def program_of(function, dtype):
    return trace(Call(function, (jnp.asarray(A, dtype), jnp.asarray(B, dtype))), definition_of)


@pytest.mark.parametrize("dtype, arithmetic", [(jnp.float32, PLAIN), (jnp.bfloat16, wide(32))])
def test_each_operation_gives_in_numpy_what_xla_gives(dtype, arithmetic):
    examples = {name: RULES[name].example for name in NAMES} | {"corners": corners}
    program = program_of(lambda a, b: {name: f(a, b) for name, f in examples.items()}, dtype)
    assert {op.name for op in program.block.ops if numpy_ops.numpy_op_for(op)} >= set(NAMES) - {"copy"}
    ours = run_stepwise(program, arithmetic, use_numpy=True)
    for name, own, other in zip(
        program.names.values(), ours, CompiledRun(program, arithmetic)(), strict=True
    ):
        assert (own.value.dtype, own.value.shape) == (other.dtype, other.shape), name
        np.testing.assert_allclose(
            *(np.asarray(x, complex) for x in (own.value, other)), 1e-5, 1e-5, err_msg=name
        )


def rounding(a, b):
    steps, mask = jnp.floor(3 * b), (b > 0).astype(a.dtype)
    equal = jnp.full((256, 32), 0.3, a.dtype)
    return {
        "sum": a + b,
        "cancelling": (a + 50) - 50,
        "masked": a + jnp.where(b > 0, 0, -1e9).astype(a.dtype),
        "product": a * b / 0.3,
        "exact": (a * 4, a * mask, steps * steps + steps, steps @ steps),
        "powers": (a**3, a**-2, abs(a) ** b, jnp.sqrt(abs(a))),
        "functions": (jnp.exp(a), jnp.tanh(a), jnp.log(abs(a)), lax.rsqrt(abs(a)), jnp.sinh(a)),
        "gates": (jax.nn.silu(4 * a), jax.nn.gelu(3 * a, approximate=False)),
        "sums": (
            a @ b,
            lax.reduce_sum(a, (1,)),
            jnp.hstack([a] * 8) @ jnp.vstack([b] * 8),
            jax.nn.softmax(a),
        ),
        "zero point": (steps - 2) * a,
        "equal terms": (lax.reduce_sum(equal, (0,)), equal.T @ equal),
        "near a pole": jnp.log1p(jnp.tanh(a) / 2),
        "cast": (a.astype(jnp.float32) * b).astype(jnp.bfloat16),
    }


def noisy_lanes(program, count, use_numpy):
    """Each output in lane 0 and in `count` noisy lanes."""
    arithmetic, gains = noisy(program.block), np.float32([0, *[1] * count])
    modes = np.full((count + 1, len(arithmetic.noise.decisions)), Mode.REPLAY, np.int8)
    lane = Lane(seeds(0, count + 1), gains * FINE_GAIN, gains * COARSE_GAIN, modes)
    if use_numpy:
        return [x.lanes for x in run_stepwise(program, arithmetic, lane, use_numpy=True)]
    return [np.asarray(x) for x in CompiledRun(program, arithmetic)(lane)]


def sigma(lanes):
    return np.sqrt(np.mean(np.square(lanes - lanes[0], dtype=float), 0))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_each_method_gives_the_same_noise_in_numpy_and_in_jax(dtype):
    with jax.enable_x64(dtype == "float64"):
        program = program_of(rounding, dtype)
    in_numpy, in_jax = (map(sigma, noisy_lanes(program, 256, use_numpy)) for use_numpy in (True, False))
    for name, ours, theirs in zip(program.names.values(), in_numpy, in_jax, strict=True):
        is_noisy = theirs > 0
        assert np.mean((ours > 0) != is_noisy) < 0.02, name
        if is_noisy.any():
            assert 0.88 < np.median(ours[is_noisy] / theirs[is_noisy]) < 1.12, name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_common_operations_get_their_noise_without_compiling(dtype):
    program = program_of(rounding, dtype)
    with parity.max_compiles(0):
        noisy_lanes(program, 4, use_numpy=True)


def test_noise_in_numpy_makes_no_nan_of_an_infinity_or_at_the_edge_of_a_domain():
    def edges(a, b):
        overflow, zero = jnp.where(b > 0, a, jnp.inf), a * b - a * b
        return overflow + b, overflow * b, jax.nn.silu(overflow), jnp.sqrt(zero)

    for lanes in noisy_lanes(program_of(edges, "float32"), 8, use_numpy=True):
        assert not np.isnan(lanes).any()
