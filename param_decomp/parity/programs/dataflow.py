"""Which values of a program depend on which."""

import dataclasses
from collections.abc import Iterable, Sequence

from .program import Block, Op, Var


def needed_ops(ops: Sequence[Op], outputs: Iterable[Var]) -> list[Op]:
    """Drop the operations that no output depends on. Control flow is kept or dropped whole."""
    live, kept = set(outputs), []
    for op in reversed(ops):
        if not live.isdisjoint(op.outputs):
            live.update(op.reads)
            kept.append(op)
    return kept[::-1]


def without_effects(block: Block) -> Block:
    """Drop the operations that no output depends on, if they print, call back or hold other programs."""
    unneeded = set(block.ops).difference(needed_ops(block.ops, block.outputs))
    ops, gone = [], set[Var]()
    for op in block.ops:
        is_pure = not (op.bodies or op.hidden or "callback" in op.name)
        if op in unneeded and not (op.outputs and is_pure and gone.isdisjoint(op.inputs)):
            gone.update(op.outputs)
        else:
            ops.append(
                dataclasses.replace(op, bodies=(*map(without_effects, op.bodies),)) if op.bodies else op
            )
    return Block(block.inputs, ops, block.outputs)


def downstream(block: Block, sources: Iterable[Var]) -> set[Var]:
    """Find the values that depend on any of `sources`, through data or through control flow."""
    reached = set(sources)
    if reached:
        _follow(block, reached)
    return reached


def _follow(block: Block, reached: set[Var]) -> None:
    def connect(sources: Sequence[Var], targets: Sequence[Var]) -> None:
        reached.update(target for source, target in zip(sources, targets, strict=False) if source in reached)

    for op in block.ops:
        # A loop's results feed its next trip, so its bodies are visited until nothing more is reached.
        count = -1
        while op.bodies and count != (count := len(reached)):
            for body in op.bodies:
                connect(op.inputs, body.inputs)
                connect(op.bodies[-1].outputs[: op.carried], body.inputs)
                _follow(body, reached)
        for body in op.bodies[-1:] if op.name == "while" else op.bodies:
            connect(body.outputs, op.outputs)
        connect(op.inputs[: op.carried], op.outputs)
        if not reached.isdisjoint(_read_by_every_result(op)):
            reached.update(op.outputs)


def _read_by_every_result(op: Op) -> list[Var]:
    if op.name == "while":
        return op.bodies[0].outputs
    return op.inputs if op.name == "cond" or not op.bodies else []
