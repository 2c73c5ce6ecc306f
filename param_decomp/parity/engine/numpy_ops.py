"""The commonest operations in NumPy, so that the stepwise runner need not compile them.

Operands and results have a leading axis of lanes, of length 1 where all lanes agree. Each function takes the
operation and then its operands, in which no float is narrower than float32. The runner casts its results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from ..programs import moves
from ..programs.jax_internals import JaxPrimitive
from ..programs.program import Op
from .rules.widths import HALF, names_algorithm

NumpyOp = Callable[..., Any]

KEEP_DTYPE = moves.COPIES | moves.LABELS | moves.REARRANGES | moves.SELECTS | {"rev"}
"""These move the values of one array, so a weight can stay in half precision until it is computed with."""


def numpy_op_for(op: Op) -> NumpyOp | None:
    """Return the NumPy function for an operation, or None if only XLA can run it."""
    if not isinstance(op.primitive, JaxPrimitive) or names_algorithm(op):
        return None
    for var in (*op.inputs, *op.outputs):
        if not (isinstance(var.dtype, np.dtype) and (var.dtype.kind in "biufc" or var.dtype in HALF)):
            return None
        if (var.dtype.kind == "c" and op.name not in _SAFE_ON_COMPLEX) or not var.size:
            return None
        if var.dtype.itemsize == 1 and var.dtype.kind == "f":
            return None
    return NUMPY_OPS.get(op.name)


def align_scalars(op: Op, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Add axes to the scalar operands of an elementwise operation, so that they broadcast lane by lane."""
    rank = 1 + len(op.outputs[0].shape)
    return [x if x.ndim == rank else x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in operands]


def _elementwise(function: Callable[..., Any]) -> NumpyOp:
    return lambda op, *operands: function(*align_scalars(op, operands))


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    return (
        np.where(b == 0, ~np.zeros((), a.dtype), (a - np.fmod(a, b)) // b) if a.dtype.kind in "iu" else a / b
    )


def _flush_subnormals(x: np.ndarray) -> np.ndarray:
    """Set subnormal numbers to zero, as XLA does. They come from exponentials, and show in a logarithm."""
    x[x < np.finfo(x.dtype).tiny] = 0
    return x


def _integer_power(op: Op, x: np.ndarray) -> Any:
    exponent = op.params["y"]
    if not 0 < abs(exponent) <= 4:
        return np.power(x, exponent)
    power = functools.reduce(np.multiply, [x] * abs(exponent))
    return power if exponent > 0 else 1 / power


def _cast(op: Op, x: np.ndarray) -> Any:
    """Saturate a cast to integers as XLA does, where NumPy would wrap around."""
    target = op.outputs[0].dtype
    if x.dtype.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        return np.where(x >= limits.max, limits.max, np.nan_to_num(x).clip(min=limits.min).astype(target))
    return x


def _select(which: np.ndarray, *cases: np.ndarray) -> Any:
    if which.dtype == bool and len(cases) == 2:
        return np.where(which, cases[1], cases[0])
    return np.choose(which, cases, mode="clip")


def _skip_lane_axis(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _reduction(ufunc: np.ufunc) -> NumpyOp:
    return lambda op, x: ufunc.reduce(x, _skip_lane_axis(op.params["axes"]))


def _accumulator(x: np.ndarray) -> Any:
    """Return a wide dtype in which to sum.

    NumPy adds along most axes one by one, which in float32 loses far more than any compiler's order.
    """
    return np.result_type(x, np.float64) if x.dtype.kind in "fc" else x.dtype


def _running_sum(op: Op, x: np.ndarray) -> Any:
    axis = op.params["axis"] + 1
    orient = (lambda y: np.flip(y, axis)) if op.params["reverse"] else np.asarray
    return orient(np.cumsum(orient(x), axis, _accumulator(x)))


def _product(op: Op, a: np.ndarray, b: np.ndarray) -> Any:
    (summed_a, summed_b), (batch_a, batch_b) = op.params["dimension_numbers"]

    def arrange(x: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        """Reshape an operand to [lanes, batch, free, summed]."""
        free = [axis for axis in range(x.ndim - 1) if axis not in (*summed, *batch)]
        groups = [_skip_lane_axis(axes) for axes in (batch, free, summed)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
        return x.transpose(0, *groups[0], *groups[1], *groups[2]).reshape(len(x), *sizes)

    dtype = np.result_type(a, b, np.float32 if op.outputs[0].dtype in HALF else op.outputs[0].dtype)
    a, b = arrange(a, summed_a, batch_a).astype(dtype, copy=False), arrange(b, summed_b, batch_b)
    b = b.astype(dtype, copy=False)
    # A weight matrix is read once for all lanes, if their rows are put together.
    if a.shape[1] == 1 and len(b) == 1:
        result = a.reshape(-1, a.shape[-1]) @ b[0, 0].T
    elif a.shape[1] == 1 and len(a) == 1:
        result = (b.reshape(-1, b.shape[-1]) @ a[0, 0].T).reshape(len(b), -1, a.shape[2]).swapaxes(1, 2)
    else:
        result = a @ b.swapaxes(2, 3)
    return result.reshape(-1, *op.outputs[0].shape)


def _reshape(op: Op, x: np.ndarray) -> Any:
    order = op.params.get("dimensions") if op.name == "reshape" else None
    return (x.transpose(0, *_skip_lane_axis(order)) if order else x).reshape(len(x), *op.outputs[0].shape)


def _broadcast(op: Op, x: np.ndarray) -> Any:
    shape, sizes = op.outputs[0].shape, dict(zip(op.params["broadcast_dimensions"], x.shape[1:], strict=True))
    x = x.reshape(len(x), *(sizes.get(axis, 1) for axis in range(len(shape))))
    return x if x.shape[1:] == shape else np.broadcast_to(x, (len(x), *shape))


def _broadcast_lanes(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    lanes = max(map(len, arrays))
    return [x if len(x) == lanes else np.broadcast_to(x, (lanes, *x.shape[1:])) for x in arrays]


def _slice(op: Op, x: np.ndarray) -> Any:
    steps = op.params["strides"] or [1] * (x.ndim - 1)
    return x[:, *map(slice, op.params["start_indices"], op.params["limit_indices"], steps)]


def _window(x: np.ndarray, starts: Sequence[np.ndarray], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return the slices at lane 0's start indices. Lanes replay its decisions, so they agree on them."""
    firsts = [
        min(max(int(at[0]), 0), n - size) for at, n, size in zip(starts, x.shape[1:], sizes, strict=True)
    ]
    return slice(None), *(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_slice(op: Op, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> Any:
    result = _broadcast_lanes([x, update])[0].copy()
    result[_window(x, starts, update.shape[1:])] = update
    return result


def _pad(op: Op, x: np.ndarray, fill: np.ndarray) -> Any:
    config, shape = op.params["padding_config"], op.outputs[0].shape
    result = np.empty(
        (
            max(len(x), len(fill)),
            *(n + max(-a, 0) + max(-b, 0) for n, (a, b, _) in zip(shape, config, strict=True)),
        ),
        x.dtype,
    )
    result[...] = align_scalars(op, [fill])[0]
    ends = zip(result.shape[1:], config, strict=True)
    result[:, *(slice(max(low, 0), n - max(high, 0), gap + 1) for n, (low, high, gap) in ends)] = x
    return result[
        :, *(slice(max(-low, 0), max(-low, 0) + n) for n, (low, _, _) in zip(shape, config, strict=True))
    ]


def _iota(op: Op) -> Any:
    shape, axis = op.outputs[0].shape, op.params["dimension"]
    return np.broadcast_to(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)), (1, *shape))


_IDENTITY: NumpyOp = lambda op, *operands: list(operands)

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "add abs expm1 log log1p sqrt square".split()},
    **{
        name: getattr(np, name)
        for name in "sin cos tan sinh cosh tanh floor ceil sign conj real imag".split()
    },
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": np.power,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": lambda x: _flush_subnormals(np.exp(x)),
    "exp2": lambda x: _flush_subnormals(np.exp2(x)),
    "logistic": lambda x: _flush_subnormals(1 / (1 + np.exp(-x))),
    "erf": special.erf,
    "erfc": special.erfc,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": _select,
}
NUMPY_OPS: dict[str, NumpyOp] = {
    **dict.fromkeys(moves.COPIES | moves.LABELS, _IDENTITY),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "broadcast_in_dim": _broadcast,
    "transpose": lambda op, x: x.transpose(0, *_skip_lane_axis(op.params["permutation"])),
    "rev": lambda op, x: np.flip(x, _skip_lane_axis(op.params["dimensions"])),
    "slice": _slice,
    "dynamic_slice": lambda op, x, *starts: x[_window(x, starts, op.params["slice_sizes"])],
    "split": lambda op, x: np.split(x, np.cumsum(op.params["sizes"])[:-1], op.params["axis"] + 1),
    "unstack": lambda op, x: list(np.moveaxis(x, op.params["axis"] + 1, 0)),
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "integer_pow": _integer_power,
    "convert_element_type": _cast,
    "iota": _iota,
    "concatenate": lambda op, *parts: np.concatenate(_broadcast_lanes(parts), op.params["dimension"] + 1),
    "stack": lambda op, *parts: np.stack(_broadcast_lanes(parts), op.params["axis"] + 1),
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "reduce_sum": lambda op, x: x.sum(_skip_lane_axis(op.params["axes"]), _accumulator(x)),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_or": _reduction(np.bitwise_or),
    "argmax": lambda op, x: x.argmax(op.params["axes"][0] + 1),
    "argmin": lambda op, x: x.argmin(op.params["axes"][0] + 1),
    "cumsum": _running_sum,
    "dot_general": _product,
}
# Functions of complex numbers have branch cuts, on whose sides two libraries may differ.
_SAFE_ON_COMPLEX = {
    *KEEP_DTYPE,
    *"add add_any sub mul neg conj real imag select_n concatenate reduce_sum".split(),
}
