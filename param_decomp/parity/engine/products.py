"""Products on a matrix unit: operands that are rounded, several passes, and sums that truncate."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..accelerators import Accelerator, BlockSum
from ..comparison.tolerances import is_inexact
from ..programs.program import Op
from .lanes import uniform_like
from .rules.widths import TO_FLOAT32, at_highest_precision, names_algorithm

EXACT_UP_TO = 1 << 24
"""A matmul of more multiply-adds gets the mean error of truncation, as each takes ten steps to simulate."""
POWER_BELOW = 0.72
"""The power of two below a number is on average this share of it, 1 / (2 ln 2), by Benford's law."""
# Unless a float8 product accumulates fast, its tensor core starts afresh every so often, and the partial sums
# are added in float32. We have no published figure for how often, and assume four of an H100's blocks.
_FLOAT8_CHAIN = 128
# The dot algorithms that JAX runs on a CPU. It refuses any other.
_ON_CPU = "F16_F16_F16 F32_F32_F32 F64_F64_F64 BF16_BF16_F32 BF16_BF16_F32_X3 BF16_BF16_F32_X6".split()
# A block's sum is added in two halves that part at this power of two, since float32 holds each exactly.
_HALVES = np.float32(1 << 12)

Multiply = Callable[[Any, Any], Any]
"""An operation's product of two float32 operands, at a CPU's precision."""


class NumberFormat(NamedTuple):
    """A float's name, how many fraction bits it stores, and its smallest normal number."""

    name: str
    bits: int
    tiny: float

    @classmethod
    def of(cls, dtype: Any) -> "NumberFormat":
        info = jnp.finfo(dtype)
        return cls(info.dtype.name, int(info.nmant), float(info.tiny))


_SINGLE = NumberFormat.of(np.float32)
# As the names of JAX's dot algorithms spell them.
FORMATS = {
    # These algorithms scale their operands into range, so only the format's few bits count.
    "F8E4M3FN": NumberFormat("float8_e4m3fn", 3, _SINGLE.tiny),
    "F16": NumberFormat.of(np.float16),
    "BF16": NumberFormat.of(jnp.bfloat16),
    "TF32": NumberFormat("tf32", 10, _SINGLE.tiny),
    "F32": _SINGLE,
    "F64": NumberFormat.of(np.float64),
}


@dataclasses.dataclass(frozen=True)
class Product:
    """How a device carries out one product.

    Each operand is split into `parts` numbers of its format, and the largest `passes` pairs are multiplied.
    """

    formats: tuple[NumberFormat, NumberFormat]
    unit: float = 0.0  # The unit roundoff of what that leaves of the operands; 0 if it leaves all.
    passes: int = 1
    accumulator: NumberFormat = _SINGLE
    block: BlockSum | None = None
    # How many terms the tensor core adds before their sum moves to float32. None stands for all.
    chain: int | None = None
    is_fast: bool = False  # Whether a higher precision would have shortened the chain.

    def chain_of(self, op: Op) -> int:
        """Return how many of an operation's terms share one truncating sum."""
        return self.chain or terms_of(op)

    @property
    def parts(self) -> int:
        return 1 if self.passes == 1 else 2 if self.passes <= 4 else 3

    def __str__(self) -> str:
        name = self.formats[0].name.replace("tf", "TF")
        if self.is_fast:
            return f"{name} with fast accumulation"
        return name if self.passes == 1 else f"{self.passes} passes of {name}"


def product_of(op: Op, device: Accelerator | None, coarsest: float = math.inf) -> Product | None:
    """Return how a device computes a product, or None if it does so as a CPU does.

    An algorithm that is coarser than `coarsest` counts as not asked for.
    """
    if not all(is_inexact(var.dtype) and var.size for var in op.inputs[:2]):
        return None
    own = NumberFormat.of(op.inputs[0].dtype), NumberFormat.of(op.inputs[1].dtype)
    precision, bits = op.params["precision"], max(each.bits for each in own)
    product = _product_for_algorithm(precision, own) if names_algorithm(op) else None
    if product is None or product.unit > coarsest:
        if device is None or bits > _SINGLE.bits:
            return None
        asked = _levels_of(precision)
        name = device.highest if "HIGHEST" in asked else device.high if "HIGH" in asked else device.default
        # Operands that the matrix unit can take as they are go there at any precision.
        is_narrow = bits < _SINGLE.bits and not _product_for_algorithm(device.default, own).unit
        product = Product(own) if is_narrow else _product_for_algorithm(name, own)
    blocks, widest = dict(device.blocks if device else ()), max(product.formats, key=lambda x: x.bits)
    if device and "float8" in blocks and widest.name.startswith("float8"):
        product = _on_float8_cores(op, product, blocks["float8"], device)
    else:  # Whatever is narrower than half precision is widened to that.
        name = "float16" if widest.bits < FORMATS["BF16"].bits else widest.name
        product = dataclasses.replace(product, block=blocks.get(name))
    return product if product.unit or product.block or product.accumulator.bits < _SINGLE.bits else None


def _levels_of(precision: Any) -> set[str]:
    """Return the names of the operands' `lax.Precision`s. A dot algorithm has none."""
    return {each.name for each in precision} if type(precision) is tuple else set()


def _on_float8_cores(op: Op, product: Product, block: BlockSum, device: Accelerator) -> Product:
    """XLA accumulates fast only at the default precision, or if the dot algorithm says so."""
    precision, chain = op.params["precision"], math.ceil(_FLOAT8_CHAIN / block.terms) * block.terms
    if terms_of(op) <= chain:
        return dataclasses.replace(product, block=block)
    if isinstance(precision, lax.DotAlgorithm):
        is_fast = precision.allow_imprecise_accumulation
    elif names_algorithm(op):
        is_fast = str(precision).endswith("_FAST_ACCUM")
    else:
        is_fast = device.has_fast_float8 and _levels_of(precision) <= {"DEFAULT"}
    return dataclasses.replace(product, block=block, chain=None if is_fast else chain, is_fast=is_fast)


def cpu_lacks_algorithm(op: Op) -> bool:
    """Return whether a product names a dot algorithm for which a CPU has no code."""
    return names_algorithm(op) and str(op.params["precision"]) not in _ON_CPU


def emulate_algorithm(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """Compute a product as its dot algorithm says, from products that a CPU has."""
    if product := product_of(op, None):
        return [simulated_product(op, product, operands).astype(op.outputs[0].dtype)]
    return at_highest_precision(op, operands, {})


def _product_for_algorithm(algorithm: Any, own: tuple[NumberFormat, NumberFormat]) -> Product:
    """Return the product that a `lax.DotAlgorithm`, a preset, or the name of one asks for."""
    if isinstance(algorithm, lax.DotAlgorithm):
        lhs, rhs, accumulator = map(NumberFormat.of, algorithm[:3])
        passes = algorithm.num_primitive_operations
    elif (name := str(algorithm)).startswith("ANY_F8"):
        return Product(own)
    else:
        types, _, count = name.partition("_X")
        (lhs, rhs, accumulator), passes = (FORMATS[word] for word in types.split("_")), int(count or 1)
    product = Product((lhs, rhs), 0.0, passes, accumulator)
    rounded = [to.bits for to, given in zip(product.formats, own, strict=True) if to.bits < given.bits]
    return dataclasses.replace(product, unit=2.0 ** -((min(rounded) + 1) * product.parts) if rounded else 0.0)


def summed_axes(op: Op) -> tuple[int, Sequence[int]]:
    """Return the number of an operand in which each sum runs along whole axes, and those axes."""
    if op.name == "conv_general_dilated":
        return 1, op.params["dimension_numbers"].rhs_spec[1:]
    if op.name == "dot_general":
        return 0, op.params["dimension_numbers"][0][0]
    return 0, op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][0]


def terms_of(op: Op) -> int:
    """Return the largest number of terms in one of a product's sums."""
    which, axes = summed_axes(op)
    return math.prod(op.inputs[which].shape[axis] for axis in axes)


def multiplier(op: Op, others: Sequence[Any]) -> Multiply:
    """Return an operation as a function of its two factors.

    `others` are its further operands, such as the sizes of ragged groups.
    """
    real = dataclasses.replace(op, params={**op.params, "preferred_element_type": np.dtype(np.float32)})
    return lambda a, b: at_highest_precision(real, [a, b, *others], TO_FLOAT32)[0]


def multiply_by_parts(multiply: Multiply, a: Any, b: Any) -> Any:
    """Multiply real or complex operands, using only products of float32 ones."""
    if not (jnp.iscomplexobj(a) or jnp.iscomplexobj(b)):
        return multiply(a.astype(np.float32), b.astype(np.float32))
    (p, q), (r, s) = ((jnp.real(x).astype(np.float32), jnp.imag(x).astype(np.float32)) for x in (a, b))
    return lax.complex(multiply(p, r) - multiply(q, s), multiply(p, s) + multiply(q, r))


def simulated_product(op: Op, product: Product, operands: Sequence[Any]) -> Any:
    """Return the operation's result as the device gives it, in float32 or complex64."""
    multiply = multiplier(op, operands[2:])

    def one_pass(a: Any, b: Any) -> Any:
        total = multiply(a, b)
        if product.block is None:
            return total
        is_sharded = any(any(jax.typeof(x).sharding.spec) for x in (a, b))
        if op.name == "dot_general" and total.size * terms_of(op) <= EXACT_UP_TO and not is_sharded:
            cut = _matmul_in_blocks(a, b, total, op.params["dimension_numbers"], product)
        else:
            mean, scatter = estimate_truncation(op, product, multiply, a, b)
            # Short chains of mixed signs have next to no mean error, so the scatter is most of theirs.
            cut = total + (mean + scatter * uniform_like(total, np.uint32(1)) if product.chain else mean)
        return jnp.where(jnp.isfinite(cut), cut, total)

    def all_passes(a: Any, b: Any) -> Any:
        lhs, rhs = (_split(x, to, product) for x, to in zip((a, b), product.formats, strict=True))
        pairs = sorted(np.ndindex(len(lhs), len(rhs)), key=sum)[: product.passes]
        total = functools.reduce(lax.add, (one_pass(lhs[i], rhs[j]) for i, j in reversed(pairs)))
        # An infinite operand leaves NaN in its later parts.
        total = jnp.where(jnp.isnan(total), one_pass(lhs[0], rhs[0]), total) if len(pairs) > 1 else total
        return _round_to(total, product.accumulator)

    return multiply_by_parts(all_passes, *operands[:2])


def _split(value: Any, to: NumberFormat, product: Product) -> list[Any]:
    if not product.unit:
        return [value]
    parts = [_round_to(value, to)]
    while len(parts) < product.parts:
        value = value - parts[-1]
        parts.append(_round_to(value, to))
    return parts


def _round_to(value: Any, to: NumberFormat) -> Any:
    if to.bits >= _SINGLE.bits:
        return value
    if to.tiny == _SINGLE.tiny:
        return lax.reduce_precision(value, 8, to.bits)
    # XLA may skip a cast down that a cast up follows.
    return lax.optimization_barrier(value.astype(to.name)).astype(np.float32)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _matmul_in_blocks(a: Any, b: Any, like: Any, dimension_numbers: Any, product: Product) -> Any:
    assert product.block is not None
    size, chain = product.block.terms, product.chain

    def split_into_blocks(x: Any, summed: Sequence[int], batch: Sequence[int]) -> Any:
        """Reshape to [blocks, terms, batch, rows]. A short last block is filled with zeros."""
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        groups = summed, batch, free
        x = x.transpose(*summed, *batch, *free).reshape([math.prod(x.shape[i] for i in g) for g in groups])
        x = jnp.pad(x, [(0, -len(x) % size), (0, 0), (0, 0)]) if len(x) > size else x
        return x.reshape(-1, min(size, len(x)), *x.shape[1:])

    summed, batch = dimension_numbers
    lhs, rhs = (
        split_into_blocks(a, summed[0], batch[0])[..., None],
        split_into_blocks(b, summed[1], batch[1])[..., None, :],
    )
    zeros = jnp.zeros_like(like).reshape(*lhs.shape[2:4], -1)

    def add_block(sums: tuple[Any, Any], step: tuple[Any, Any, Any]) -> tuple[tuple[Any, Any], None]:
        (moved, running), (x, y, ends_chain) = sums, step
        running = block_sum(x, y, running, product)
        if chain:
            moved, running = jnp.where(ends_chain, moved + running, moved), jnp.where(ends_chain, 0, running)
        return (moved, running), None

    ends_chain = np.arange(1, len(lhs) + 1) * size % (chain or size) == 0
    moved, running = lax.scan(add_block, (zeros, zeros), (lhs, rhs, ends_chain))[0]
    return (moved + running).reshape(like.shape)


def block_sum(a: Any, b: Any, total: Any, product: Product) -> Any:
    """Add the products of `a` and `b` along their first axis to `total`, as one step of a tensor core does.

    All are float32, which holds each product exactly. A product's exponent is the sum of its factors', and
    is not normalised.
    """
    assert product.block is not None
    lhs, rhs = (
        jnp.where(x == 0, 0, jnp.maximum(_truncate(jnp.abs(x), 0), np.float32(own.tiny)))
        for x, own in zip((a, b), product.formats, strict=True)
    )
    largest = jnp.maximum((lhs * rhs).max(0), _truncate(jnp.abs(total), 0))
    step = jnp.maximum(largest * np.float32(2.0**-product.block.bits), np.float32(_SINGLE.tiny))
    counts, carried = jnp.trunc(a * b / step), jnp.trunc(total / step)
    upper, upper_carried = (jnp.floor(x / _HALVES) * _HALVES for x in (counts, carried))
    high, low = upper.sum(0) + upper_carried, (counts - upper).sum(0) + (carried - upper_carried)
    # Adding the halves rounds to nearest. Where that went away from zero, the float before it is taken.
    nearest = high + low
    went_up = ((high - nearest) + low) * nearest < 0
    towards_zero = (nearest.view(np.uint32) - went_up.astype(np.uint32)).view(np.float32)
    return _truncate(towards_zero, product.block.sum_bits) * step


def _truncate(value: Any, bits: int) -> Any:
    """Truncate a float32 to so many fraction bits."""
    return (value.view(np.uint32) & np.uint32(2**32 - 2 ** (_SINGLE.bits - bits))).view(np.float32)


def estimate_truncation(op: Op, product: Product, multiply: Multiply, a: Any, b: Any) -> tuple[Any, Any]:
    """Estimate the mean and the standard deviation of what truncation adds to each sum, from more products.

    Each block takes half a last digit off the running sum, and each term loses half a step of the alignment.
    Both are in proportion to the running sum, whose mean is the product with each term weighted by the share
    of its chain that is still to come.
    """
    assert product.block is not None
    block, chain, (which, axes), factors = product.block, product.chain_of(op), summed_axes(op), [a, b]
    to_come = 1 - np.arange(terms_of(op)) % chain / chain
    factors[which] = factors[which] * broadcast_along(factors[which], axes, to_come)
    running, surplus = multiply(*factors), multiply(jnp.sign(a), jnp.sign(b))
    of_blocks = math.ceil(chain / block.terms) * max(2.0**-block.sum_bits - 2.0**-block.bits, 0) / 2
    size, count = jnp.abs(running), multiply(jnp.abs(jnp.sign(a)), jnp.abs(jnp.sign(b)))
    if product.chain:  # Each chain has its share of the sum, and wanders by the size of its own terms.
        share, typical = (
            np.float32(chain / terms_of(op)),
            multiply(jnp.abs(a), jnp.abs(b)) / jnp.maximum(count, 1),
        )
        size = jnp.hypot(size * share, typical * jnp.sqrt(count * share))
    else:
        typical = math.prod(jnp.abs(x).sum() / jnp.maximum(jnp.count_nonzero(x), 1) for x in (a, b))
    step = size * np.float32(POWER_BELOW * 2.0**-block.bits)
    # A term loses nothing while its own last digit is above the step, as those of short formats often are.
    digit = typical * np.float32(POWER_BELOW * 2.0 ** -sum(each.bits for each in product.formats))
    share_cut = step / jnp.maximum(step + digit, np.float32(_SINGLE.tiny))
    mean = -running * np.float32(POWER_BELOW * of_blocks) - surplus * (step / 2 * share_cut)
    return mean, step * jnp.sqrt(count * share_cut / 3)


def broadcast_along(like: Any, axes: Sequence[int], values: np.ndarray) -> np.ndarray:
    """Reshape one value for each term of a sum so that it broadcasts against the operand `like`."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(like.shape)]
    ordered = values.reshape([like.shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return ordered.reshape(shape).astype(np.float32)
