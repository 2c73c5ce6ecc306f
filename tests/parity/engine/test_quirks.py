"""Each device's arithmetic: the simulation against plain statements of it, and the noise against both."""

import dataclasses
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp.parity.accelerators import accelerators, simulated_device
from param_decomp.parity.comparison.host import rms
from param_decomp.parity.engine import products
from param_decomp.parity.engine.arithmetic import Arithmetic, wide
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.engine.quirks import Simulation, noisy_quirks, obeys_accuracy, quirks_of
from param_decomp.parity.noise.samples import Sampler
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.trace import trace
from param_decomp.parity.settings import settings

DEVICES = accelerators(settings())
H100, TPU = DEVICES["h100"], DEVICES["tpu-v5e"]


def normal(*shape, dtype="float32", mean=0.0, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) + mean).astype(jnp.dtype(dtype))


def written(fn, *args):
    return trace(Call(fn, tuple(map(jnp.asarray, args)), is_as_written=True), lambda op: None)


def run(device, program):
    simulation = Simulation(program.block, quirks_of(program.block, device))
    return [np.asarray(x) for x in CompiledRun(program, Arithmetic(simulation=simulation))()]


def errors(device, program):
    """Each output's error in the simulation."""
    return [
        x - np.asarray(y) for x, y in zip(run(device, program), CompiledRun(program, wide(64))(), strict=True)
    ]


def in_float32(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def tensor_core(a, b, block, tiny):
    """One sum as Khattak and Mikaitis describe it, in exact fractions."""
    power = lambda x: Fraction(2) ** (math.frexp(x)[1] - 1)
    cut = lambda x, step: math.trunc(x / step) * step
    total = Fraction(0)
    for i in range(0, len(a), block.terms):
        pairs = [(float(x), float(y)) for x, y in zip(a[i : i + block.terms], b[i:], strict=False) if x and y]
        powers = [max(power(x), Fraction(tiny)) * max(power(y), Fraction(tiny)) for x, y in pairs]
        step = max([*powers, power(total) * bool(total)]) / 2**block.bits
        total = sum(cut(term, step) for term in (total, *(Fraction(x * y) for x, y in pairs)))
        total = cut(total, power(total) / 2**block.sum_bits)
    return float(total)


@pytest.mark.parametrize(
    "device, dtype, unit",
    [("a100", "bfloat16", "bfloat16"), ("h100", "float16", "float16"), ("h100", "float8_e4m3fn", "float8")],
)
def test_a_matmul_has_the_bits_of_a_tensor_core(device, dtype, unit):
    a, b = normal(2, 3, 75, dtype=dtype), normal(75, 2, 4, dtype=dtype)
    a[0, 0], b[:, 0, 0] = jnp.finfo(dtype).max / 2.0 ** (jnp.finfo(dtype).maxexp - 1), a[0, 0] * 0 + 1.999
    batched = lambda a, b: lax.dot_general(a, b, (((2,), (0,)), ((0,), (1,))), None, jnp.float32)
    block, tiny = dict(DEVICES[device].blocks)[unit], float(jnp.finfo(dtype).tiny)
    expected = [tensor_core(a[n, i], b[:, n, j], block, tiny) for n, i, j in np.ndindex(2, 3, 4)]
    assert run(DEVICES[device], written(batched, a, b))[0].ravel().tolist() == expected


def test_float8_at_a_higher_precision_moves_its_partial_sums_to_float32():
    a, b = normal(300, dtype="float8_e4m3fn", mean=2), normal(300, dtype="float8_e4m3fn", mean=2, seed=1)
    block, tiny = dict(H100.blocks)["float8"], float(jnp.finfo(a.dtype).tiny)
    chains = [tensor_core(a[i : i + 128], b[i : i + 128], block, tiny) for i in (0, 128, 256)]
    with jax.default_matmul_precision("highest"):
        program = written(in_float32, a, b)
    assert run(H100, program)[0] == np.float32(chains).sum() != tensor_core(a, b, block, tiny)


def test_float8_accumulates_fast_only_at_the_default_precision_or_where_the_algorithm_says_so():
    a = normal(256, dtype="float8_e4m3fn")
    custom = lambda is_fast: lax.DotAlgorithm(a.dtype, a.dtype, np.float32, 1, 1, 1, is_fast)
    fast = [
        None,
        "default",
        "DEFAULT",
        "ANY_F8_ANY_F8_F32_FAST_ACCUM",
        "ANY_F8_ANY_F8_ANY_FAST_ACCUM",
        custom(True),
    ]
    slow = [
        "high",
        "highest",
        ("default", "highest"),
        "ANY_F8_ANY_F8_F32",
        "ANY_F8_ANY_F8_ANY",
        custom(False),
    ]
    block = written(lambda a: [lax.dot(a, a, precision=each) for each in fast + slow], a).block
    are_fast = lambda device: [quirk.product.is_fast for quirk in quirks_of(block, device).values()]
    assert are_fast(H100) == [True] * len(fast) + [False] * len(slow)
    assert not any(are_fast(DEVICES["a100"])) and not are_fast(H100.at_least("highest"))[0]


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize(
    "device, dtype",
    [
        ("h100", "bfloat16"),
        *(
            pytest.param(*x, marks=pytest.mark.sweep)
            for x in [("a100", "float16"), ("t4", "float16"), ("h100", "float8_e4m3fn")]
        ),
    ],
)
def test_the_mean_error_and_the_noise_are_those_of_the_exact_model(device, dtype, mean):
    device = DEVICES[device]
    a, b = normal(8, 4096, dtype=dtype, mean=mean), normal(4096, 8, dtype=dtype, mean=mean)
    program = written(in_float32, a, b)
    (exact,) = errors(device, program)
    # With this many copies of its rows, the product is too large to be simulated exactly.
    copies = products.EXACT_UP_TO // (a.size * b.shape[1]) + 1
    statistical = errors(device, written(in_float32, np.tile(a, (copies, 1)), b))[0][: len(a)]
    assert not np.array_equal(exact, statistical)
    assert 0.5 < rms(statistical) / rms(exact) < 2 and rms(statistical - exact) < rms(exact)
    assert 0.25 < rms(exact / Sampler(program, device=device).spreads()[0].sigma) < 1.5


@pytest.mark.parametrize("mean", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_large_float8_product_in_chains_has_the_size_of_error_of_a_small_one(mean):
    a, b = (normal(*shape, dtype="float8_e4m3fn", mean=mean) for shape in ((8, 4096), (4096, 8)))
    a[0] = a[0].astype(np.float32) * 64  # One row's size must not reach the errors of the others.
    with jax.default_matmul_precision("highest"):
        small, large = (written(in_float32, np.tile(a, (copies, 1)), b) for copies in (1, 65))
    (exact,), (statistical,) = errors(H100, small), errors(H100, large)
    sigma = Sampler(small, device=H100).spreads()[0].sigma
    # Terms of one sign hardly truncate in a short chain, and the estimate is then on the large side.
    assert 0.5 < rms(statistical) / rms(exact) < (5 if mean else 2)
    assert rms(exact / sigma) < 1.5 and 0.05 < rms(statistical[:8] / sigma) < 1.5


@pytest.mark.parametrize(
    "device, bits",
    [
        (H100, {None: 11, "high": 11, "highest": 24, "BF16_BF16_F32": 8, "TF32_TF32_F32_X3": 22}),
        (
            TPU,
            {
                None: 8,
                "high": 17,
                "highest": 24,
                "F16_F16_F16": 11,
                lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32, 1, 1, 3): 17,
            },
        ),
    ],
    ids=["h100", "tpu"],
)
def test_a_precision_or_an_algorithm_keeps_so_many_bits(device, bits):
    a, b = normal(16, 8), normal(8, 16)
    program = written(lambda a, b: [jnp.dot(a, b, precision=each) for each in bits], a, b)
    kept = [-math.log2(rms(error) / rms(a @ b)) for error in errors(device, program)]
    assert kept == pytest.approx(list(bits.values()), abs=1.5)


@pytest.mark.parametrize(
    "dtype",
    ["float16", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("float32", "bfloat16", "float8_e5m2"))],
)
def test_every_algorithm_runs_on_a_cpu(dtype):
    """Small whole numbers have the same product in all of them."""
    a = np.arange(-4, 4).reshape(2, 4).astype(jnp.dtype(dtype))
    names = [x for x in lax.DotAlgorithmPreset if "float8" in dtype or not x.name.startswith("ANY_F8")]
    custom = lax.DotAlgorithm(np.float32, np.float32, np.float32)
    every = lambda a: [
        jnp.dot(a, a.T, precision=each, preferred_element_type=jnp.float32) for each in (*names, custom)
    ]
    program = written(every, a)
    for result in (*CompiledRun(program, Arithmetic())(), *run(TPU, program)):
        assert result.tolist() == [[30, -10], [-10, 14]]


def test_convolutions_and_complex_and_ragged_products_round_their_operands_too():
    def products_of(a, b):
        image = lax.conv(a[None, None], b[None, None, :3, :3], (1, 1), "SAME")
        return image, (a + 1j * b) @ b, lax.ragged_dot(a, jnp.stack([b, a]), jnp.array([5, 11]))

    a, b = normal(16, 16), normal(16, 16, seed=1)
    rounded = products_of(*(x.astype(jnp.bfloat16).astype(np.float32) for x in (a, b)))
    for simulated, expected in zip(run(TPU, written(products_of, a, b)), rounded, strict=True):
        np.testing.assert_allclose(simulated, expected, atol=1e-5)


def test_a_convolution_on_tensor_cores_falls_short_of_a_long_sum():
    image, filters = (normal(*shape, dtype="float16", mean=3) for shape in [(1, 256, 6, 6), (2, 256, 4, 4)])
    convolved = lambda x, k: lax.conv(x, k, (1, 1), "VALID", preferred_element_type=jnp.float32)
    (error,) = errors(H100, written(convolved, image, filters))
    assert (error < -5e-6 * 9 * 4096).all()


def test_infinities_and_zeros_pass_through_a_matrix_unit():
    a = np.float32([[np.inf, 1], [0, 0], [np.nan, 1]])
    program = written(lambda a: [jnp.dot(a, jnp.ones(2), precision=each) for each in (None, "high")], a)
    for result in (*run(H100, program), *run(TPU, program)):
        np.testing.assert_array_equal(result, [np.inf, 0, np.nan])


def test_functions_err_by_their_published_ulps_unless_accuracy_asks_for_better():
    accurate = [lax.AccuracyMode.HIGHEST, lax.Tolerance(ulps=20)]
    every = lambda x: [
        lax.exp(x),
        lax.log(x),
        lax.tanh(x),
        lax.logistic(x),
        *(lax.log(x, accuracy=a) for a in accurate),
    ]
    program = written(every, np.linspace(1.5, 2.5, 4096, dtype=np.float32))
    found = zip(errors(TPU, program), run(TPU, program), strict=True)
    ulps = [np.abs(error / np.spacing(value)).max() for error, value in found]
    assert ulps == pytest.approx([116, 4030, 1365, 243, 0, 20], rel=0.02, abs=2)


def test_every_published_figure_reaches_its_operation():
    x = np.float32([0.5])
    for name in dict(TPU.ulps).keys() - {"log2"}:  # It is no operation of its own in jax 0.10.
        block = written(getattr(lax, name), x).block
        for device in DEVICES.values():
            assert [quirk.ulps for quirk in quirks_of(block, device).values()] == [dict(device.ulps)[name]]


def test_a_base_two_logarithm_reaches_its_published_error():
    program = written(jnp.log2, np.linspace(1.1, 8, 4096, dtype=np.float32))
    (error,), (value,) = errors(TPU, program), run(TPU, program)
    # A primitive's draws come near its bound. Older JAX scales a logarithm, which can double its ulps.
    assert 0.99 * 5159 < np.abs(error / np.spacing(value)).max() < 2 * 4031


def test_errors_that_a_cpu_makes_too_are_not_added_again():
    functions = [getattr(lax, name) for name in dict(H100.ulps) if hasattr(lax, name)]
    block = written(lambda x: [fn(x) for fn in functions], np.float32([0.5])).block
    assert not noisy_quirks(block, H100) and not Simulation(block, quirks_of(block, H100)).quirks
    assert {"exp2", "erfc", "erf_inv"} < {op.name for op in noisy_quirks(block, TPU)}


def test_only_a_real_device_is_allowed_the_error_of_its_reciprocal():
    block = written(lambda x: [1 / x, x / x[::-1], x**-2, x**2], np.float32([3, 7])).block
    assert [quirk.ulps for quirk in noisy_quirks(block, TPU).values()] == [198] * 3
    assert not quirks_of(block, simulated_device("tpu-v5e", settings()))


@pytest.mark.parametrize("name", "exp exp2 expm1 log log1p tanh logistic sin cos tan sqrt rsqrt cbrt".split())
def test_accuracy_counts_only_where_it_reaches_the_compiler(name):
    x, accurate = np.float32([0.5]), lambda x: getattr(lax, name)(x, accuracy=lax.AccuracyMode.HIGHEST)
    lowered = jax.jit(accurate).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    block = written(accurate, x).block
    assert obeys_accuracy(block.ops[0]) == ("HIGHEST" in lowered) == (not quirks_of(block, TPU))


def test_an_absolute_tolerance_leaves_a_bounded_function_its_error():
    every = lambda x: [lax.tanh(x, accuracy=lax.Tolerance(atol=atol)) for atol in (1e-2, 2.0**-16)]
    quirks = quirks_of(written(every, np.float32([0.5])).block, TPU)
    assert [quirk.ulps for quirk in quirks.values()] == [1365.5, 128]


def test_subnormals_are_flushed():
    halved = written(lambda *xs: [x * 0.3 for x in xs], np.float32([2e-38, 1]), np.float16([1e-4, 1]))
    assert [bool(x[0]) for x in run(TPU, halved)] == [False, True]
    flushing = dataclasses.replace(H100, flushes_float16=True)
    assert run(flushing, halved)[1].tolist() == [0, np.float16(0.3)]
    assert 1e-5 < Sampler(halved, device=flushing).spreads()[1].sigma[0] < 6e-5


@pytest.mark.parametrize(
    "fn, shapes",
    [
        (
            lambda a, b: (a @ b, jnp.dot(a, b, precision="high"), jnp.tanh(a), a.sum() ** b),
            [(16, 32), (32, 16)],
        ),
        # The rounding of a weight is the same for every row, so it does not average out over a batch.
        (lambda a, b: [((a + 3) @ b).mean(0)], [(128, 512), (512, 256)]),
        (lambda a, b: [(a + 3) @ jnp.full_like(b, 1 / 3)], [(4, 256), (256, 4)]),
    ],
    ids=["each kind", "large weights", "equal weights"],
)
def test_the_noise_is_of_the_size_of_the_simulated_errors(fn, shapes):
    program = written(fn, *(np.abs(normal(*shapes[0])), normal(*shapes[1])))
    spreads = Sampler(program, device=TPU).spreads()
    for error, spread in zip(errors(TPU, program), spreads, strict=True):
        assert 0.25 < rms(error) / rms(spread.sigma) < 2


def test_a_wide_run_drops_a_dots_algorithm_in_every_dtype():
    a = normal(8, 8, dtype="float64")
    for dtype, bits in (("float32", 32), ("float64", 64)):
        with jax.enable_x64(True):
            program = written(lambda a: jnp.dot(a, a, precision="F16_F16_F16"), a.astype(dtype))
        np.testing.assert_allclose(CompiledRun(program, wide(bits))()[0], a @ a, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parity_devices(2)
def test_sharded_products_are_simulated():
    mesh, rows = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,)), jax.P("x")
    a, b = normal(4, 64, dtype="float16"), normal(64, 4, dtype="float16")
    (whole,) = run(H100, written(in_float32, a, b))
    with jax.set_mesh(mesh):
        split = jax.device_put(a, rows)
        (manual,) = run(H100, written(jax.shard_map(in_float32, out_specs=rows), split, b))
        (explicit,) = run(H100, program := written(in_float32, split, b))
        sigma = Sampler(program, device=H100).spreads()[0].sigma
    assert np.array_equal(manual, whole) and (np.abs(explicit - whole) < 6 * sigma).all()
