"""The table: one `Rule` for each primitive. To teach the framework a new primitive, add a row here."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from ...comparison.tolerances import is_inexact
from ...programs import jax_internals
from ...programs.program import Op
from ...programs.trace import NARROWED
from . import decisions, elementwise, factorisations, sums, widths
from .elementwise import ELEMENTARY, SPECIAL
from .rule import ROUNDING, Interval, Kind, Method, Rule

_POSITIVE, _UNIT = (0.0, math.inf), (-1.0, 1.0)
_EXACT = Rule(Kind.EXACT)


def _rounds(method: Method, **more: Any) -> Rule:
    return Rule(Kind.ROUNDING, rounds=method, **more)


def _decides(method: Method, **more: Any) -> Rule:
    return Rule(Kind.DECISION, decides=method, **more)


def _function(
    domain: Interval | None = None,
    bounds: Interval | None = None,
    method: Callable[..., Any] = elementwise.function,
    **options: Any,
) -> Rule:
    """A function of single elements. `options` are those of `elementwise.function`."""
    return _rounds(functools.partial(method, **options), domain=domain, bounds=bounds, gives_whole=False)


def _factorisation(method: Method) -> Rule:
    # Two batched LAPACK calls at once can wait for each other's thread for ever.
    return _rounds(method, gives_whole=False, batches=False)


def _defined(definition: Callable[[Op], Callable[..., Any] | None]) -> Rule:
    return dataclasses.replace(UNKNOWN, definition=definition)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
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
    """Sorted values alone move smoothly. Only what is carried along with them jumps."""
    has_float_key = any(is_inexact(key.dtype) for key in op.inputs[: op.params["num_keys"]])
    return Kind.DECISION if has_float_key and len(op.inputs) > 1 else Kind.EXACT


UNKNOWN = Rule(Kind.UNKNOWN, rounds=elementwise.cautious, widen=widths.as_traced, batches=False)
"""The rule of an operation that has none: a callback, a custom call, a new primitive."""

RULES: dict[str, Rule] = {
    # Moving, choosing and relabelling values.
    **_each(
        """broadcast_in_dim broadcast_to clamp complex concatenate conj copy cummax cummin device_put
        dynamic_slice dynamic_update_slice empty empty2 gather imag iota is_finite neg optimization_barrier
        pad real reduce_max reduce_min reduce_window_max reduce_window_min reshape rev select_n slice split
        squeeze stack stage stop_gradient tile transpose unstack zeros_like""",
        _EXACT,
    ),
    **_each("max min", Rule(Kind.EXACT, commutes=True)),
    **_each("bitcast_convert_type nextafter", Rule(Kind.EXACT, widen=widths.as_traced)),
    "scatter": Rule(lambda op: Kind.UNKNOWN if op.hidden else Kind.EXACT, widen=widths.scatter(lax.scatter)),
    "scatter-max": Rule(Kind.EXACT, widen=widths.scatter(lax.scatter_max)),
    "scatter-min": Rule(Kind.EXACT, widen=widths.scatter(lax.scatter_min)),
    "name": Rule(
        lambda op: Kind.ROUNDING if op.params["name"] == NARROWED else Kind.EXACT,
        elementwise.narrowed_argument,
    ),
    # Moving values between devices.
    **_each(
        """all_gather all_gather_invariant all_gather_reduced all_to_all axis_index layout_constraint
        pbroadcast pmax pmin ppermute preduced pvary reshard sharding_constraint""",
        _EXACT,
    ),
    # Integers and random bits.
    **_each(
        """and clz lu_pivots_to_permutation not or platform_index population_count random_bits random_clone
        random_fold_in random_seed random_split random_unwrap random_wrap reduce_and reduce_or reduce_xor
        shift_left shift_right_arithmetic shift_right_logical threefry2x32 xor""",
        _EXACT,
    ),
    # Arithmetic.
    "add": _rounds(elementwise.add, commutes=True, neutral=0),
    "add_any": _rounds(elementwise.add, commutes=True),
    "sub": _rounds(elementwise.add, neutral=0),
    "mul": _rounds(elementwise.scale, commutes=True, neutral=1),
    "div": _rounds(elementwise.scale),
    **_each("integer_pow square", _rounds(elementwise.integer_power)),
    "pow": _rounds(elementwise.power),
    "sqrt": _rounds(elementwise.square_root, domain=_POSITIVE),
    "abs": Rule(_rounds_if_complex(Kind.EXACT), elementwise.modulus),
    **_each(
        "fma fmuladd one_minus_square",
        _rounds(functools.partial(elementwise.function, roundoffs=ROUNDING, operands_round=True)),
    ),
    "convert_element_type": Rule(_kind_of_cast, elementwise.cast, decisions.to_grid, widen=widths.cast),
    # Functions of single elements.
    **_each("exp expm1 exp2m1 tan sinh cosh asinh atan atan2 cbrt tanpi atanpi atan2pi log2p1", _function()),
    "exp2": _function(operands_round=True),  # It is lowered as exp(x ln 2).
    **_each("log log2 rsqrt", _function(_POSITIVE)),
    "log1p": _function((-1.0, math.inf)),
    "acosh": _function((1.0, math.inf)),
    **_each("sin cos sinpi cospi tanh erf", _function(bounds=_UNIT)),
    **_each("asin acos atanh asinpi acospi", _function(_UNIT)),
    # In half precision XLA expands it into operations that each round.
    "logistic": _function(bounds=(0.0, 1.0), method=elementwise.gate, half_roundoffs=2 * ROUNDING),
    "erfc": _function(bounds=(0.0, 2.0), method=elementwise.gate, operands_round=True),
    "erf_inv": _function(_UNIT, roundoffs=ELEMENTARY, operands_round=True),
    **_each("lgamma digamma", _function(roundoffs=SPECIAL, least=1.0)),
    **_each(
        "bessel_i0e bessel_i1e polygamma zeta random_gamma_grad",
        _function(roundoffs=SPECIAL, operands_round=True),
    ),
    **_each("igamma igammac regularized_incomplete_beta", _function(method=elementwise.incomplete)),
    "igamma_grad_a": _function(method=elementwise.incomplete, is_probability=False),
    # Sums and products of many terms.
    "dot_general": _rounds(sums.matrix_product, widen=widths.at_highest_precision, on_matrix_unit=True),
    "conv_general_dilated": _rounds(sums.convolution, widen=widths.at_highest_precision, on_matrix_unit=True),
    "ragged_dot_general": _rounds(
        sums.ragged_product, widen=widths.at_highest_precision, on_matrix_unit=True, batches=False
    ),
    "reduce_sum": _rounds(sums.reduction),
    "reduce_window_sum": _rounds(sums.window),
    **_each("psum psum_invariant reduce_scatter", _rounds(sums.across_devices)),
    **_each("reduce_prod cumprod", _rounds(sums.multiplication)),
    "scatter-mul": _rounds(
        functools.partial(sums.multiplication, which=2), widen=widths.scatter(lax.scatter_mul)
    ),
    "scatter-add": _rounds(sums.scatter_add, widen=widths.scatter(lax.scatter_add)),
    "scatter-sub": _rounds(sums.scatter_add, widen=widths.scatter(lax.scatter_sub)),
    "cumsum": _rounds(sums.running_sum),
    "cumlogsumexp": _rounds(sums.running_logsumexp),
    "fft": _rounds(sums.fourier),
    # Linear algebra.
    **_each(
        "cholesky cholesky_update lu triangular_solve tridiagonal_solve",
        _factorisation(factorisations.eliminated),
    ),
    **_each("qr geqrf geqp3", _factorisation(functools.partial(factorisations.rotated, mixed=(-2,)))),
    **_each(
        "householder_product ormqr eig schur hessenberg tridiagonal", _factorisation(factorisations.rotated)
    ),
    "eigh": _factorisation(functools.partial(factorisations.rotated, realign=factorisations.eigenvectors)),
    "svd": _factorisation(functools.partial(factorisations.rotated, realign=factorisations.singular_vectors)),
    # Decisions.
    **_each("lt le gt ge", _decides(decisions.comparison)),
    **_each("eq lt_to le_to eq_to", _decides(decisions.replayed)),
    # x != x is the test for NaN.
    "ne": Rule(
        lambda op: Kind.EXACT if op.inputs[0] is op.inputs[1] else Kind.DECISION, decides=decisions.replayed
    ),
    "sign": Rule(
        _rounds_if_complex(Kind.DECISION), elementwise.modulus, decisions.replayed, gives_whole=True
    ),
    **_each("floor ceil", _decides(decisions.to_grid, gives_whole=True)),
    "rem": _decides(decisions.remainder),
    **_each("argmax argmin", _decides(decisions.extreme_index)),
    **_each("top_k approx_top_k", _decides(decisions.top)),
    "sort": Rule(_kind_of_sort, decides=decisions.sort),
    **_each("select_and_scatter_add select_and_gather_add", _decides(decisions.pooled_gradient)),
    # Quantisers. Casts to integers and to float8 are among them.
    "round": Rule(Kind.QUANTISER, decides=decisions.to_grid, gives_whole=True),
    "reduce_precision": Rule(
        lambda op: Kind.QUANTISER if widths.drops_bits(op) else Kind.EXACT,
        decides=decisions.to_grid,
        widen=widths.reduced_precision,
    ),
    # Operations that we look inside.
    "pallas_call": _defined(
        lambda op: jax_internals.interpreted_kernel(op.params) if op.params["interpret"] else None
    ),
    **_each(
        """bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
        bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general bcsr_extract
        bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_todense csr_fromdense csr_matmat
        csr_matvec csr_todense""",
        _defined(lambda op: jax_internals.sparse_implementation(op.name, op.params)),
    ),
    # Equinox's primitives, and the linear solve that lineax builds on them.
    **_each(
        """announce_jaxpr maybe_set nonbatchable nondifferentiable_backward nontraceable select_if_vmap
        unvmap_all unvmap_any unvmap_max vprim linear_solve""",
        _defined(lambda op: jax_internals.own_implementation(op.primitive, op.params)),
    ),
}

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
    if name in (*RULES, *jax_internals.CALLS, "scan", "while", "cond", "shard_map", "ffi_call"):
        raise ValueError(f"{name} has a built-in rule, which cannot be replaced.")
    _registered[name] = function


def rule_of(op: Op) -> Rule:
    return RULES.get(op.name, UNKNOWN)


def kind_of(op: Op) -> Kind:
    """How an operation that is not control flow responds to rounding."""
    takes_floats = any(is_inexact(var.dtype) for var in op.inputs)
    gives_floats = any(is_inexact(var.dtype) for var in op.outputs)
    if not (takes_floats or gives_floats):
        return Kind.EXACT
    kind = rule_of(op).kind
    kind = kind if isinstance(kind, Kind) else kind(op)
    return Kind.UNKNOWN if kind is Kind.ROUNDING and not gives_floats else kind


def definition_of(op: Op) -> Callable[..., Any] | None:
    """The plain JAX function that should be traced in an operation's place, if there is one."""
    name, params = jax_internals.target_of(op.name, op.params)
    if name in _registered:
        return functools.partial(_registered[name], **params)
    definition = rule_of(op).definition
    return definition(op) if definition else None
