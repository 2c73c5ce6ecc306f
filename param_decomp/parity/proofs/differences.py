"""The constants and the decisions that only one of two programs has, as leads to why they are not equal."""

import numpy as np

from ..engine.exact.runner import place_of
from ..engine.exact.values import Exact, is_real
from ..programs.program import Op

_MOST_LINES = 5
# Constants are paired only if they play the same role.
_ROLES = {
    **dict.fromkeys(("add", "sub"), "adds"),
    **dict.fromkeys(("mul", "div"), "scales by"),
    **dict.fromkeys(("max", "min", "clamp"), "clamps"),
    **dict.fromkeys(("lt", "le", "gt", "ge"), "compares with"),
    "select_n": "fills with",
    "pow": "raises to",
}
_NEUTRAL = {"adds": 0, "scales by": 1}
_DECISIONS = {
    **dict.fromkeys(("max", "min", "clamp"), "clamps"),
    **dict.fromkeys(("floor", "ceil", "round", "reduce_precision"), "rounds"),
    "abs": "takes an absolute value",
    "is_finite": "tests for infinities",
    "select_n": "chooses by a mask",
}


class Traits:
    """The first operation at which a run uses each constant in each role, and makes each kind of decision."""

    def __init__(self) -> None:
        self.constants: dict[tuple[str, float], tuple[float, Op]] = {}
        self.decisions: dict[str, Op] = {}

    def watch(self, op: Op, operands: list[Exact]) -> None:
        if not any(is_real(var.dtype) for var in op.inputs):
            return
        numbers = [(i, x.wide) for i, x in enumerate(operands) if x.wide is not None and x.wide.size]
        # A maximum starts from minus infinity, and that neither clamps nor adds.
        is_idle = op.name != "select_n" and any(np.isinf(x).all() for _, x in numbers)
        if op.name in _DECISIONS and not is_idle:
            self.decisions.setdefault(_DECISIONS[op.name], op)
        source, target = op.inputs[0].dtype, op.outputs[0].dtype
        if op.name == "convert_element_type" and target.itemsize < source.itemsize:
            self.decisions.setdefault(f"casts to {target}", op)
        for position, array in numbers if op.name in _ROLES and not is_idle else ():
            if (array == array.flat[0]).all():
                written = float(array.flat[0])
                effect = 1 / written if (op.name, position) == ("div", 1) and written else written
                role = _ROLES[op.name]
                if role in _NEUTRAL:
                    effect = abs(effect)  # A sign may stand anywhere in a formula.
                if effect != _NEUTRAL.get(role) and not np.isnan(effect):
                    self.constants.setdefault((role, float(f"{effect:.6e}")), (written, op))


def describe_differences(candidate: Traits, reference: Traits) -> tuple[str, ...]:
    """Name what only one side has. A constant is set against the other's, if that has one in its role."""
    sides, lines = {"candidate": (candidate, reference), "reference": (reference, candidate)}, []
    for role in dict.fromkeys(_ROLES.values()):
        ours, theirs = (
            [use for key, use in own.constants.items() if key[0] == role and key not in other.constants]
            for own, other in sides.values()
        )
        if len(ours) == len(theirs):
            pairs = zip(ours, theirs, strict=True)
            lines += [f"{a:.8g} against {b:.8g}{place_of(op)}" for (a, op), (b, _) in pairs]
        elif role == "adds" and not (ours and theirs):
            side = "candidate" if ours else "reference"
            lines += [f"only the {side} adds {a:.8g},{place_of(op)}".rstrip(",") for a, op in ours or theirs]
    for side, (own, other) in sides.items():
        lone = [(what, op) for what, op in own.decisions.items() if what not in other.decisions]
        lines += [f"only the {side} {what},{place_of(op)}".rstrip(",") for what, op in lone]
    return tuple(lines[:_MOST_LINES])
