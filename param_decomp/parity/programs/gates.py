"""The gates of GELU and SiLU: bounded functions that multiply the value which they are computed from."""

import collections
from collections.abc import Iterator

from .program import Block, Op, Var

_BOUNDED = ("tanh", "erf", "erfc", "logistic")
_SCALING = ("mul", "div", "neg", "convert_element_type")
# The tanh form of GELU takes four operations from x to the gate's operand, and a cast may come on top.
_DEPTH = 6


def find_gates(block: Block) -> set[Op]:
    """Find them, whatever constants are added to them or multiplied in."""
    bounded = [op for op in block.walk() if op.name in _BOUNDED]
    makers: dict[Var, Op] = {}
    readers: dict[Var, list[Op]] = collections.defaultdict(list)
    for op in block.walk() if bounded else ():
        makers.update(dict.fromkeys(op.outputs, op))
        for var in op.inputs:
            readers[var].append(op)

    def sources(var: Var, names: tuple[str, ...], depth: int = _DEPTH) -> Iterator[Var]:
        """Yield a value, and those that it is made of by the named operations."""
        if var.literal is None:
            yield var
            if depth and var in makers and makers[var].name in names:
                for operand in makers[var].inputs:
                    yield from sources(operand, names, depth - 1)

    def factors(var: Var, depth: int = _DEPTH) -> Iterator[Var]:
        for op in readers[var] if depth else ():
            others = [x for x in op.inputs if x is not var and x.literal is None]
            if op.name == "mul":
                yield from (source for x in others for source in sources(x, _SCALING))
            if op.name == "mul" or (op.name in ("add", *_SCALING) and not others):
                yield from factors(op.outputs[0], depth - 1)

    polynomial = (*_SCALING, "add", "integer_pow", "pow", "square")
    return {
        op for op in bounded if not set(sources(op.inputs[0], polynomial)).isdisjoint(factors(op.outputs[0]))
    }
