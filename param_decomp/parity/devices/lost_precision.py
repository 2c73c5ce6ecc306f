"""A `precision=` that the reference has and the candidate has lost.

Checks run under `matmul_precision`, which gives a bare `@` the highest precision. So both sides are traced
once more without it, and their products are paired by the inputs that they are computed from.
"""

import collections
import dataclasses
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ..accelerators import Accelerator, distinct_accelerators
from ..comparison.host import rms, rms_distance, to_host
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaf
from ..diagnosis.precision import place
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.products import Product, product_of, terms_of
from ..engine.quirks import Quirk, Simulation
from ..engine.rules import rule
from ..engine.rules.table import kind_of, rule_of
from ..engine.rules.widths import FLOAT32, HALF, TINY, names_algorithm
from ..noise.wide import NoWideRun, run_wide
from ..programs.program import Block, Op, Program, Var
from ..programs.trace import Untraceable
from ..reports import wording
from ..reports.divergence import Divergence
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from ..reports.text import first_few
from ..settings import settings
from ..verdict.formula import Programs
from ..verdict.judge import Judgement, judge
from ..verdict.standard import Standard

# Fast accumulation ranks between TF32 and three passes of bfloat16, by the 13 bits that an H100 keeps.
_FAST_ACCUMULATION = 2.0**-13

# The standards whose reference asks for no precision, so that a pin's is traced once and not for each check.
_asks_nothing: weakref.WeakSet[Standard] = weakref.WeakSet()


class _Ancestry(NamedTuple):
    """The program's inputs that a value is computed from."""

    direct: frozenset[Hashable] = frozenset()  # Those that reach it through no product,
    fed: frozenset[Hashable] = frozenset()  # through exactly one,
    every: frozenset[Hashable] = frozenset()  # and in any way.


class _ProductUse(NamedTuple):
    """One product of a program. `work` counts its multiply-adds, over all trips of the scans around it."""

    op: Op
    ancestry: _Ancestry
    work: int
    is_narrow: bool  # Its operands were widened from half precision, so rounding them again loses nothing.


class _Loss(NamedTuple):
    """What one device makes of the products that ask for too little, each beside the reference's."""

    pairs: dict[Op, Op]
    product: Product
    leaves: list[LeafReport]  # Those that it fails, worst first.
    error: float  # Relative to the worst leaf's root mean square.


def with_lost_precision(
    judgement: Judgement,
    programs: Programs,
    as_written: Programs,
    standard: Standard,
    options: Options,
    device: Accelerator | None,
) -> Judgement:
    """Add the leaves that fail if the present device loses precision, or a warning if another one would."""
    if not (theirs := _reference_that_asks(programs, as_written, standard)):
        return judgement
    devices = distinct_accelerators(settings()) | ({device.name: device} if device else {})
    try:
        ours = as_written.candidate()
        if not any(_obeys_precision(op) and _precision_of(op) != '"highest"' for op in ours.block.walk()):
            return judgement
        losses = _losses(ours, theirs, list(devices.values()), standard, options)
    except Untraceable:
        return judgement
    except NoWideRun as error:
        return judgement.with_caveats(Finding(Kind.PRECISION_NOT_SEARCHED, reason=str(error)))
    if device and (loss := losses.get(device.name)):
        return judgement.with_report(_with_failing_leaves(judgement.report, loss, device))
    if not losses:
        return judgement
    pairs = {op: other for loss in losses.values() for op, other in loss.pairs.items()}
    products = list(dict.fromkeys((_line(op), _remedy(other)) for op, other in pairs.items()))
    effects = [
        (name, x.leaves[0].name, x.error, x.leaves[0].used, str(x.product)) for name, x in losses.items()
    ]
    return judgement.with_caveats(Finding(Kind.LOWER_PRECISION_REQUESTED, products=products, effects=effects))


def _reference_that_asks(programs: Programs, as_written: Programs, standard: Standard) -> Program | None:
    """Give the reference as it is written, if any of its products asks for a precision."""
    if standard in _asks_nothing:
        return None
    # A reference that has just been measured shows without a new trace whether it has any such product.
    measured = None if standard.is_pinned else programs.reference()
    may_ask = standard.is_pinned or (measured and any(map(_obeys_precision, measured.block.walk())))
    program = as_written.reference() if may_ask else None
    if program and any(_obeys_precision(op) and _precision_of(op) for op in program.block.walk()):
        return program
    _asks_nothing.add(standard)
    return None


def _obeys_precision(op: Op) -> bool:
    """Whether `precision=` can change it."""
    return rule_of(op).on_matrix_unit and any(
        var.dtype in (np.float32, np.complex64, *TINY) for var in op.inputs[:2]
    )


def _precision_of(op: Op) -> str | None:
    """Spell a product's `precision` as the user would. Returns None for the default."""
    precision = op.params["precision"]
    if names_algorithm(op):
        return repr(precision) if isinstance(precision, tuple) else f'"{precision}"'
    names = {each.name for each in precision} if isinstance(precision, tuple) else set()
    return next((f'"{name.lower()}"' for name in ("HIGHEST", "HIGH") if name in names), None)


def _uses(program: Program) -> list[_ProductUse]:
    ancestries: dict[Var, _Ancestry] = collections.defaultdict(_Ancestry)
    narrow: set[Var] = set()
    uses: dict[Op, _ProductUse] = {}
    for var, value in zip(program.block.inputs, program.inputs, strict=True):
        if is_inexact(var.dtype) and var.size:
            # The two sides may close over one array in different layouts, so it is known by its values.
            name = frozenset([(var.size, float(np.nan_to_num(np.abs(to_host(value)).max())))])
            ancestries[var] = _Ancestry(name, every=name)

    def join(sources: Sequence[Var]) -> _Ancestry:
        return _Ancestry(
            *(frozenset().union(*sets) for sets in zip(*(ancestries[v] for v in sources), strict=True))
        )

    def flow(sources: Sequence[Var], targets: Sequence[Var]) -> bool:
        """Whether any target has gained an ancestor."""
        new = {target: join([source, target]) for source, target in zip(sources, targets, strict=False)}
        has_gained = any(ancestries[target] != ancestry for target, ancestry in new.items())
        ancestries.update(new)
        return has_gained

    def visit(block: Block, trips: int) -> None:
        for op in block.ops:
            for body in op.bodies:
                flow(op.inputs, body.inputs)
                narrow.update(inner for x, inner in zip(op.inputs, body.inputs, strict=False) if x in narrow)
                visit(body, trips * op.params.get("length", 1))
                while flow(op.bodies[-1].outputs[: op.carried], body.inputs):
                    visit(body, trips * op.params.get("length", 1))
                flow(body.outputs, op.outputs)
            if op.bodies:
                continue
            ancestry, floats = join(op.inputs), [var for var in op.inputs if is_inexact(var.dtype)]
            is_narrow = bool(floats) and all(var in narrow or var.dtype in (*HALF, *TINY) for var in floats)
            if rule_of(op).on_matrix_unit:
                uses[op] = _ProductUse(op, ancestry, trips * op.outputs[0].size * terms_of(op), is_narrow)
                ancestry = _Ancestry(fed=ancestry.direct, every=ancestry.every)
            elif is_narrow and kind_of(op) is rule.Kind.EXACT:
                narrow.update(op.outputs)
            ancestries.update(dict.fromkeys(op.outputs, ancestry))

    visit(program.block, 1)
    return list(uses.values())


def _likeness(one: _ProductUse, other: _ProductUse) -> tuple[float, ...]:
    """Larger for products that are more likely the same. Its first number is 0 for unrelated ones."""

    def overlap(a: frozenset[Hashable], b: frozenset[Hashable]) -> float:
        # A product that is fused from several, or runs in a scan, has the inputs of them all.
        return len(a & b) / min(len(a), len(b)) if a and b else float(a == b)

    ours, theirs = one.ancestry, other.ancestry
    return (
        overlap(ours.direct, theirs.direct),
        one.op.is_backward == other.op.is_backward,
        -len(ours.every ^ theirs.every),
        -len(ours.direct ^ theirs.direct) - len(ours.fed ^ theirs.fed),
        terms_of(one.op) == terms_of(other.op),
    )


def _groups(
    ours: list[_ProductUse], theirs: list[_ProductUse]
) -> list[tuple[list[_ProductUse], list[_ProductUse]]]:
    """Set the candidate's products beside the reference's that are most like them. Ties share a group."""
    groups: dict[tuple[int, ...], list[_ProductUse]] = collections.defaultdict(list)
    for use in ours:
        scores = [_likeness(use, other) for other in theirs]
        if (best := max(scores))[0] > 0:
            groups[tuple(i for i, score in enumerate(scores) if score == best)].append(use)
    return [(some, [theirs[i] for i in numbers]) for numbers, some in groups.items()]


def _less_precise_products(
    groups: list[tuple[list[_ProductUse], list[_ProductUse]]],
    ours: list[_ProductUse],
    theirs: list[_ProductUse],
    device: Accelerator,
) -> dict[Op, Op]:
    """Find the candidate's products that the device rounds more than their counterparts."""

    def unit(use: _ProductUse) -> float:
        product = product_of(use.op, device)
        if product and product.is_fast:
            return _FAST_ACCUMULATION
        return max(product.unit if product and not use.is_narrow else 0.0, FLOAT32)

    def work(uses: list[_ProductUse], level: float = math.inf) -> int:
        return sum(use.work for use in uses if unit(use) <= level)

    pairs = {}
    for own, others in groups:
        if not (
            asking := [other for other in others if _obeys_precision(other.op) and _precision_of(other.op)]
        ):
            continue
        level = max(map(unit, asking))
        # A rewrite may do less work or more. Precision is lost only if both its amount and its share fall.
        precise, wanted = work(own, level), work(others, level)
        if precise >= wanted or precise * work(others) >= wanted * work(own):
            continue
        # Products that are only similar may be paired wrongly, so the whole program must show the loss too.
        if any(use.ancestry != others[0].ancestry for use in own) and work(ours, level) >= work(
            theirs, level
        ):
            continue
        # Where the two sides have as many, those in the same places are counterparts.
        twins = others if len(own) == len(others) else asking[:1] * len(own)
        lost = {
            use.op: twin.op for use, twin in zip(own, twins, strict=True) if unit(use) > level >= unit(twin)
        }
        pairs.update(lost)
    return pairs


def _losses(
    candidate: Program, reference: Program, devices: list[Accelerator], standard: Standard, options: Options
) -> dict[str, _Loss]:
    """Find the devices on which those products alone move the outputs beyond float32's tolerance."""
    ours, theirs = _uses(candidate), _uses(reference)
    groups, losses = _groups(ours, theirs), {}
    for device in devices:
        if not (pairs := _less_precise_products(groups, ours, theirs, device)):
            continue
        products = {op: _main_error(op, device) for op in pairs}
        simulation = Simulation(candidate.block, {op: Quirk(product) for op, product in products.items()})
        exact = {path: x for path, x in run_wide(candidate, 32).items() if path in standard.expected}
        truth = Standard(
            {p: Leaf(candidate.names[p], x) for p, x in exact.items()}, standard.for_wide_runs().noise
        )
        outputs = zip(
            candidate.names, CompiledRun(candidate, Arithmetic(32, simulation=simulation))(), strict=True
        )
        rounded = {path: Leaf(candidate.names[path], to_host(x)) for path, x in outputs if path in exact}
        failed = judge(rounded, truth, dataclasses.replace(options, allow_nan=True)).report.failed_leaves
        if failed := [leaf for leaf in failed if leaf.used > options.allow_less_precise]:
            product, worst = next(product for product in products.values() if product), failed[0].path
            error = rms_distance(rounded[worst].value, exact[worst]) / (rms(exact[worst]) or 1.0)
            losses[device.name] = _Loss(pairs, product, failed, error)
    return losses


def _main_error(op: Op, device: Accelerator) -> Product | None:
    """The operands' rounding outweighs any truncation, and without that most devices share a compilation."""
    product = product_of(op, device)
    return dataclasses.replace(product, block=None) if product and product.unit else product


def _line(op: Op) -> str:
    return str(op.source or op.name)


def _remedy(theirs: Op) -> str:
    where = f" at {theirs.source.position}" if theirs.source else ""
    return f"give this product precision={_precision_of(theirs)}, as the reference does{where}"


def _with_failing_leaves(report: Report, loss: _Loss, device: Accelerator) -> Report:
    (op, theirs), *rest = loss.pairs.items()
    failed = {leaf.path: msgspec.structs.replace(leaf, findings=leaf.findings[:1]) for leaf in loss.leaves}
    worst = loss.leaves[0]
    finding = Finding(Kind.LOSES_PRECISION_ON_DEVICE, error=loss.error, used=worst.used)
    failed[worst.path] = msgspec.structs.replace(worst, findings=(finding,))
    others = dict.fromkeys(f"it is lost too at {_line(each)}" for each, _ in rest if each.source != op.source)
    divergence = Divergence(
        f"The candidate asks for less precision than the reference, so {device} multiplies in {loss.product}",
        place(op),
        place(theirs),
        hints=(_remedy(theirs), *first_few(list(others))),
    )
    return dataclasses.replace(
        report,
        leaves=tuple(failed.get(leaf.path, leaf) for leaf in report.leaves),
        caveats=tuple(caveat for caveat in report.caveats if caveat.kind not in wording.NOT_SIMULATED),
        divergence=divergence,
        simulated=device.name if device.is_simulated else "",
    )
