"""`assert_collectives_agree`: finding deadlocks and crossed collectives without running anything."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Traced

from ..comparison.trees import Path, flatten, is_array, rebuild
from ..errors import CollectiveError
from ..programs.calls import Function
from ..programs.jaxprs import from_jaxpr
from ..reports.findings import Finding, Kind
from ..reports.ledger import record_as_check
from .schedules import Schedule, agree, compiled_schedule, describe_crossing, side_by_side
from .variation import Analysis, analyse


def assert_collectives_agree(programs: Function | Sequence[Function], *args: Any, grad: bool = True) -> None:
    """Check that all devices issue the same collectives in the same order, or raise `CollectiveError`.

    `programs` is one function, or a list with one per rank. They are traced, and a list is compiled too, but
    nothing runs, so an array in `args` may be a `jax.ShapeDtypeStruct`. Unless `grad` is false, the backward
    pass is checked as well, where JAX can derive one.
    """
    __tracebackhide__ = True
    functions = [programs] if callable(programs) else programs
    if not isinstance(functions, Sequence) or not functions or not all(map(callable, functions)):
        raise TypeError("programs must be a function, or a list with one function per rank.")
    with record_as_check("assert_collectives_agree", CollectiveError) as weakened:
        weakened += _check({n: _trace(fn, args) for n, fn in enumerate(functions)}, len(functions), "")
        if grad:
            weakened += _check_backward(functions, args)


def _check_backward(functions: Sequence[Function], args: tuple[Any, ...]) -> list[Finding]:
    """Raise `CollectiveError`, or return a caveat for what could not be checked."""
    __tracebackhide__ = True
    attempts = [_backward(functions, args, range(len(args)))]
    if len(attempts[0]) < len(functions) and len(args) > 1:
        # What stands in the way may touch the data alone, while training differentiates the weights.
        attempts += [_backward(functions, args, [position]) for position in range(len(args))]
    try:
        for ranks in attempts:
            _check(ranks, len(functions), " with the backward pass")
    except CollectiveError as error:
        advice = "The forward pass agrees. If this program is never differentiated, pass grad=False."
        raise CollectiveError(f"{error}\n{advice}") from None
    if len(attempts[0]) == len(functions):
        return []
    lacking = [
        f"args[{n}]" for n, ranks in enumerate(attempts[1:] or attempts) if len(ranks) < len(functions)
    ]
    return [Finding(Kind.NO_BACKWARD_PASS, names=lacking)]


def _backward(functions: Sequence[Function], args: tuple[Any, ...], wrt: Sequence[int]) -> dict[int, Traced]:
    """Trace the backward pass for the arguments at the positions `wrt`.

    Returns the programs that have one, by rank.
    """
    ranks = {}
    for number, fn in enumerate(functions):
        # It has just been traced, so a failure means no reverse mode: a while loop, pmax, a callback.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            ranks[number] = _trace(fn, args, wrt)
    return ranks


def _trace(fn: Function, args: tuple[Any, ...], wrt: Sequence[int] = ()) -> Traced:
    __tracebackhide__ = True
    arrays: dict[Path, Any] = {}
    rebuild(args, lambda path, leaf: arrays.setdefault(path, leaf) if _is_input(leaf) else leaf)

    def forward(*values: Any) -> list[Any]:
        given = dict(zip(arrays, values, strict=True))
        inputs = rebuild(args, lambda path, leaf: given.get(path, leaf))
        # With what `fn` leaves in its arguments, or the compiler would drop the collectives behind that.
        outputs = [leaf.value for leaf in flatten((fn(*inputs), inputs)).values()]
        return [x for x in outputs if isinstance(x, jax.Array) and all(x is not value for value in values)]

    def both(*values: Any) -> Any:
        def differentiable(chosen: dict[int, Any]) -> list[Any]:
            return list(filter(_is_inexact, forward(*(chosen.get(i, x) for i, x in enumerate(values)))))

        chosen = {i: values[i] for i, path in enumerate(arrays) if path[0] in wrt and _is_inexact(values[i])}
        outputs, pullback = jax.vjp(differentiable, chosen)
        return outputs, pullback(outputs)  # The outputs have just the types that cotangents need.

    try:
        return jax.jit(both if wrt else forward).trace(*arrays.values())
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise ValueError(
            f"The program uses a collective outside any mesh ({str(error).split('.')[0]}). "
            "Pass the whole program, with its jax.shard_map or jax.pmap."
        ) from None


def _is_input(value: Any) -> bool:
    return is_array(value) or isinstance(value, jax.ShapeDtypeStruct)


def _is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _check(ranks: dict[int, Traced], count: int, when: str) -> list[Finding]:
    """Raise `CollectiveError`, or return a caveat for what could not be checked."""
    __tracebackhide__ = True
    analyses = {
        number: analyse(*from_jaxpr(traced.jaxpr, keep_dead=True)) for number, traced in ranks.items()
    }
    for number, analysis in analyses.items():
        if analysis.faults:
            whose = f" in rank {number}'s program" if count > 1 else ""
            faults = "\n\n".join(analysis.faults)
            raise CollectiveError(f"Devices can issue different collectives{whose}{when}.\n{faults}")
    if len(ranks) > 1:
        _compare({number: analysis.schedule for number, analysis in analyses.items()}, f"in the jaxpr{when}")
        modules = {number: _compile(traced, analyses[number]) for number, traced in ranks.items()}
        schedules = {number: compiled_schedule(module) for number, module in modules.items() if module}
        _compare(schedules, f"in the compiled module{when}")
        if len(schedules) < len(ranks):
            return [Finding(Kind.NOT_COMPILED)]
    return []


def _compile(traced: Traced, analysis: Analysis) -> str | None:
    """Return the compiled module; None for a program on an `AbstractMesh`, with no devices to compile for."""
    __tracebackhide__ = True
    try:
        module = traced.lower().compile().as_text()
    except (RuntimeError, ValueError):
        if analysis.has_abstract_mesh:
            return None
        raise
    if not module:
        raise NotImplementedError("This backend does not show its compiled modules. Use JAX_PLATFORMS=cpu.")
    return str(module)


def _compare(schedules: dict[int, Schedule], where: str) -> None:
    __tracebackhide__ = True
    first = min(schedules, default=0)
    if others := [number for number, schedule in schedules.items() if not agree(schedules[first], schedule)]:
        titles = f"rank {first}", f"rank {others[0]}"
        also = f" (so does rank {', '.join(map(str, others[1:]))})" if others[1:] else ""
        raise CollectiveError(
            f"Rank {others[0]} issues other collectives than rank {first}{also}, {where}:\n"
            f"{side_by_side(titles, schedules[first], schedules[others[0]])}\n"
            "Ranks that disagree hang, or pair the wrong collectives and get wrong numbers. "
            "Give every rank the same program, and let what differs by rank be data."
        )
    # Two ranks may cross each other and not the first. Of ranks with one schedule, any stands for all.
    distinct = sorted({schedule: number for number, schedule in reversed(schedules.items())}.values())
    for one, other in itertools.combinations(distinct, 2):
        if crossing := describe_crossing((f"rank {one}", f"rank {other}"), schedules[one], schedules[other]):
            raise CollectiveError(
                f"Rank {other} orders its collectives unlike rank {one}, {where}:\n{crossing}\n"
                "Issue them in one order on every rank; sort any set or dict that the order comes from."
            )
