"""Operations that hide a program: kernels, sparse products, solvers, refs, and a user's own primitives."""

import dataclasses
import functools
import itertools

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback, sparse
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from param_decomp import parity
from param_decomp.parity.engine.rules import table
from param_decomp.parity.reports.findings import Kind

pytestmark = pytest.mark.filterwarnings("error:no noise could be")
X = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32)
MATRIX = X @ X.T / 16 + np.eye(16, dtype=np.float32)
SERIAL_NUMBERS = itertools.count()
BANDED = np.triu(np.tril(X, 2), -2)


def assert_followed(reference, rewrite, *args, **options):
    """The reference is measured with a rule for every operation, closely enough to notice 0.01%."""
    args = jax.tree.map(jnp.asarray, args)
    report = parity.assert_parity(rewrite, reference, *args, **options)
    assert report.ok and Kind.UNKNOWN_OPERATION not in report.kinds, report
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda *xs: rewrite(*xs) * 1.0001, reference, *args, **options)


def blocked_product(x, w, scale=0.25):
    def kernel(x, w, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += x[...] @ w[...] * scale

    blocks = [pl.BlockSpec((16, 8), lambda k: (0, k)), pl.BlockSpec((8, 16), lambda k: (k, 0))]
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, shape, grid=(2,), in_specs=blocks, interpret=True)(x, w)


def test_a_pallas_kernel_is_followed(without_diagnosis):
    assert_followed(blocked_product, lambda x, w: x / 4 @ w, X, MATRIX)


def test_a_fault_in_a_pallas_kernel_is_located_at_its_line():
    with pytest.raises(parity.Mismatch, match=r"out\[...\] \+= x\[...\] @ w\[...\] \* scale"):
        parity.assert_parity(functools.partial(blocked_product, scale=0.2501), blocked_product, X, MATRIX)


@pytest.mark.sweep
@pytest.mark.slow
def test_the_attention_kernel_of_pallas_is_followed_with_its_gradients(without_diagnosis):
    attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention", reason="jax 0.12 has none")
    sizes = attention.BlockSizes(*[16] * 6)
    kernel = lambda q, k, v: attention.mha(q, k, v, None, 0.25, True, sizes, interpret=True)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    qkv = np.random.default_rng(0).standard_normal((3, 1, 32, 1, 16)).astype(np.float32)
    assert_followed(kernel, plain, *qkv, grad=True)


@pytest.mark.parametrize("layout", [sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR])
def test_a_sparse_product_is_followed(layout, without_diagnosis):
    assert_followed(lambda a, x: layout.fromdense(a, nse=74) @ x, jnp.matmul, BANDED, X)


def test_a_custom_linear_solve_is_followed_with_its_gradients(without_diagnosis):
    by_cholesky = lambda a, b: jax.scipy.linalg.solve(a @ a.T, b, assume_a="pos")
    assert_followed(lambda a, b: jnp.linalg.solve(a @ a.T, b), by_cholesky, MATRIX, X[0], grad=True)


def test_a_solve_by_lineax_is_followed(without_diagnosis):
    lineax = pytest.importorskip("lineax", reason="lineax needs jax 0.10")
    solve = lambda a, b: lineax.linear_solve(lineax.MatrixLinearOperator(a), b).value
    assert_followed(solve, jnp.linalg.solve, MATRIX, X[0], grad=True)


@pytest.mark.slow
def test_a_solve_by_diffrax_is_followed(without_diagnosis):
    diffrax = pytest.importorskip("diffrax", reason="diffrax comes with the bench extra")

    def solver(slope):
        term = diffrax.ODETerm(lambda time, y, args: slope(y))
        return lambda y: diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.3, y, max_steps=8).ys

    assert_followed(solver(lambda y: -y * y / 3), solver(lambda y: -(y / 3) * y), abs(X[0]))


@pytest.mark.sweep_after(1)
@pytest.mark.parametrize("kind", ["lax", "bounded", "checkpointed"])
def test_a_loop_by_equinox_is_followed(kind, without_diagnosis):
    def looped(x):
        body = lambda state: (state[0] + 1, jnp.tanh(state[1]) + x)
        return eqxi.while_loop(lambda state: state[0] < 3, body, (0, x), max_steps=4, kind=kind)[1]

    unrolled = lambda x: jnp.tanh(jnp.tanh(jnp.tanh(x) + x) + x) + x
    assert_followed(looped, unrolled, X[0], grad=kind != "lax")


@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
def test_an_error_of_equinox_that_fires_only_under_noise_does_not_matter(wrap, without_diagnosis):
    def guarded(x):
        once, again = jnp.exp(x), jnp.exp(lax.optimization_barrier(x))
        return eqx.error_if(once, once != again, "exp is not repeatable")

    assert_followed(wrap(guarded), lambda x: jnp.exp(x / 2) ** 2, X)


def added_up(x):
    total = jax.new_ref(jnp.zeros(16))
    for row in x[:3]:
        jax.ref.addupdate(total, ..., row / 3)
    return total[...]


def added_up_in_a_scan(x):
    total = jax.new_ref(jnp.zeros(16))
    lax.scan(lambda _, row: (jax.ref.addupdate(total, ..., row / 3), None), None, x[:3])
    return jax.ref.freeze(total)


@pytest.mark.parametrize("fn", [added_up, added_up_in_a_scan, jax.jit(added_up_in_a_scan)])
def test_refs_are_followed(fn, without_diagnosis):
    assert_followed(fn, lambda x: x[:3].mean(0), X)


def test_a_ref_that_is_closed_over_is_followed_and_left_alone(without_diagnosis):
    weights = jax.new_ref(jnp.array(MATRIX))
    assert_followed(lambda x: x @ weights[...], lambda x: (MATRIX @ x.T).T, X)
    np.testing.assert_array_equal(weights[...], MATRIX)


@pytest.fixture
def softened():
    """A primitive of a user's own. A registered rule is never forgotten, so each has a name of its own."""
    primitive, plain = Primitive(f"softened_{next(SERIAL_NUMBERS)}"), lambda x, *, by: jnp.tanh(x / by) * by
    primitive.def_impl(plain)
    primitive.def_abstract_eval(lambda x, by: x)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))
    return primitive


def test_a_registered_primitive_is_followed(softened, without_diagnosis):
    fn, rewrite = lambda x: softened.bind(x, by=3.0), lambda x: 3 * jnp.tanh(x * (1 / 3))
    assert Kind.UNKNOWN_OPERATION in parity.assert_parity(rewrite, fn, jnp.array(X)).kinds
    parity.register_rule(softened, lambda x, by: by * jnp.tanh(x / by))
    assert_followed(fn, rewrite, X)


def test_a_registered_ffi_call_is_followed_with_its_attributes(without_diagnosis):
    def solve(a, b):
        call = jax.ffi.ffi_call("lapack_strsm_ffi", b, input_layouts=[(1, 0)] * 2, output_layouts=(1, 0))
        options = {"side": "L", "uplo": "L", "trans_x": "N", "diag": "N"}
        return call(a, b, **{key: np.uint8(ord(letter)) for key, letter in options.items()})

    def plain(a, b, *, uplo, **others):
        return jax.scipy.linalg.solve_triangular(a, b, lower=chr(uplo) == "L")

    plain(MATRIX, X, uplo=ord("L"))  # This loads LAPACK.
    parity.register_rule("lapack_strsm_ffi", plain)
    assert_followed(solve, lambda a, b: jnp.linalg.solve(jnp.tril(a), b), MATRIX, X)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda x, by: x[0], TypeError, r"softened_\d+ returns float32\[16\], but the operation returns"),
        (lambda x, by: jnp.tanh(x), parity.Inconclusive, "disagrees with its own operations"),
        (lambda x, by: by // 0, ZeroDivisionError, "zero"),
        (lambda x, by: np.tanh(x), jax.errors.TracerArrayConversionError, "__array__"),
    ],
)
def test_a_wrong_registered_rule_raises(softened, rule, error, message):
    parity.register_rule(softened.name, rule)
    fn = lambda x: softened.bind(x, by=3.0)
    with pytest.raises(error, match=message):
        parity.assert_parity(lambda x: fn(x), fn, jnp.array(X))


@pytest.mark.parametrize(
    ("given", "error"), [(("exp", jnp.exp), ValueError), ((jnp.exp, "exp"), TypeError), ((3, abs), TypeError)]
)
def test_a_rule_that_cannot_be_registered_is_refused(given, error):
    with pytest.raises(error, match="built-in rule|takes a primitive"):
        parity.register_rule(*given)


@pytest.mark.parametrize("error", [TypeError, ValueError, NotImplementedError])
def test_a_bug_in_a_built_in_rule_raises(monkeypatch, error):
    def broken(step):
        raise error("a bug in the rule")

    monkeypatch.setitem(table.RULES, "cbrt", dataclasses.replace(table.RULES["cbrt"], rounds=broken))
    with pytest.raises(error, match="a bug in the rule"):
        parity.assert_parity(lambda x: lax.cbrt(x), lax.cbrt, jnp.array(X[:5, :7]))


def tripled(x, call=jax.pure_callback, **options):
    return call(lambda y: np.asarray(y) * np.float32(3), jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options)


def logged(x):
    jax.debug.print("{}", x[0], ordered=True)
    io_callback(lambda y: None, None, x)
    return x * 3


def checked(x):
    checkify.check(jnp.all(x < 9), "too large")
    return x * 3


def in_a_loop(fn):
    return lambda x: lax.while_loop(
        lambda s: s[0] < s[1].max() * 0 + 1, lambda s: (s[0] + 1, fn(s[1])), (0, x)
    )[1]


def in_a_branch(fn):
    return lambda x: lax.cond(x[0] < 9, fn, jnp.sin, x)


IO, ORDERED = (functools.partial(tripled, call=io_callback, ordered=flag) for flag in (False, True))
EFFECTS = {
    "io_callback": IO,
    "ordered io_callback": ORDERED,
    "pure_callback in cond": in_a_branch(tripled),
    "pure_callback in while": in_a_loop(tripled),
    "io_callback in cond": in_a_branch(IO),
    "io_callback in while": in_a_loop(IO),
    "ordered io_callback in cond": in_a_branch(ORDERED),
    "ordered io_callback in while": in_a_loop(ORDERED),
    "ordered io_callback in scan": lambda x: lax.map(ORDERED, x),
    "print in cond": in_a_branch(logged),
    "print in while": in_a_loop(logged),
    "checkify": lambda x: checkify.checkify(checked, checkify.all_checks)(x)[1],
    "pmap": lambda x: jax.pmap(lambda y: lax.psum(y * 3, "i"), "i")(x[None])[0],
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_program_with_effects_is_measured(name):
    x = jnp.array(X[0])
    baseline = parity.measure(lambda x: EFFECTS[name](x / 7), x)
    assert baseline.compare(x * (3 / 7)).ok
    assert baseline.compare(x * (3.0003 / 7)).verdict == "fail"


def test_an_effect_in_a_branch_that_is_not_taken_never_happens():
    calls = []
    effect = lambda x: io_callback(lambda y: calls.append(y) or y, jax.typeof(x), x)
    assert parity.measure(lambda x: lax.cond(x[0] / 3 > 9, effect, jnp.sin, x), jnp.array(X[0]))
    assert calls == []


@pytest.mark.slow
@pytest.mark.parity_devices(4)
class TestExplicitSharding:
    @pytest.fixture
    def rows(self):
        mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
        with jax.set_mesh(mesh):
            yield jax.device_put(X, NamedSharding(mesh, PartitionSpec("d")))

    def test_a_fault_inside_shard_map_is_located(self, rows):
        def total(x, by=3.0):
            shard = lambda part: lax.psum(part / by, "d")
            return jax.shard_map(shard, in_specs=PartitionSpec("d"), out_specs=PartitionSpec())(x)

        with pytest.raises(parity.Mismatch, match="part / by"):
            parity.assert_parity(functools.partial(total, by=3.001), total, rows)

    def test_an_unreduced_value_is_judged_without_a_trace(self, rows):
        @jax.jit
        def gram(x):
            parts = jnp.dot(x.T, x, out_sharding=PartitionSpec(unreduced={"d"}))
            return jax.sharding.reshard(parts, PartitionSpec())

        assert Kind.REFERENCE_UNTRACEABLE in parity.assert_parity(lambda x: gram(x), gram, rows).kinds
        with pytest.raises(parity.Mismatch):
            parity.assert_parity(lambda x: gram(x) * 1.00005, gram, rows)


def test_a_long_double_argument_is_judged_without_a_trace():
    report = parity.assert_parity(lambda x: x + x, lambda x: x * 2, X.astype(np.longdouble))
    assert Kind.REFERENCE_UNTRACEABLE in report.kinds
