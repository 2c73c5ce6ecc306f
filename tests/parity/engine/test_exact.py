"""The exact arithmetic against Python's integers and fractions, and its methods against JAX."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp.parity.engine.exact import constants, field
from param_decomp.parity.engine.exact.field import PRIME
from param_decomp.parity.engine.exact.runner import ExactRunner, Identities
from param_decomp.parity.engine.exact.terms import Obstacle, Oracle, Terms, whole
from param_decomp.parity.engine.exact.values import Exact
from param_decomp.parity.engine.interpreter import Interpreter
from tests.parity.engine.programs import program_of

EDGES = [0, 1, 2**31 - 1, 2**31, PRIME // 2, PRIME - 2, PRIME - 1]
RESIDUES = np.array([*EDGES, *np.random.default_rng(0).integers(PRIME, size=57)])


def residue(fraction):
    return fraction.numerator * pow(fraction.denominator, -1, PRIME) % PRIME


def test_the_modulus_is_prime():
    # These bases decide the Miller-Rabin test for every number under 2^64.
    assert PRIME % 4 == 3
    for base in (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37):
        assert pow(base, PRIME // 2, PRIME) in (1, PRIME - 1)


def test_the_field_agrees_with_python():
    a, b = np.meshgrid(RESIDUES, RESIDUES)
    big_a, big_b = a.astype(object), b.astype(object)
    assert (field.add(a, b) == (big_a + big_b) % PRIME).all()
    assert (field.subtract(a, b) == (big_a - big_b) % PRIME).all()
    assert (field.multiply(a, b) == big_a * big_b % PRIME).all()
    assert (field.linear(lambda x: x.cumsum(1), a) == big_a.cumsum(1) % PRIME).all()
    assert (field.bilinear(np.matmul, a, b) == big_a @ big_b % PRIME).all()
    assert (field.multiply(field.invert(RESIDUES[1:]), RESIDUES[1:]) == 1).all()


def test_the_longest_sum_of_products_is_exact():
    row = np.full((1, field.MOST_TERMS), 2**60 - 1)
    assert field.bilinear(np.matmul, row, row.T) == field.MOST_TERMS * (2**60 - 1) ** 2 % PRIME


def test_each_lane_of_a_hash_depends_on_every_lane():
    first, second = Oracle(2).elementwise("f", Terms(np.array([[5, 5], [6, 7]]))).residues.T
    assert (first != second).all()


def test_a_denominator_that_is_zero_in_one_lane_stops_the_run():
    with pytest.raises(Obstacle, match="by chance"):
        Oracle(2).reciprocal(Terms(np.array([[0], [1]]), 1, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("text", ["0.1", "-1/3", "0.044715", "1e-12", "1e30", "0.949", "1/98304", "16777215"])
def test_a_constant_is_read_as_it_was_written(text, dtype):
    assert constants.read(np.array(float(Fraction(text)), dtype))[0] == residue(Fraction(text))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, jnp.bfloat16])
def test_a_reading_rounds_to_its_float_and_no_two_floats_share_one(dtype):
    unsigned = f"u{np.dtype(dtype).itemsize}"
    centres = np.array([1e-4, 0.1, 1 / 3, 8**-0.5, 1, 3, 1e4], dtype).view(unsigned)
    floats = np.unique(centres[:, None] - 50 + np.arange(100, dtype=unsigned)).view(dtype)
    residues, numbers = constants.read(floats)
    assert (numbers.astype(dtype) == floats).all()
    assert len(set(residues.tolist())) == len(floats)


def exact_outputs(program, args):
    """Run on whole numbers that the arithmetic takes for unknowns."""
    runner = ExactRunner(Oracle(2), np.inf, Identities())
    unknowns = [Exact(Terms(whole(x.astype(int)).residues.repeat(2, 0), 1, 1)) for x in args]
    held = map(runner.constant, program.block.inputs[len(args) :], program.inputs[len(args) :])
    return Interpreter(runner).run(program.block, [*unknowns, *held])


ROWS = np.array([3, 0, 7, -9, 3])


def pullback(function, x):
    result, transpose = jax.vjp(function, x)
    return result, transpose(jnp.arange(result.size, dtype=x.dtype).reshape(result.shape))[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i, m: (x[::-1, 1::2].T, jnp.tile(x, (2, 1)), jnp.pad(x, 1), *jnp.split(x, 2), *x),
        lambda x, i, m: (x.prod(0), lax.cumprod(x, 1, reverse=True), x.cumsum(0), x**3 - x / 0.25),
        lambda x, i, m: (m & m[::-1] | ~m ^ m[0], m.all(0), m.any(1), jnp.where(m, x, -x), m.sum()),
        lambda x, i, m: pullback(lambda x: jnp.einsum("ab,cb,ad->dcb", x, x, x), x),
        lambda x, i, m: pullback(lambda x: lax.conv(x[None, None], x[None, None, :2], (2, 1), "SAME"), x),
        lambda x, i, m: pullback(lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), "SAME"), x),
        lambda x, i, m: pullback(lambda x: x.at[ROWS].get(mode="fill", fill_value=5), x),
        lambda x, i, m: pullback(lambda x: x.at[ROWS, 1:4].get(mode="clip"), x),
        lambda x, i, m: pullback(lambda x: x[ROWS], x),
        lambda x, i, m: (x.at[ROWS[:4]].set(x * x), x.at[ROWS[1:3], 2].set(x[0, :2], mode="clip")),
        lambda x, i, m: (x.at[ROWS].subtract(x[0]), lax.dynamic_update_slice(x, x[:2, :2], (3, 1))),
        lambda x, i, m: pullback(lambda x: jnp.take(x, i, 1, mode="clip"), x),
        lambda x, i, m: pullback(lambda x: jax.vmap(functools.partial(jnp.take, mode="clip"))(x, i), x),
        lambda x, i, m: pullback(lambda x: x.at[i, i[::-1]].get(wrap_negative_indices=False), x),
        lambda x, i, m: lax.scan(lambda c, row: (c * 2 + row, c), x[0], x, reverse=True),
    ],
)
def test_the_methods_agree_with_jax_on_whole_numbers(function):
    rng = np.random.default_rng(0)
    args = rng.integers(-4, 5, (4, 6)).astype(np.float32), np.int32([2, 0, 3, 2]), rng.random((4, 6)) < 0.6
    outputs = exact_outputs(program_of(function, *args), args)
    for output, expected in zip(outputs, jax.jit(function)(*args), strict=True):
        assert output.terms.shape == expected.shape
        assert output.terms.equals(whole(np.asarray(expected).astype(int))).all()
