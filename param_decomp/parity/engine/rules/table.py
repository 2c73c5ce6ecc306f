"""The table: one `Rule` for each primitive. To teach the framework a new primitive, add a row here.

Each row has an example, from which tests/parity/engine/test_table.py makes the row's tests.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax

from ...comparison.tolerances import is_inexact
from ...programs import jax_internals, moves
from ...programs.jax_internals import private
from ...programs.program import Op
from ...programs.trace import NARROWED
from ..exact import algebra, indexing, reductions
from ..exact.values import ExactMethod, ExactStep
from . import decisions, elementwise, examples, factorisations, sums, widths
from .elementwise import ELEMENTARY, SPECIAL
from .examples import (
    AXIS,
    as_complex,
    in_kernel,
    key,
    near_one,
    on_devices,
    pool,
    positive,
    positive_definite,
    small_integers,
)
from .rule import ROUNDING, Example, Interval, Kind, Method, Rule

Template = functools.partial[Rule]
"""A rule that still lacks its example."""

_POSITIVE, _UNIT = (0.0, math.inf), (-1.0, 1.0)


def _rule(kind: Kind | Callable[[Op], Kind], **more: Any) -> Template:
    return functools.partial(Rule, kind=kind, **more)


def _rounds(method: Method, **more: Any) -> Template:
    return _rule(Kind.ROUNDING, rounds=method, **more)


def _decides(method: Method, **more: Any) -> Template:
    return _rule(Kind.DECISION, decides=method, **more)


def _function(
    domain: Interval | None = None,
    bounds: Interval | None = None,
    method: Callable[..., Any] = elementwise.function,
    **options: Any,
) -> Template:
    """Return the template for an elementwise function. `options` are those of `elementwise.function`."""
    return _rounds(functools.partial(method, **options), domain=domain, bounds=bounds, gives_whole=False)


def _product(method: Method, **more: Any) -> Template:
    return _rounds(method, widen=widths.at_highest_precision, on_matrix_unit=True, **more)


def _factorisation(method: Callable[..., Any], **options: Any) -> Template:
    # Two batched LAPACK calls at once can wait for each other's thread for ever.
    return _rounds(functools.partial(method, **options), gives_whole=False, batches=False)


def _defined_by(definition: Callable[[Op], Callable[..., Any] | None] | None) -> Template:
    """Return the template for an operation that is traced as the function that `definition` gives.

    Where that gives no function, the operation counts as one without a rule.
    """
    return _rule(
        Kind.UNKNOWN,
        rounds=elementwise.unknown_operation,
        widen=widths.as_traced,
        batches=False,
        definition=definition,
    )


def _equals(function: Callable[..., Any]) -> Template:
    """Return the template for an operation that equals `function(*operands, **parameters)`."""
    return _defined_by(lambda op: functools.partial(function, **op.params))


def _each(names: str, template: Template, call: Callable[..., Any] | None = None) -> dict[str, Rule]:
    """Return rows whose examples are `call(f, a, b)`, with `f` the function of `jax.lax` of that name.

    By default `f` is called on as many of the matrices as it needs, within the rule's domain.
    """
    use = call or functools.partial(examples.elementwise, domain=template.keywords.get("domain"))

    def example(name: str) -> Example:
        return lambda a, b: use(examples.lax_function(name), a, b)

    return {name: template(example(name)) for name in names.split()}


def _all(names: str, rule: Rule) -> dict[str, Rule]:
    """Return rows that share one example, which uses them all."""
    return dict.fromkeys(names.split(), rule)


def _kind_of_cast(op: Op) -> Kind:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    if source in (target, np.bool_):
        return Kind.EXACT
    if target == np.bool_:
        return Kind.DECISION
    if not is_inexact(target) or target in widths.TINY:
        return Kind.QUANTISER if is_inexact(source) else Kind.EXACT
    if is_inexact(source):
        return Kind.ROUNDING if widths.unit_roundoff(target) > widths.unit_roundoff(source) else Kind.EXACT
    return Kind.ROUNDING if target in widths.HALF else Kind.EXACT


def _rounds_if_complex(otherwise: Kind) -> Callable[[Op], Kind]:
    return lambda op: Kind.ROUNDING if op.inputs[0].dtype.kind == "c" else otherwise


def _kind_of_sort(op: Op) -> Kind:
    """Count a sort as a decision only if it carries other arrays along. Sorted values move smoothly."""
    has_float_key = any(is_inexact(key.dtype) for key in op.inputs[: op.params["num_keys"]])
    return Kind.DECISION if has_float_key and len(op.inputs) > 1 else Kind.EXACT


def _has_only_arrays(op: Op) -> bool:
    return all(var.dtype is not None for var in (*op.inputs, *op.outputs))


def _horner(x: Any, *coefficients: Any, unroll: int | None = None) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _reciprocal(x: Any, *, approx: bool, full_range: bool = True) -> Any:
    """Compute Pallas's reciprocal, whose approximation is bfloat16 wherever the kernel is interpreted."""
    return (1 / x.astype(jnp.bfloat16)).astype(jnp.float32) if approx else 1 / x


_EXACT = _rule(Kind.EXACT)
_FUSED = _rounds(functools.partial(elementwise.function, roundoffs=ROUNDING, operands_round=True))
_ELIMINATION = _factorisation(factorisations.elimination)
_ROTATION = _factorisation(factorisations.rotation)
_QR = _factorisation(factorisations.rotation, mixed=(-2,))
_IMPLEMENTED = _defined_by(lambda op: jax_internals.own_implementation(op.primitive, op.params))

UNKNOWN = _defined_by(None)(lambda a, b: jax.pure_callback(np.subtract, jax.typeof(a), a, b))
"""The rule of an operation that has none: a callback, a custom call, a new primitive."""

RULES: dict[str, Rule] = {
    # Moving, choosing and relabelling values.
    **_each("clamp is_finite neg optimization_barrier", _EXACT),
    **_each("conj imag real", _EXACT, lambda f, a, b: f(as_complex(a, b))),
    **_each("cummax cummin", _EXACT, lambda f, a, b: f(a, 1)),
    **_each("reduce_max reduce_min rev", _EXACT, lambda f, a, b: f(a, (1,))),
    **_each("concatenate stack", _EXACT, lambda f, a, b: f([a, b], 0)),
    **_each("max min", _rule(Kind.EXACT, commutes=True)),
    "broadcast_in_dim": _EXACT(lambda a, b: a[None]),
    "broadcast_to": _EXACT(in_kernel(lambda pallas, x: pallas.broadcast_to(x[:1], x.shape))),
    "complex": _EXACT(as_complex),
    "copy": _EXACT(lambda a, b: jnp.copy(a)),
    "device_put": _EXACT(lambda a, b: jax.device_put(a)),
    "dynamic_slice": _EXACT(lambda a, b: lax.dynamic_slice(a, (1, 2), (3, 4))),
    "dynamic_update_slice": _EXACT(lambda a, b: lax.dynamic_update_slice(a, b[:2], (1, 0))),
    "empty": _EXACT(lambda a, b: lax.empty((0,), a.dtype)),
    "empty2": _EXACT(lambda a, b: private("lax.lax.empty2")(a.dtype, memory_space=jax.memory.Space.Device)),
    "gather": _EXACT(lambda a, b: a[small_integers(b)[0]]),
    "iota": _EXACT(lambda a, b: lax.iota(a.dtype, 8)),
    "pad": _EXACT(lambda a, b: jnp.pad(a, 1)),
    "reduce_window_max": _EXACT(lambda a, b: pool(a)),
    "reduce_window_min": _EXACT(lambda a, b: pool(a, math.inf, lax.min)),
    "reshape": _EXACT(lambda a, b: a.ravel()),
    "select_n": _EXACT(lambda a, b: jnp.where(a > 0, a, b)),
    "slice": _EXACT(lambda a, b: lax.slice(a, (1, 2), (3, 4))),
    "split": _EXACT(lambda a, b: jnp.split(a, 2)),
    "squeeze": _EXACT(lambda a, b: a[:1].squeeze()),
    "stop_gradient": _EXACT(lambda a, b: lax.stop_gradient(a)),
    "tile": _EXACT(lambda a, b: lax.tile(a, (2, 1))),
    "transpose": _EXACT(lambda a, b: a.T),
    "unstack": _EXACT(lambda a, b: jnp.unstack(a[:2])),
    "xla_metadata_value": _EXACT(
        lambda a, b: import_module("jax.experimental.xla_metadata").set_xla_metadata(a * b, tag="x")
    ),
    **_each("nextafter", _rule(Kind.EXACT, widen=widths.as_traced)),
    "bitcast_convert_type": Rule(lambda a, b: a.view(jnp.uint16), Kind.EXACT, widen=widths.as_traced),
    "scatter": Rule(
        lambda a, b: a.at[1].set(b[0]),
        lambda op: Kind.UNKNOWN if op.hidden else Kind.EXACT,
        widen=widths.scatter(lax.scatter),
    ),
    "scatter-max": _EXACT(
        lambda a, b: a.at[small_integers(b)[0]].max(b), widen=widths.scatter(lax.scatter_max)
    ),
    "scatter-min": _EXACT(
        lambda a, b: a.at[small_integers(b)[0]].min(b), widen=widths.scatter(lax.scatter_min)
    ),
    "name": Rule(
        lambda a, b: ad_checkpoint.checkpoint_name(a, "kept"),
        lambda op: Kind.ROUNDING if op.params["name"] == NARROWED else Kind.EXACT,
        elementwise.narrowed_argument,
    ),
    # Moving values between devices.
    **_each("all_gather pmax pmin", _EXACT, lambda f, a, b: on_devices(lambda x: f(x, AXIS))(a, b)),
    "all_gather_invariant": _EXACT(on_devices(lambda x: jax_internals.all_gather_invariant(x, AXIS))),
    **_all(
        "all_gather_reduced preduced reduced_vary_cast reduced_vary_cast_p",
        _EXACT(examples.reduced_types, batches=False),
    ),
    "all_to_all": _EXACT(on_devices(lambda x: lax.all_to_all(x, AXIS, 1, 0, tiled=True))),
    "axis_index": _EXACT(on_devices(lambda x: lax.axis_index(AXIS)[None])),
    "ppermute": _EXACT(on_devices(lambda x: lax.ppermute(x, AXIS, [(0, 1), (1, 0)]))),
    "pvary": _EXACT(on_devices(lambda x: lax.pmax(x, AXIS) < x)),
    "reshard": _EXACT(lambda a, b: examples.reshard(a)),
    "sharding_constraint": _EXACT(lambda a, b: lax.with_sharding_constraint(a, examples.sharding())),
    "layout_constraint": _EXACT(lambda a, b: examples.with_layout(a, "with_layout_constraint")),
    # Integers and random bits.
    **_each(
        "clz mulhi population_count shift_left shift_right_arithmetic shift_right_logical",
        _EXACT,
        lambda f, a, b: examples.elementwise(f, small_integers(a), small_integers(b)),
    ),
    **_each("reduce_and reduce_or reduce_xor", _EXACT, lambda f, a, b: f(a > 0, (1,))),
    **_all("and not or xor", _EXACT(lambda a, b: ~(a > 0) & (b > 0) | (a > 1) ^ (b > 1))),
    **_all(
        "random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap",
        _EXACT(examples.key_operations),
    ),
    **{
        name: _EXACT(functools.partial(examples.hash_words, name, words))
        for name, words in {"threefry2x32": 4, "threefry4x32": 8, "philox2x32": 3, "philox4x32": 6}.items()
    },
    "lu_pivots_to_permutation": _EXACT(
        lambda a, b: lax.linalg.lu_pivots_to_permutation(small_integers(a)[0].astype(jnp.int32), len(a))
    ),
    "platform_index": _EXACT(lambda a, b: lax.platform_dependent(a, cpu=jnp.sin, default=jnp.cos)),
    # Arithmetic.
    **_each("add", _rounds(elementwise.add, commutes=True, neutral=0)),
    "add_any": _rounds(elementwise.add, commutes=True)(lambda a, b: jax.vjp(lambda x: (x, x), a)[1]((a, b))),
    **_each("sub", _rounds(elementwise.add, neutral=0)),
    "mul": _rounds(elementwise.scale, commutes=True, neutral=1)(
        lambda a, b: (a * b, as_complex(a, b) * 1.1j)
    ),
    **_each("div", _rounds(elementwise.scale)),
    **_each("square", _rounds(elementwise.integer_power)),
    "integer_pow": _rounds(elementwise.integer_power)(lambda a, b: (a**3, a**-2)),
    "pow": _rounds(elementwise.power)(lambda a, b: positive(a) ** b),
    **_each("sqrt", _rounds(elementwise.square_root, domain=_POSITIVE)),
    "abs": Rule(
        lambda a, b: (abs(a), abs(as_complex(a, b))), _rounds_if_complex(Kind.EXACT), elementwise.modulus
    ),
    **_each("fmuladd one_minus_square", _FUSED),
    # XLA has none in half precision on a CPU.
    **_each("fma", _FUSED, lambda f, a, b: f(*(x.astype(jnp.float32) for x in (a, b, a.T)))),
    "convert_element_type": Rule(
        lambda a, b: [a.astype(x) for x in (jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int32)],
        _kind_of_cast,
        elementwise.cast,
        decisions.to_grid,
        widen=widths.cast,
    ),
    # Functions of single elements.
    **_each("exp expm1 exp2m1 tan asinh atan atan2 tanpi atanpi atan2pi", _function()),
    # XLA computes these from exp(x ln 2) and from exp(x - ln 2), whose argument rounds.
    **_each("exp2 sinh cosh", _function(operands_round=True)),
    **_each("cbrt", _function(excess=elementwise.excess_of_cbrt)),
    **_each("log log2 rsqrt", _function(_POSITIVE)),
    **_each("log1p", _function((-1.0, math.inf), excess=elementwise.excess_of_log1p)),
    **_each("log2p1", _function((-1.0, math.inf))),
    **_each("acosh", _function((1.0, math.inf))),
    **_each("sin cos sinpi cospi tanh erf", _function(bounds=_UNIT)),
    **_each("asin acos asinpi acospi", _function(_UNIT)),
    **_each("atanh", _function(_UNIT, excess=elementwise.excess_of_atanh)),
    # In half precision XLA expands it into operations that each round.
    **_each("logistic", _function(bounds=(0.0, 1.0), method=elementwise.gate, half_roundoffs=2 * ROUNDING)),
    **_each("erfc", _function(bounds=(0.0, 2.0), method=elementwise.gate, operands_round=True)),
    **_each("erf_inv", _function(_UNIT, roundoffs=ELEMENTARY, operands_round=True)),
    **_each("lgamma digamma", _function(roundoffs=SPECIAL, least=1.0)),
    **_each("bessel_i0e bessel_i1e", _function(roundoffs=SPECIAL, operands_round=True)),
    "zeta": _function(roundoffs=SPECIAL, operands_round=True)(
        lambda a, b: lax.zeta(1 + positive(a), positive(b))
    ),
    "polygamma": _function(roundoffs=SPECIAL, excess=elementwise.excess_of_polygamma)(
        lambda a, b: lax.polygamma(1 + small_integers(a).astype(a.dtype), positive(b))
    ),
    **_each(
        "igamma igammac",
        _function(method=elementwise.incomplete_function),
        lambda f, a, b: f(positive(a), positive(b)),
    ),
    "igamma_grad_a": _function(method=elementwise.incomplete_function, is_probability=False)(
        lambda a, b: lax.igamma_grad_a(positive(a), positive(b))
    ),
    "regularized_incomplete_beta": _function(method=elementwise.incomplete_function)(
        lambda a, b: lax.betainc(positive(a), positive(b), lax.logistic(a.T))
    ),
    # Sums and products of many terms.
    "dot_general": _product(sums.matrix_product)(jnp.matmul),
    "conv_general_dilated": _product(sums.convolution)(
        lambda a, b: lax.conv(a[None, None], b[None, None, :5, :5], (1, 1), "SAME")
    ),
    "ragged_dot_general": _product(sums.ragged_product, batches=False)(examples.ragged_gradients),
    "reduce_sum": _rounds(sums.reduction)(lambda a, b: lax.reduce_sum(a, (1,))),
    "reduce_window_sum": _rounds(sums.window)(lambda a, b: pool(a, 0.0, lax.add)),
    "psum": _rounds(sums.across_devices)(on_devices(lambda x: lax.psum(x, AXIS), check_vma=False)),
    "psum_invariant": _rounds(sums.across_devices)(on_devices(lambda x: lax.psum(x, AXIS))),
    "reduce_scatter": _rounds(sums.across_devices)(
        on_devices(lambda x: lax.psum_scatter(x, AXIS, tiled=True))
    ),
    "reduce_prod": _rounds(sums.multiplication)(lambda a, b: lax.reduce_prod(near_one(a), (1,))),
    "cumprod": _rounds(sums.multiplication)(lambda a, b: lax.cumprod(near_one(a), 1)),
    "scatter-mul": _rounds(functools.partial(sums.multiplication, which=2))(
        lambda a, b: a[:4].at[small_integers(b)[0]].multiply(near_one(b)),
        widen=widths.scatter(lax.scatter_mul),
    ),
    "scatter-add": _rounds(sums.scatter_add)(
        lambda a, b: a.at[small_integers(b)[0]].add(b), widen=widths.scatter(lax.scatter_add)
    ),
    "scatter-sub": _rounds(sums.scatter_add)(
        lambda a, b: a.at[small_integers(b)[0]].subtract(b), widen=widths.scatter(lax.scatter_sub)
    ),
    "cumsum": _rounds(sums.running_sum)(lambda a, b: lax.cumsum(a, 1)),
    "cumlogsumexp": _rounds(sums.running_logsumexp)(lambda a, b: lax.cumlogsumexp(a, 1)),
    "fft": _rounds(sums.fourier)(lambda a, b: jnp.fft.fft(as_complex(a, b))),
    # Linear algebra.
    **_each("cholesky lu", _ELIMINATION, lambda f, a, b: f(positive_definite(a))),
    **_each("cholesky_update", _QR, lambda f, a, b: f(jnp.triu(positive_definite(a)), b[0] / 8)),
    **_each("triangular_solve", _ELIMINATION, lambda f, a, b: f(positive_definite(a), b)),
    **_each("tridiagonal_solve", _ELIMINATION, lambda f, a, b: f(a[0] / 4, 2 + positive(a[1]), a[2] / 4, b)),
    **_each("qr", _QR),
    "geqrf": _QR(lambda a, b: jnp.linalg.qr(a, mode="raw")),
    "geqp3": _QR(lambda a, b: private("lax.linalg.geqp3")(a, jnp.zeros(len(a), jnp.int32))),
    **_each("hessenberg tridiagonal", _ROTATION, lambda f, a, b: f(a + a.T)),
    # Larger matrices take iterations, whose count decides the order and the signs of the results.
    **_each("eig schur", _ROTATION, lambda f, a, b: f(a.reshape(-1, 2, 2))),
    **_each("householder_product", _ELIMINATION, lambda f, a, b: f(*examples.reflections(a))),
    **_each("ormqr", _ELIMINATION, lambda f, a, b: f(*examples.reflections(a), b)),
    **_each("eigh", _factorisation(factorisations.rotation, realign=factorisations.align_eigenvectors)),
    **_each("svd", _factorisation(factorisations.rotation, realign=factorisations.align_singular_vectors)),
    # Decisions.
    **_each("lt le gt ge", _decides(decisions.comparison)),
    **_each("eq", _decides(decisions.plain_decision), lambda f, a, b: f(a, a.T)),
    **_all("lt_to le_to eq_to", _decides(decisions.plain_decision)(examples.total_orders)),
    # x != x is the test for NaN.
    "ne": Rule(
        lambda a, b: (a != a.T, a != a),
        lambda op: Kind.EXACT if op.inputs[0] is op.inputs[1] else Kind.DECISION,
        decides=decisions.plain_decision,
    ),
    "sign": Rule(
        lambda a, b: (lax.sign(a), lax.sign(as_complex(a, b))),
        _rounds_if_complex(Kind.DECISION),
        elementwise.modulus,
        decisions.plain_decision,
        gives_whole=True,
    ),
    **_each("floor ceil", _decides(decisions.to_grid, gives_whole=True)),
    **_each("rem", _decides(decisions.remainder), lambda f, a, b: f(a, positive(b))),
    **_each("argmax argmin", _decides(decisions.extreme_index), lambda f, a, b: f(a, 1, jnp.int32)),
    "top_k": _decides(decisions.top)(lambda a, b: lax.top_k(a, 3)),
    "approx_top_k": _decides(decisions.top)(lambda a, b: lax.approx_max_k(a, 3)),
    "sort": Rule(lambda a, b: (jnp.sort(a), jnp.argsort(a)), _kind_of_sort, decides=decisions.sort),
    "select_and_scatter_add": _decides(decisions.pooled_gradient)(lambda a, b: jax.vjp(pool, a)[1](pool(b))),
    "select_and_gather_add": _decides(decisions.pooled_gradient)(lambda a, b: jax.jvp(pool, (a,), (b,))),
    "random_poisson": _decides(decisions.plain_decision, widen=widths.as_traced)(
        lambda a, b: jax.random.poisson(key(), 8 + a[0])
    ),
    # Quantisers. Casts to integers and to float8 are among them.
    **_each("round", _rule(Kind.QUANTISER, decides=decisions.to_grid, gives_whole=True)),
    "reduce_precision": Rule(
        lambda a, b: (lax.reduce_precision(a, 5, 3), lax.reduce_precision(a, 8, 23)),
        lambda op: Kind.QUANTISER if widths.drops_bits(op) else Kind.EXACT,
        decides=decisions.to_grid,
        widen=widths.reduce_precision,
    ),
    # Operations that we look inside.
    # `vmap` cannot carry a layout in a value's type, so it is left out.
    "relayout": _equals(lambda x, dst_layout: x)(lambda a, b: examples.with_layout(a * b, "relayout")),
    "polynomial": _equals(_horner)(lambda a, b: jnp.polyval(b[0, :4], a)),
    "reciprocal": _equals(_reciprocal)(in_kernel(lambda pallas, x: pallas.reciprocal(x))),
    **_each("symmetric_product", _equals(lambda a, c, alpha, beta: alpha * (a @ a.mT) + beta * c)),
    "random_gamma": _equals(jax_internals.gamma_sampler)(
        lambda a, b: jax.random.gamma(key(), positive(a[0]))
    ),
    # JAX's high-level operations, such as `jnp.nonzero` in its newer versions.
    "call_hi_primitive": _defined_by(
        lambda op: jax_internals.expansion(op.primitive, op.params) if _has_only_arrays(op) else None
    )(lambda a, b: jax_internals.as_high_level(jnp.multiply, a, b)),
    "pallas_call": _defined_by(
        lambda op: jax_internals.interpreted_kernel(op.params) if op.params["interpret"] else None
    )(in_kernel(lambda pallas, x: x @ x)),
    **_all(
        """bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
        bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general bcsr_extract
        bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_todense csr_fromdense csr_matmat
        csr_matvec csr_todense""",
        _defined_by(lambda op: jax_internals.sparse_implementation(op.name, op.params))(
            examples.sparse_operations
        ),
    ),
    "todense": _IMPLEMENTED(examples.sparse_operations),
    # Equinox's primitives, and the linear solve that lineax builds on them.
    **_all(
        """announce_jaxpr maybe_set nonbatchable nondifferentiable_backward nontraceable select_if_vmap
        unvmap_all unvmap_any unvmap_max vprim""",
        _IMPLEMENTED(examples.equinox_operations),
    ),
    "linear_solve": _IMPLEMENTED(examples.lineax_solve),
}

# The column of the exact arithmetic. A row that is not named here needs nothing.
_EXACT_METHODS: dict[str, ExactMethod] = {
    """copy device_put layout_constraint name optimization_barrier reshard sharding_constraint stop_gradient
    xla_metadata_value""": algebra.identity,
    "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack transpose unstack": indexing.move,
    "tile": indexing.tile,
    "dynamic_slice dynamic_update_slice": indexing.move_window,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "scatter-add scatter-sub": indexing.scatter_add,
    "select_n": algebra.select,
    "convert_element_type": algebra.cast,
    "add add_any": algebra.add,
    "sub": algebra.subtract,
    "neg": algebra.negate,
    "mul": algebra.multiply,
    "div": algebra.divide,
    "integer_pow": algebra.integer_power,
    "pow": algebra.power,
    "abs": algebra.absolute,
    "max": algebra.maximum,
    "min": algebra.minimum,
    "lt le gt ge eq ne": algebra.comparison,
    "and": algebra.both,
    "or": algebra.either,
    "xor": algebra.just_one,
    "not": algebra.opposite,
    "real imag": algebra.complex_part,
    **{
        name: getattr(algebra, name)
        for name in """clamp cos erf erfc exp expm1 log log1p logistic one_minus_square rsqrt sign sin sqrt
        square tanh""".split()
    },
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz complex conj cosh digamma
    erf_inv exp2 floor igamma igammac is_finite lgamma log2 nextafter polygamma population_count
    reduce_precision rem round shift_left shift_right_arithmetic shift_right_logical sinh tan
    zeta""": ExactStep.unknown_elements,
    "reduce_sum": reductions.total,
    "cumsum": reductions.running_total,
    "cumlogsumexp": reductions.running_logsumexp,
    "reduce_window_sum": reductions.window_total,
    "dot_general": reductions.matrix_product,
    "conv_general_dilated": reductions.convolution,
    "reduce_prod": reductions.product,
    "cumprod": reductions.running_product,
    "reduce_and reduce_or": reductions.all_or_any,
    "reduce_max reduce_min": reductions.extreme,
    "argmax argmin": reductions.extreme_index,
}
RULES |= {
    name: dataclasses.replace(RULES[name], exact=method)
    for names, method in _EXACT_METHODS.items()
    for name in names.split()
}

_CONTROL = "cond custom_linear_solve scan shard_map while"

WITHOUT_RULE = {
    "Control flow, which the interpreter follows itself.": _CONTROL,
    "They run code that we cannot see. `register_rule` can say what it computes.": """
        call_exported cudnn_fusion ffi_call io_callback pure_callback spsolve tpu_custom_call""",
    "They call a program in a way of their own, and the report says that it was not followed.": """
        call_hi_primitive_linearized core_map custom_transpose_call jaxpr_call linear_call
        mpmd_map reduce reduce_window remat_opt select_and_scatter vmap xla_pmap""",
    "Refs, which become plain values before a program is read.": """
        accum_grad_in_ref addupdate atomic_cas atomic_rmw empty_ref free_ref freeze get masked_load
        masked_swap new_ref pin run_scoped run_state swap unpin""",
    "They give no array, so nothing needs them and they are dropped.": """
        after_all check create_token dce_sink debug_callback debug_print delay inspect_sharding
        shape_assertion""",
    "On integers and keys alone, every operation is exact with or without a rule.": """
        dim_as_value dimension_size from_edtype iota_2x32_shape max_contiguous multiple_of num_programs
        program_id pxor raw_bits rng_bit_generator to_edtype""",
    "It draws other numbers in every run, so no check can repeat it.": "rng_uniform",
    "JAX makes them only in the course of differentiating or lowering, or no longer at all.": """
        create_linear custom_jvp_call_jaxpr custom_lin full_to_shard pgather random_gamma_grad
        shard_to_full stage tie unreachable zeros_like""",
    "JAX's experimental boxes and logs, which hold values outside the program.": """
        box_get box_set log_extend log_read new_box new_log""",
    "They run only on a GPU or a TPU, where we have not measured them.": """
        add_dependency assume_for_verification bias_bwd bias_fwd bitcast coo_spmm coo_spmv csr_spmm csr_spmv
        dma_start dma_wait dot_general_ext dot_product_attention_bwd dot_product_attention_bwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd dot_product_attention_fwd_wrapper
        eigh_jacobi get_barrier_semaphore get_global pbroadcast pbroadcast_dynamic precv
        pretend_for_verification prng_join prng_random_bits prng_seed prng_split psend ragged_all_to_all
        remove_memory_space repeat roll scaled_dot scaled_matmul scaled_matmul_wrapper semaphore_read
        semaphore_signal semaphore_wait with_memory_space_constraint""",
    "Asynchronous halves of an operation, whose values are futures that cannot be given noise.": """
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        dynamic_update_slice_async_done dynamic_update_slice_async_start pbroadcast_done pbroadcast_start
        ppermute_done ppermute_start psum_done psum_invariant_start psum_start reduce_scatter_done
        reduce_scatter_start unreduced_psum_start unreduced_reduce_scatter_start""",
    "Collectives of jax 0.12 that we have not yet met in a program.": "pmax_scatter pmin_scatter",
    "They take or give unreduced values, so `trace` refuses the program.": """
        unreduced_pmax unreduced_pmin unreduced_psum unreduced_reduce_scatter vary_unreduced_cast
        vary_unreduced_cast_p""",
}
"""The primitives of jax 0.8.0, 0.10.2 and 0.12.2 that have no rule, by the reason why."""

_registered: dict[str, Callable[..., Any]] = {}


def register_rule(target: Any, function: Callable[..., Any]) -> None:
    """Have your own primitive or FFI call measured as `function`, a plain JAX function that it should equal.

    `target` is the primitive, its name, or the name of the FFI target. `function` takes the operands, and
    the primitive's parameters or the call's attributes as keywords.
    """
    __tracebackhide__ = True
    name = getattr(target, "name", target)
    if not isinstance(name, str) or not callable(function):
        raise TypeError("register_rule takes a primitive or the name of an FFI target, and then a function.")
    if name in (*RULES, *jax_internals.CALLS, *_CONTROL.split(), "ffi_call"):
        raise ValueError(f"{name} has a built-in rule, which cannot be replaced.")
    _registered[name] = function


def rule_of(op: Op) -> Rule:
    return RULES.get(op.name, UNKNOWN)


def kind_of(op: Op) -> Kind:
    """Return how an operation that is not control flow responds to rounding."""
    takes_floats = any(is_inexact(var.dtype) for var in op.inputs)
    gives_floats = any(is_inexact(var.dtype) for var in op.outputs)
    if not (takes_floats or gives_floats):
        return Kind.EXACT
    kind = rule_of(op).kind
    kind = kind if isinstance(kind, Kind) else kind(op)
    return Kind.UNKNOWN if kind is Kind.ROUNDING and not gives_floats else kind


def is_exact(op: Op) -> bool:
    """Return whether an operation makes no error of its own: it moves or picks values, or is control flow."""
    return bool(op.bodies) or kind_of(op) is Kind.EXACT


def is_exact_or_cast(op: Op) -> bool:
    return is_exact(op) or op.name in moves.CASTS


def registered_name(op: Op) -> str | None:
    """Return the name under which the user has registered a function for this operation, if any."""
    name = jax_internals.target_of(op.name, op.params)[0]
    return name if name in _registered else None


def definition_of(op: Op) -> Callable[..., Any] | None:
    """Return the plain JAX function that should be traced in an operation's place, if there is one."""
    name, params = jax_internals.target_of(op.name, op.params)
    if name in _registered:
        return functools.partial(_registered[name], **params)
    definition = rule_of(op).definition
    return definition(op) if definition else None
