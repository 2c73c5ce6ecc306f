"""`prove`: whether two programs are the same function of real numbers, for all inputs of their shapes."""

import dataclasses

from ..programs.program import Program


@dataclasses.dataclass(frozen=True)
class Proof:
    """The outcome of an attempt. Failing to prove does not show that the programs differ.

    `chance` bounds the probability that two different functions are proved the same. `obstacle` says why
    there is no proof, and `differences` are the lines in which the two programs part.
    """

    proved: bool
    chance: float = 1.0
    obstacle: str = ""
    differences: tuple[str, ...] = ()


def prove(candidate: Program, reference: Program) -> Proof:
    """Try to prove two programs equal. They must have been traced on the same arguments. Never raises."""
    return Proof(False, obstacle="the exact arithmetic has no rules yet")
