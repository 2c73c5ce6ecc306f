"""`prove`: whether two programs are the same function of real numbers, for all inputs of their shapes."""

import contextlib
import dataclasses

from ..engine.exact.runner import OPERATION_WORK, ExactRunner, Identities
from ..engine.exact.terms import Obstacle, Oracle
from ..engine.exact.values import flatten
from ..engine.rules.table import RULES
from ..programs.program import Program
from ..programs.trace import first_line
from .differences import Traits, describe_differences

LARGEST_CHANCE = 1e-9
"""A proof counts only if the chance that it is false is under this."""

# Two lanes bring most programs under that chance, and each further one multiplies it by the same factor.
_LANES = (2, 3, 4, 8)
# A first call is mostly compiling, which takes about as long for each operation of the program as this
# many exact operations do. Every pair counts as having at least the fewest, and the most bounds the memory.
_RUNS_PER_OPERATION, _FEWEST, _MOST = 100, 100, 1500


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
    """Try to prove two programs equal. They must have been traced on the same arguments.

    The unknowns are the arrays in their `argument_paths`, and all else is taken as the traces have it.
    It raises nothing but the end of a check's time limit.
    """
    try:
        _require_comparable(candidate, reference)
        return _compare(candidate, reference)
    except Obstacle as obstacle:
        return Proof(False, obstacle=str(obstacle))
    except Exception as error:  # A check must not fail because its proof could not be tried.
        return Proof(False, obstacle=f"the exact arithmetic could not run it ({first_line(error)})")


def _require_comparable(candidate: Program, reference: Program) -> None:
    if registered := (candidate.defined | reference.defined) - RULES.keys():
        raise Obstacle(f"only a registered rule says what {min(registered)} computes")
    if not reference.names:
        raise Obstacle("the reference returns no array")
    types = [
        {path: (var.dtype, var.shape) for path, var in zip(x.names, x.block.outputs, strict=True)}
        for x in (candidate, reference)
    ]
    if types[0] != types[1]:
        raise Obstacle("their outputs differ in structure, shape or dtype")


def _compare(candidate: Program, reference: Program) -> Proof:
    operations = sum(1 for program in (candidate, reference) for _ in program.block.walk())
    work: float = OPERATION_WORK * _RUNS_PER_OPERATION * min(max(operations, _FEWEST), _MOST)
    lanes, identities = _LANES[0], Identities()
    while True:
        runner = ExactRunner(Oracle(lanes), work, identities)
        if failure := _attempt_each(runner, candidate, reference):
            if identities.hides_quotients:
                break
            return failure
        if runner.oracle.chance < LARGEST_CHANCE:
            return Proof(True, runner.oracle.chance)
        work, identities = runner.work, runner.identities
        if enough := [n for n in _LANES if n > lanes and runner.oracle.chance_with(n) < LARGEST_CHANCE]:
            lanes = enough[0]
        elif identities.hides_quotients:
            break
        else:
            identities = dataclasses.replace(identities, hides_quotients=True)
    raise Obstacle("the programs are too deep for the chance of a false proof to be bounded")


def _attempt_each(runner: ExactRunner, candidate: Program, reference: Program) -> Proof | None:
    """Try the runner's identities and then others, and return the first failure if all fail.

    Later attempts also know the sums of squares that earlier ones have met in either program.
    """
    failure = _attempt(runner, candidate, reference)
    others = [dataclasses.replace(runner.identities, rounds_constants=True)]
    if any(op.name == "exp" for op in reference.block.walk()):
        others.append(dataclasses.replace(runner.identities, splits_exponentials=True))
    names = {op.name for program in (candidate, reference) for op in program.block.walk()}
    if not names.isdisjoint(("sqrt", "rsqrt", "abs", "div")):
        ties = (False, True) if {"sqrt", "min"} <= names else (False,)
        others += [dataclasses.replace(runner.identities, factors=True, tie=tie) for tie in ties]
    with contextlib.suppress(Obstacle):
        for identities in others if failure else ():
            runner.identities = identities
            if not _attempt(runner, candidate, reference):
                return None
    return failure


def _attempt(runner: ExactRunner, candidate: Program, reference: Program) -> Proof | None:
    """Run both programs, and return the failure if any output differs."""
    runner.require_affordable(candidate, reference)
    oracle, outputs, traits = runner.oracle, [], []
    for program in (reference, candidate):
        traits.append(Traits())
        runner.watch = traits[-1].watch
        outputs.append(dict(zip(program.names, runner.run(program), strict=True)))
    for path, name in reference.names.items():
        if not oracle.equal(*(flatten(side[path], oracle) for side in outputs)).all():
            obstacle = f"no identity that it knows makes the two formulas of {name} the same"
            return Proof(False, obstacle=obstacle, differences=describe_differences(traits[1], traits[0]))
    return None
