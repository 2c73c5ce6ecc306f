"""PyTorch's operations as JAX functions, under their names in ATen.

Each takes the `Slot` of its first result and then the operation's own arguments, and the caller casts what it
returns. Half precision is rounded where PyTorch's kernels round it. An operation that is not here is replaced
by PyTorch's own decomposition of it, so a row is needed only for a basic operation, or for a fused one that a
port is likely to spell out.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .resizing import RESIZING
from .tape import Slot, at_least_float32

Operation = Callable[..., Any]


def _upcast(x: Any) -> Any:
    return x.astype(at_least_float32(x.dtype)) if isinstance(x, jax.Array) else x


def _cast(x: Any, dtype: Any) -> Any:
    """Give an operand the dtype that PyTorch's kernel reads it in.

    A Python number is left to JAX, which also rounds it to the precision of the array beside it.
    """
    if isinstance(x, jax.Array):
        return x if x.dtype == dtype else x.astype(dtype)
    return float(x) if isinstance(x, int) and abs(x) >= 2**31 and jnp.issubdtype(dtype, jnp.inexact) else x


def _elementwise(function: Operation) -> Operation:
    """Make a row for one elementwise operation. Its operands are first cast to the dtype of its result."""
    return lambda out, *operands: function(*(_cast(x, out.dtype) for x in operands))


def _scaling(function: Operation) -> Operation:
    """Make a row for a product or quotient. A single number on its right is not rounded to half precision."""

    def operation(out: Slot, a: Any, b: Any) -> Any:
        if np.size(b) > 1 or getattr(b, "dtype", None) == out.dtype:
            return _elementwise(function)(out, a, b)
        return _in_float32(function)(out, _cast(a, out.dtype), b)

    return operation


def _comparison(function: Operation) -> Operation:
    """Make a row for a comparison. A tensor without axes yields to the other's dtype, as a number does."""

    def operation(out: Slot, a: Any, b: Any) -> Any:
        floats = [x for x in (a, b) if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)]
        if not floats:
            return function(a, b)
        dtype = jnp.result_type(*([x for x in floats if x.ndim] or floats))
        return function(_cast(a, dtype), _cast(b, dtype))

    return operation


def _in_float32(function: Operation) -> Operation:
    """Make a row for a function that computes in float32 or wider, so that only its result is rounded to half
    precision.
    """

    def operation(out: Slot, *operands: Any, **options: Any) -> Any:
        dtype = at_least_float32(out.dtype)
        return function(*(_cast(x, dtype) for x in operands), **options)

    return operation


def _without_slot(function: Operation) -> Operation:
    return lambda out, *args, **keywords: function(*args, **keywords)


def _with_alpha(function: Operation) -> Operation:
    def operation(out: Slot, a: Any, b: Any, alpha: Any = 1) -> Any:
        if alpha == 1:
            return _elementwise(function)(out, a, b)
        a, b, alpha = (jnp.asarray(x, out.dtype) for x in (a, b, alpha))
        return _in_float32(lambda a, b, alpha: function(a, alpha * b))(out, a, b, alpha)

    return operation


def _divide(out: Slot, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc" and out.dtype.kind in "iu":
        return lax.div(*jnp.broadcast_arrays(jnp.asarray(a, out.dtype), jnp.asarray(b, out.dtype)))
    forms = {None: jnp.divide, "floor": jnp.floor_divide, "trunc": lambda a, b: jnp.trunc(a / b)}
    return _scaling(forms[rounding_mode])(out, a, b)


def _power(base: Any, exponent: Any) -> Any:
    if jnp.issubdtype(jnp.result_type(base, exponent), jnp.integer) and isinstance(exponent, jax.Array):
        # A negative power of an integer is rounded towards zero.
        return jnp.where((exponent < 0) & (abs(base) != 1), 0, base ** abs(exponent))
    is_whole = isinstance(exponent, float) and exponent.is_integer()
    return base ** (int(exponent) if is_whole else exponent)


def _sign(x: Any) -> Any:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def _axes(x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...] | None:
    """Convert PyTorch's `dim` to JAX's `axis`.

    None and an empty list both mean every axis, and PyTorch lets a scalar be reduced along axis 0.
    """
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(dims) if dims and x.ndim else None


def _reduction(function: Operation) -> Operation:
    return _in_float32(lambda x, dim=None, keepdim=False: function(x, _axes(x, dim)))


def _logical_reduction(function: Operation) -> Operation:
    """For these, an empty list of axes means none."""
    return lambda out, x, dim=None, keepdim=False: function(x, () if dim in ([], ()) else _axes(x, dim))


def _mean(x: Any, axes: tuple[int, ...] | None) -> Any:
    count = x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keepdims=True) / count


def _moments(x: Any, axes: tuple[int, ...] | None) -> tuple[Any, Any, Any]:
    """Return the mean, the deviations from it, and the biased variance."""
    centred = x - (mean := _mean(x, axes))
    return mean, centred, _mean(centred * centred, axes)


def _variance_and_mean(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    if jnp.iscomplexobj(x):
        raise NotImplementedError
    mean, _, variance = _moments(_upcast(x), _axes(x, dim))
    count, correction = x.size // max(mean.size, 1), 1 if correction is None else correction
    return variance * (count / (count - correction) if count > correction else math.nan), mean


def _extreme(reduce: Operation, index: Operation) -> Operation:
    """Make the row for `max` or `min`, of everything or along an axis."""

    def operation(out: Slot, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        x = jnp.atleast_1d(x)
        return reduce(x) if dim is None else (reduce(x, dim), index(x, dim))

    return operation


def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    order = jnp.argsort(x := jnp.atleast_1d(x), dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, chosen: Any = None) -> Any:
    """Compute `topk`. Among equal elements, those that PyTorch has `chosen` come first, in its order."""
    if not sorted:  # The order is then the kernel's own.
        raise NotImplementedError
    x = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    if chosen is None:
        order = lax.top_k(x if largest else -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x, k)[1]
    else:
        ranks = np.full(x.shape, k)
        np.put_along_axis(ranks, np.moveaxis(chosen, dim, -1), np.arange(k), -1)
        places = np.argsort(ranks, stable=True)
        order = jnp.argsort(jnp.take_along_axis(x, places, -1), descending=largest)[..., :k]
        order = jnp.take_along_axis(places, order, -1)
    return jnp.moveaxis(jnp.take_along_axis(x, order, -1), -1, dim), jnp.moveaxis(order, -1, dim)


def _view(out: Slot, x: Any, *_: Any) -> Any:
    if x.dtype != out.dtype and out.dtype != out.stored_dtype:
        raise NotImplementedError  # The bits of a 64-bit number, which JAX holds in 32.
    return (x if x.dtype == out.dtype else x.view(out.dtype)).reshape(out.shape)


def _slice(x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


def _split(x: Any, sizes: int | Sequence[int], dim: int = 0) -> Any:
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return jnp.split(x, list(map(int, cuts)), dim)


def _concatenate(out: Slot, parts: Sequence[Any], dim: int = 0) -> Any:
    """Concatenate tensors.

    PyTorch lets an empty vector stand among parts of any shape, as in a cache that is still empty.
    """
    return jnp.concatenate([x.astype(out.dtype) for x in parts if x.ndim == len(out.shape)], dim)


def _pad(x: Any, widths: Sequence[int], value: Any = 0) -> Any:
    last = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(last)) + last)


def _index(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    place, values = x.at[_index(indices)], values.astype(x.dtype)
    return place.add(values) if accumulate else place.set(values)


def _along(dim: int, index: Any) -> tuple[Any, ...]:
    """Return the places that `gather` reads and `scatter` writes.

    The index may be smaller along every axis.
    """
    places = list(jnp.indices((index := jnp.atleast_1d(index)).shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _scatter(x: Any, dim: int, index: Any, source: Any, reduce: str | None = None) -> Any:
    if np.ndim(source):
        source = source[tuple(map(slice, index.shape))]
    place: Any = jnp.atleast_1d(x).at[_along(dim, index)]
    return {None: place.set, "add": place.add, "multiply": place.multiply}[reduce](source)


def _affine(out: Slot, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    if out.dtype.kind in "iu":
        alpha, beta = int(alpha), int(beta)
    product = jnp.matmul(a, b, preferred_element_type=at_least_float32(out.dtype))
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else product + (_upcast(bias) if beta == 1 else beta * _upcast(bias))


def _softmax(x: Any, dim: int, *_: Any, may_be_empty: bool = False) -> Any:
    """Compute a softmax. With `may_be_empty`, a row that is masked entirely gives zeros."""
    x = jnp.atleast_1d(x)
    peak = lax.stop_gradient(x.max(dim, keepdims=True))
    if not may_be_empty:
        return (powers := jnp.exp(x - peak)) / powers.sum(dim, keepdims=True)
    is_empty = peak == -math.inf
    powers = jnp.exp(x - jnp.where(is_empty, 0, peak))
    return powers / jnp.where(is_empty, 1, powers.sum(dim, keepdims=True))


def _log_softmax(x: Any, dim: int, *_: Any) -> Any:
    shifted = x - jnp.atleast_1d(x).max(dim, keepdims=True)
    return shifted - jnp.log(jnp.exp(shifted).sum(dim, keepdims=True))


def _attention(q: Any, k: Any, v: Any, is_causal: bool, mask: Any, scale: float | None) -> Any:
    """Compute attention on arrays of shape [..., heads, positions, width].

    Like PyTorch's kernel, it holds its scores in float32 and rounds its probabilities.
    """
    if (group := q.shape[-3] // k.shape[-3]) > 1:
        k, v = (jnp.repeat(x, group, -3) for x in (k, v))
    scores = jnp.matmul(q, k.mT, preferred_element_type=at_least_float32(q.dtype))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = jnp.where(np.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -math.inf)
    if mask is not None:
        scores = scores + _upcast(mask)
    return jnp.matmul(_softmax(scores, -1, may_be_empty=mask is not None).astype(v.dtype), v)


def _fused_attention(
    q: Any, k: Any, v: Any, dropout: float = 0, causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> Any:
    """Compute attention, with zeros as the second result.

    Only PyTorch's backward kernel reads that, and our row for it does not.
    """
    return _attention(q, k, v, causal, attn_mask, scale), jnp.zeros(q.shape[:-1])


def _fused_attention_backward(cotangent: Any, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    *operands, _, _, _, causal = args
    return jax.vjp(lambda q, k, v: _attention(q, k, v, causal, attn_mask, scale), *operands)[1](cotangent)


def _scale_and_shift(x: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    x = x if weight is None else x * _upcast(weight).reshape(shape)
    return x if bias is None else x + _upcast(bias).reshape(shape)


def _layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    mean, centred, variance = _moments(_upcast(x), tuple(range(-len(shape), 0)))
    factor = lax.rsqrt(variance + epsilon)
    return _scale_and_shift(centred * factor, weight, bias, shape), mean, factor


def _layer_norm_backward(cotangent: Any, x: Any, shape: Sequence[int], *args: Any) -> Any:
    """Compute a layer norm's gradients.

    PyTorch's kernel sums those of the weight and the bias over the rows in their own dtype.
    """
    mean, factor, weight, bias, _ = args
    rows, axes = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    normal = (_upcast(x) - _upcast(mean)) * _upcast(factor)
    scaled = _scale_and_shift(_upcast(cotangent), weight, None, shape)
    gradients = [_upcast(factor) * (scaled - _mean(scaled, axes) - normal * _mean(scaled * normal, axes))]
    for owner, terms in ((weight, _upcast(cotangent) * normal), (bias, cotangent)):
        gradients.append(None if owner is None else lax.reduce_sum(terms.astype(owner.dtype), rows))
    return gradients


def _embedding_backward(out: Slot, cotangent: Any, ids: Any, _: int, padding: int, by_count: bool) -> Any:
    """Compute an embedding table's gradient. PyTorch's kernel adds to each row in the table's own dtype."""
    if by_count:
        cotangent = cotangent / jnp.zeros(out.shape[0], int).at[ids].add(1)[ids][..., None]
    return jnp.zeros(out.shape, out.dtype).at[ids].add(jnp.where((ids == padding)[..., None], 0, cotangent))


def _batch_norm(x: Any, weight: Any, bias: Any, *args: Any) -> Any:
    """Compute a batch norm.

    In training it also returns the new running statistics, which PyTorch's kernel writes in place.
    """
    running_mean, running_variance, is_training, momentum, epsilon = map(_upcast, args)
    shape = (-1, *[1] * (x.ndim - 2))
    if not is_training:
        factor = lax.rsqrt(running_variance + epsilon).reshape(shape)
        normal = (_upcast(x) - running_mean.reshape(shape)) * factor
        return _scale_and_shift(normal, weight, bias, shape), jnp.zeros(0), jnp.zeros(0)
    mean, centred, variance = _moments(_upcast(x), (0, *range(2, x.ndim)))
    factor, count = lax.rsqrt(variance + epsilon), x.size // x.shape[1]
    moved = (running_mean, mean), (running_variance, variance * (count / (count - 1)))
    running = [(1 - momentum) * old + momentum * new.ravel() for old, new in moved if old is not None]
    if (dtype := next(y.dtype for y in (weight, args[0], x) if y is not None)) != mean.dtype:
        # The kernel reads its statistics back after it has stored them in half precision.
        mean, factor = (_upcast(y.astype(dtype)) for y in (mean, factor))
        centred = _upcast(x) - mean
    return _scale_and_shift(centred * factor, weight, bias, shape), mean, factor, *running


def _for_each_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count if len(values) == 1 else 1)


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups = options
    count = x.ndim - 2
    stride, padding, dilation, extra = (_for_each_axis(o, count) for o in (stride, padding, dilation, extra))
    pads, spread = [(width, width) for width in padding], [1] * count
    if is_transposed:
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, x.ndim))
        full = [d * (size - 1) - p for d, size, p in zip(dilation, weight.shape[2:], padding, strict=True)]
        pads, stride, spread = [(n, n + more) for n, more in zip(full, extra, strict=True)], spread, stride
    y = lax.conv_general_dilated(x, weight, stride, pads, spread, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * count)


def _convolution_backward(cotangent: Any, x: Any, weight: Any, bias_shape: Any, *more: Any) -> Any:
    pullback = jax.vjp(lambda x, weight: _convolution(x, weight, None, *more[:-1]), x, weight)[1]
    return [*pullback(cotangent), _upcast(cotangent).sum((0, *range(2, x.ndim)))]


def _windows(x: Any, shape: Sequence[int], *options: Sequence[int]) -> dict[str, Any]:
    """Return the keywords of `lax.reduce_window` for a pool over the last two axes that gives this shape."""
    size, stride, padding, dilation = (_for_each_axis(option or options[0], 2) for option in options)
    ones = [1] * (x.ndim - 2)
    # With ceil_mode the last window reaches past the padding.
    reach = [
        (n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(shape[-2:], stride, dilation, size, strict=True)
    ]
    pads = [(p, max(end - p - n, 0)) for p, end, n in zip(padding, reach, x.shape[-2:], strict=True)]
    return {
        "window_dimensions": ones + size,
        "window_strides": ones + stride,
        "padding": [(0, 0)] * len(ones) + pads,
        "window_dilation": ones + dilation,
    }


def _max_pool(
    out: Any, x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *_: Any
) -> Any:
    """Compute a max pool, and leave the indices of the maxima to PyTorch.

    Little but its backward kernel reads them, and our row for that does not.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError
    windows = _windows(x, out.shape, size, stride, padding, dilation)
    return lax.reduce_window(x, np.array(-math.inf, x.dtype), lax.max, **windows), None


def _max_pool_backward(cotangent: Any, x: Any, size: Any, stride: Any, padding: Any, *more: Any) -> Any:
    if set(more[0]) != {1}:  # JAX cannot differentiate a dilated pool.
        raise NotImplementedError
    return jax.vjp(lambda x: _max_pool(cotangent, x, size, stride, padding)[0], x)[1](cotangent)


def _mean_pool(
    out: Any,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    has_ragged_edge: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    if has_ragged_edge or (any(padding) and not counts_padding):
        raise NotImplementedError
    total = lax.reduce_window(_upcast(x), 0.0, lax.add, **_windows(x, out.shape, size, stride, padding, (1,)))
    return total / (divisor or math.prod(_for_each_axis(size, 2)))


def _mean_pool_backward(cotangent: Any, x: Any, *options: Any) -> Any:
    return jax.vjp(lambda x: _mean_pool(cotangent, x, *options), x)[1](_upcast(cotangent))


def _same_name_rows(
    names: str, template: Callable[[Operation], Operation], home: Any = jnp
) -> dict[str, Operation]:
    """Make rows for the functions that have the same name in JAX."""
    return {name: template(getattr(home, name)) for name in names.split()}


OPERATIONS: dict[str, Operation] = {
    # Moving values. Any view that is not here is read from its storage, by its strides.
    **dict.fromkeys("view _unsafe_view squeeze unsqueeze".split(), _view),
    **dict.fromkeys(("clone", "_to_copy"), _without_slot(lambda x: x)),
    "expand": lambda out, x, *_, **__: jnp.broadcast_to(x, out.shape),
    **dict.fromkeys(("copy", "fill"), lambda out, x, source, *_: jnp.broadcast_to(source, out.shape)),
    "zero": _without_slot(jnp.zeros_like),
    "t": _without_slot(jnp.transpose),
    "permute": _without_slot(jnp.transpose),
    "transpose": _without_slot(lambda x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x),
    "slice": _without_slot(_slice),
    "select": _without_slot(lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)),
    **dict.fromkeys("split split_with_sizes unsafe_split".split(), _without_slot(_split)),
    "unbind": _without_slot(lambda x, dim=0: jnp.unstack(x, axis=dim)),
    "cat": _concatenate,
    "stack": lambda out, parts, dim=0: jnp.stack([x.astype(out.dtype) for x in parts], dim),
    "repeat": _without_slot(jnp.tile),
    "flip": _without_slot(jnp.flip),
    "constant_pad_nd": _without_slot(_pad),
    "where": lambda out, condition, a, b: jnp.where(condition, a.astype(out.dtype), b.astype(out.dtype)),
    "masked_fill": _without_slot(lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x)),
    "embedding": _without_slot(lambda table, ids, *_: table[ids]),
    "index_select": _without_slot(lambda x, dim, index: jnp.take(jnp.atleast_1d(x), index.ravel(), dim)),
    **dict.fromkeys(("index", "_unsafe_index"), _without_slot(lambda x, indices: x[_index(indices)])),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _without_slot(_put)),
    "gather": _without_slot(lambda x, dim, index, **_: jnp.atleast_1d(x)[_along(dim, index)]),
    "scatter": _without_slot(_scatter),
    "scatter_add": _without_slot(functools.partial(_scatter, reduce="add")),
    "view_as_complex": _without_slot(lambda x: lax.complex(x[..., 0], x[..., 1])),
    "view_as_real": _without_slot(lambda x: jnp.stack([x.real, x.imag], -1)),
    "_conj": _without_slot(jnp.conj),
    "_neg_view": _without_slot(jnp.negative),
    "complex": _without_slot(lambda a, b: lax.complex(*jnp.broadcast_arrays(a, b))),
    # Single elements.
    "add": _with_alpha(jnp.add),
    "sub": _with_alpha(jnp.subtract),
    "rsub": lambda out, a, b, alpha=1: _with_alpha(jnp.subtract)(out, b, a, alpha),
    "floor_divide": _scaling(jnp.floor_divide),
    "mul": _scaling(jnp.multiply),
    "div": _divide,
    "pow": _elementwise(_power),
    "sign": _without_slot(_sign),
    "neg": _elementwise(jnp.negative),
    "relu": _without_slot(lambda x: jnp.maximum(x, 0)),
    "clamp": _in_float32(lambda x, min=None, max=None: jnp.clip(x, min, max)),
    "clamp_min": _elementwise(jnp.maximum),
    "clamp_max": _elementwise(jnp.minimum),
    "round": _in_float32(jnp.round),
    "erfinv": _elementwise(lax.erf_inv),
    "sigmoid": _in_float32(lax.logistic),
    "silu": _in_float32(lambda x: x * lax.logistic(x)),
    "gelu": _in_float32(_gelu),
    **_same_name_rows("rsqrt erf erfc lgamma digamma", _in_float32, lax),
    **_same_name_rows(
        "exp exp2 expm1 log log2 log10 log1p sqrt reciprocal sin cos tan sinh cosh tanh", _elementwise
    ),
    **_same_name_rows(
        "asin acos atan atan2 asinh acosh atanh floor ceil trunc maximum minimum", _elementwise
    ),
    **_same_name_rows("remainder fmod bitwise_and bitwise_or bitwise_xor bitwise_not", _elementwise),
    **_same_name_rows("abs isnan isinf logical_and logical_or logical_xor logical_not", _without_slot),
    **_same_name_rows("eq ne lt le gt ge", _comparison, operator),
    # Reductions. Each result is given its shape by the caller, so `keepdim` plays no part.
    **_same_name_rows("sum prod amax amin", _reduction),
    **_same_name_rows("any all", _logical_reduction),
    **_same_name_rows(
        "argmax argmin", lambda f: _without_slot(lambda x, dim=None, keepdim=False: f(jnp.atleast_1d(x), dim))
    ),
    **_same_name_rows("cumsum cumprod", lambda f: _in_float32(lambda x, dim: f(jnp.atleast_1d(x), dim))),
    "mean": _reduction(_mean),
    "var": _without_slot(lambda *args, **keywords: _variance_and_mean(*args, **keywords)[0]),
    "var_mean": _without_slot(_variance_and_mean),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "sort": _without_slot(_sort),
    "topk": _without_slot(_top),
    # Layers.
    **dict.fromkeys("mm bmm mv dot".split(), _without_slot(jnp.matmul)),
    **dict.fromkeys("addmm baddbmm addmv".split(), _affine),
    "_softmax": _in_float32(_softmax),
    "_safe_softmax": _in_float32(functools.partial(_softmax, may_be_empty=True)),
    "_log_softmax": _in_float32(_log_softmax),
    "_scaled_dot_product_flash_attention_for_cpu": _without_slot(_fused_attention),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _without_slot(_fused_attention_backward),
    "native_layer_norm": _without_slot(_layer_norm),
    "native_layer_norm_backward": _without_slot(_layer_norm_backward),
    "embedding_dense_backward": _embedding_backward,
    "native_batch_norm": _without_slot(_batch_norm),
    "convolution": _without_slot(_convolution),
    "convolution_backward": _without_slot(_convolution_backward),
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _without_slot(_max_pool_backward),
    "avg_pool2d": _mean_pool,
    "avg_pool2d_backward": _without_slot(_mean_pool_backward),
    **RESIZING,
}
