"""Identities that look back at how an operand was made, to take a factor out of a root or a quotient.

They hold if the unknown function "sqrt" is the root of a number's magnitude, which it is wherever a program's
root is defined. A run that uses them spells some values otherwise, so it is a further attempt at a proof.
"""

import dataclasses
import weakref
from typing import NamedTuple

import numpy as np

from . import algebra
from .terms import Oracle, Terms, blend, where
from .values import Exact, ExactStep, constant, is_real

# A root is taken apart through this many products, each of which doubles the work.
_DEEPEST = 4
_REMEMBERED = ("mul", "div", "exp", "sqrt", "abs")


class _Origin(NamedTuple):
    name: str
    operands: list[Exact]
    dtype: np.dtype  # Of the first operand.


class Factoring:
    """Remembers how values were made, and gives the results of the operations that can use that.

    A minimum with a quotient is spelt as a comparison with its denominator, and `tie` says to which side an
    equality then goes. Both sides are equal there.
    """

    def __init__(self, oracle: Oracle, tie: bool) -> None:
        self._oracle, self._tie = oracle, tie
        self._origins: weakref.WeakKeyDictionary[Exact, _Origin] = weakref.WeakKeyDictionary()

    def remember(self, step: ExactStep, result: Exact) -> None:
        if step.op.name in _REMEMBERED and result.known is None and _is_plain(step):
            self._origins[result] = _Origin(step.op.name, step.operands, step.op.inputs[0].dtype)

    def result_on_constants(self, step: ExactStep, value: Exact) -> Exact:
        """Given the value of an operation on constants, keep a root in it as the root of that number."""
        op = step.op
        if op.name == "convert_element_type" and op.inputs[0].dtype == op.outputs[0].dtype:
            return step.operands[0]
        root = self.result(step) if op.name in ("sqrt", "rsqrt") and algebra.is_finite(value) else None
        return dataclasses.replace(value, terms=root.terms) if root else value

    def result(self, step: ExactStep) -> Exact | None:
        """Return an operation's result, or None if no identity here applies."""
        op, operands, rank = step.op, step.operands, len(step.shape)
        if op.name == "select_n" and operands[0].known is not None and len(np.unique(operands[0].known)) == 1:
            return operands[1 + int(np.clip(operands[0].known.flat[0], 0, len(operands) - 2))]
        if not _is_plain(step):
            return None
        terms = None
        if op.name == "abs" and op.inputs[0].dtype.kind == "c":
            terms = self._oracle.elementwise("sqrt", self._squared_modulus(operands[0], op.inputs[0].dtype))
        elif op.name == "sqrt":
            terms = self._root(operands[0], rank, _DEEPEST)
        elif op.name == "rsqrt":
            terms = self._oracle.reciprocal(self._root(operands[0], rank, _DEEPEST))
        elif op.name == "square" or (op.name == "integer_pow" and op.params["y"] == 2):
            terms = self._square(operands[0])
        elif op.name == "div":
            terms = self._quotient(operands[0], operands[1], rank)
        elif op.name == "min":
            a, b = operands
            terms = self._minimum(a, b, rank) or self._minimum(b, a, rank)
        return None if terms is None else Exact(terms)

    def _root(self, x: Exact, rank: int, depth: int) -> Terms:
        oracle, terms = self._oracle, _with_rank(x.terms, rank)
        if x.wide is not None and x.known is not None:
            # A constant's root counts as a number only if it is that exactly.
            guess = _with_rank(constant(np.sqrt(np.abs(x.wide)).astype(x.known.dtype), oracle).terms, rank)
            return where(oracle.equal(guess * guess, terms), guess, oracle.elementwise("sqrt", terms))
        match self._origins.get(x) if depth else None:
            case _Origin("exp", [power]):
                return _with_rank(algebra.exponential_of(Exact(power.terms.halved()), oracle).terms, rank)
            # Otherwise both could be negative, and only the root of their product be defined.
            case _Origin("mul" | "div" as name, [a, b]) if a.is_nonnegative or b.is_nonnegative:
                first, second = (self._root(each, rank, depth - 1) for each in (a, b))
                return first * (second if name == "mul" else oracle.reciprocal(second))
        return oracle.elementwise("sqrt", terms)

    def _square(self, x: Exact) -> Terms | None:
        match self._origins.get(x):
            case _Origin("sqrt", [inner]) if inner.is_nonnegative:
                return inner.terms
            case _Origin("abs", [inner], dtype):
                return self._squared_modulus(inner, dtype) if dtype.kind == "c" else inner.terms**2
        return None

    def _squared_modulus(self, z: Exact, dtype: np.dtype) -> Terms:
        real, imaginary = (algebra.part_of(z, name, dtype, self._oracle) for name in ("real", "imag"))
        return real**2 + imaginary**2

    def _quotient(self, top: Exact, bottom: Exact, rank: int) -> Terms | None:
        """Take a constant out of a denominator, whose reciprocal may be an unknown function."""
        match self._origins.get(bottom):
            case _Origin("mul", [a, b]) if _is_positive(a) or _is_positive(b):
                first, second = (self._oracle.reciprocal(_with_rank(x.terms, rank)) for x in (a, b))
                return _with_rank(top.terms, rank) * first * second
        return None

    def _minimum(self, limit: Exact, quotient: Exact, rank: int) -> Terms | None:
        """Spell min(c, a / n), for a root n, as a choice by whether c * n > a."""
        match self._origins.get(quotient):
            case _Origin("div", [top, bottom]) if bottom in self._origins:
                if self._origins[bottom].name != "sqrt":
                    return None
                c, a, n, q = (_with_rank(x.terms, rank) for x in (limit, top, bottom, quotient))
                if self._tie:
                    return blend(algebra.is_positive(a - c * n, self._oracle), c, q)
                return blend(algebra.is_positive(c * n - a, self._oracle), q, c)
        return None


def _is_plain(step: ExactStep) -> bool:
    """Whether an operation gives real numbers of finite operands, in a dtype that no quantiser uses."""
    op = step.op
    if len(op.outputs) != 1 or not is_real(dtype := op.outputs[0].dtype) or not op.outputs[0].size:
        return False
    is_unmixed = op.name == "abs" or all(var.dtype == dtype for var in op.inputs)
    return dtype.itemsize > 1 and is_unmixed and all(map(algebra.is_finite, step.operands))


def _is_positive(x: Exact) -> bool:
    return x.wide is not None and bool((x.wide > 0).all())


def _with_rank(terms: Terms, rank: int) -> Terms:
    """Add axes to a scalar operand."""
    return terms if len(terms.shape) == rank else terms.map(lambda x: x.reshape(len(x), *[1] * rank))
