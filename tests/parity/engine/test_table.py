"""The contract of a rule, checked for every row of the table on the row's own example.

Each use of the primitive is cut out of its example, so that no other operation's error is counted. All uses
then run side by side in a few programs, since compiling is what takes the time.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from param_decomp.parity.comparison.host import Keys, to_host
from param_decomp.parity.engine.arithmetic import PLAIN, noisy, wide
from param_decomp.parity.engine.compiled import CompiledRun, jit_block
from param_decomp.parity.engine.interpreter import engine_settings
from param_decomp.parity.engine.lanes import Lane, Mode, seeds
from param_decomp.parity.engine.rules.examples import sharding
from param_decomp.parity.engine.rules.rule import Kind
from param_decomp.parity.engine.rules.table import RULES, WITHOUT_RULE, definition_of, kind_of
from param_decomp.parity.engine.stepwise import run_stepwise
from param_decomp.parity.noise.samples import COARSE_GAIN, FINE_GAIN
from param_decomp.parity.programs.jax_internals import CALLS, primitives
from param_decomp.parity.programs.jaxprs import from_jaxpr
from param_decomp.parity.programs.program import Block, Program

MODULES = [
    f"jax.{name}"
    for name in """ad_checkpoint custom_batching custom_derivatives debug experimental.checkify
    experimental.custom_partitioning experimental.layout experimental.ode experimental.pallas
    experimental.sparse experimental.xla_metadata export extend.core.primitives ffi image nn ops random ref
    scipy.linalg scipy.signal scipy.sparse.linalg scipy.special scipy.stats""".split()
]
MATRICES = np.random.default_rng(0).standard_normal((2, 32, 32))
LANES = 17
# The real error, in predicted standard deviations. The verdict's own limit is 4√2. A rule allows for other
# machines and orders, so it may predict more than this one makes.
LEAST, MOST = 1 / 14, 2.0


def unlisted(names):
    return sorted(set(names) - {*RULES, *CALLS, *" ".join(WITHOUT_RULE.values()).split()})


def test_every_primitive_of_jax_has_a_rule_or_a_reason():
    """In a new process, since this one also holds the primitives of other tests and libraries."""
    code = f"import {', '.join(MODULES)}, {primitives.__module__} as j; print(*j.primitives())"
    names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert unlisted([*names.split(), "brand_new"]) == ["brand_new"]
    assert {"add", "pallas_call"} <= set(names.split())


def test_no_primitive_has_both_a_rule_and_a_reason():
    assert not RULES.keys() & " ".join(WITHOUT_RULE.values()).split()


@functools.cache
def rows():
    """The rows whose primitive exists here."""
    optional = ["lineax"] if importlib.util.find_spec("lineax") else []
    for name in [*MODULES, "equinox.internal", *optional]:
        importlib.import_module(name)
    existing = primitives()
    return {name: rule for name, rule in RULES.items() if name in existing}


@functools.cache
def traced(example, dtype):
    return jax.make_jaxpr(lambda a, b: jax.tree.leaves(example(a, b)))(*MATRICES.astype(dtype))


def within(ops):
    for op in ops:
        yield op
        for block in (*op.bodies, *op.hidden):
            yield from within(block.ops)


@dataclasses.dataclass(eq=False)
class Use:
    """One use of a primitive. `before` computes the inputs of `block` from its own, which are `given`."""

    name: str
    kind: Kind
    before: Block
    given: list
    block: Block


def uses_of(name, dtype):
    rule = RULES[name]
    block, constants = from_jaxpr(traced(rule.example, dtype), definition_of)
    given = [*MATRICES.astype(dtype), *constants]
    if rule.definition:  # It has been replaced by other operations, so the whole example stands for it.
        yield Use(name, Kind.ROUNDING, Block(block.inputs, [], block.inputs), given, block)
    for number, op in enumerate(block.ops):
        if used := next((each for each in within([op]) if each.name == name), None):
            # Each use needs variables of its own, so the example is read again.
            own = from_jaxpr(traced(rule.example, dtype), definition_of)[0]
            op = own.ops[number]
            reads = [var for var in dict.fromkeys(op.reads) if var.literal is None]
            before = Block(own.inputs, own.ops[:number], reads)
            yield Use(name, kind_of(used), before, given, Block(reads, [op], op.outputs))


def runs_in_half(rule):
    """LAPACK has no half precision, and a definition is made of other rows."""
    if rule.definition:
        return False
    try:
        jaxpr = traced(rule.example, jnp.bfloat16)
        if not rule.batches:
            jax.jit(rule.example).lower(*jaxpr.in_avals)
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


def joined(blocks, inputs):
    parts = ([x for block in blocks for x in getattr(block, part)] for part in ("inputs", "ops", "outputs"))
    return Program(Block(*parts), inputs, len(inputs), {}, False)


def on_host(value):
    host = to_host(value)
    return (host.data if isinstance(host, Keys) else host).astype(complex)


class Batch:
    """Uses that run as one program. Each run gives, for each use, the list of its results."""

    def __init__(self, uses, axis_type):
        self.uses, self.axis_type = uses, axis_type
        given = [x for use in uses for x in use.given]
        with self.mesh():
            operands = CompiledRun(joined([use.before for use in uses], given), PLAIN)()
        self.program = joined([use.block for use in uses], operands)
        self.noisy = noisy(self.program.block)
        self.compiled = functools.cache(functools.partial(CompiledRun, self.program))

    def mesh(self):
        is_explicit = self.axis_type is AxisType.Explicit
        return jax.set_mesh(sharding(self.axis_type).mesh) if is_explicit else contextlib.nullcontext()

    def run(self, arithmetic, lanes=None, stepwise=False):
        with self.mesh():
            if stepwise:
                return self.split(x.lanes for x in run_stepwise(self.program, arithmetic, lanes))
            return self.split(self.compiled(arithmetic)(lanes))

    def split(self, outputs):
        outputs = map(on_host, outputs)
        return {use: [next(outputs) for _ in use.block.outputs] for use in self.uses}

    def lanes(self, gains, modes=Mode.REPLAY):
        count, gains = len(gains), np.float32(gains)
        modes = np.broadcast_to(np.int8(modes).reshape(-1, 1), (count, len(self.noisy.noise.decisions)))
        return Lane(seeds(0, count), gains * FINE_GAIN, gains * COARSE_GAIN, modes)

    @functools.cached_property
    def plain(self):
        return self.run(PLAIN)

    @functools.cached_property
    def true(self):
        return self.run(wide(64))

    def noisy_outputs(self, gain=1.0, stepwise=False):
        return self.run(self.noisy, self.lanes([0, *[gain] * (LANES - 1)]), stepwise)

    @np.errstate(invalid="ignore")  # An infinity that is right has no error to count.
    def ratios(self, **options):
        """For each use that rounds, the root mean square of its real errors over their predicted size."""
        noisy_outputs, found = self.noisy_outputs(**options), {}
        for use in (use for use in self.uses if use.kind is Kind.ROUNDING):
            gain = COARSE_GAIN if use.block.outputs[0] in self.noisy.noise.facts.coarse else FINE_GAIN
            sigma = flat(
                np.sqrt(np.mean(abs(x - x[0]) ** 2, 0) * LANES / (LANES - 1)) for x in noisy_outputs[use]
            )
            error = abs(flat(self.plain[use]) - flat(self.true[use]))
            counted = (sigma > 0) | (error > 0)
            with np.errstate(divide="ignore"):
                found[use] = np.sqrt(np.mean((error[counted] * gain / sigma[counted]) ** 2))
        return found


def flat(arrays):
    return np.concatenate([x.ravel() for x in arrays])


def axis_type(name):
    """The type of the mesh that a row's example uses, if it uses one."""
    text = repr([eqn.params for eqn in traced(RULES[name].example, np.float32).eqns])
    return next((kind for kind in (AxisType.Explicit, AxisType.Auto) if kind.name in text), None)


@functools.cache
def batches(dtype):
    """Uses that span devices run apart, or every device would repeat all the others."""
    names = {rule.example if rule.definition else name: name for name, rule in rows().items()}.values()
    groups = {}
    for name in names:
        if dtype is np.float32 or runs_in_half(RULES[name]):
            for use in uses_of(name, dtype):
                decides = use.kind in (Kind.DECISION, Kind.QUANTISER)
                groups.setdefault((decides, axis_type(name)), []).append(use)
    return [Batch(uses, kind) for (_, kind), uses in groups.items()]


def outside_limits(dtype, **options):
    ratios = {use: x for batch in batches(dtype) for use, x in batch.ratios(**options).items()}
    return [(use.name, round(x, 3)) for use, x in ratios.items() if not LEAST < x < MOST], len(ratios)


def test_every_example_reaches_its_primitive_and_leaves_nothing_unknown():
    missed, unknown = [], []
    for name, rule in rows().items():
        jaxpr = traced(rule.example, np.float32)
        if name not in {op.name for op in within(from_jaxpr(jaxpr, keep_dead=True)[0].ops)}:
            missed.append(name)
    for example in {rule.example for rule in rows().values()}:
        block = from_jaxpr(traced(example, np.float32), definition_of)[0]
        unknown += [op.name for op in block.walk() if not op.bodies and kind_of(op) is Kind.UNKNOWN]
    assert (missed, unknown) == ([], [])


@pytest.mark.slow
@pytest.mark.parity_devices(4)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
class TestEveryRule:
    def test_the_predicted_error_is_near_the_real_one(self, dtype):
        assert outside_limits(dtype)[0] == []

    @pytest.mark.parametrize("gain", [1000, 1 / 30])
    def test_noise_of_the_wrong_size_would_be_noticed(self, dtype, gain):
        noticed, count = outside_limits(dtype, gain=gain)
        assert len(noticed) == count > 40

    def test_an_exact_operation_has_no_error_and_no_noise(self, dtype):
        wrong = []
        for batch in batches(dtype):
            noisy_outputs = batch.noisy_outputs(1000)
            for use in (use for use in batch.uses if use.kind is Kind.EXACT):
                results = zip(batch.plain[use], batch.true[use], noisy_outputs[use], strict=True)
                if not all(
                    (plain == true).all() and (plain == lanes).all() for plain, true, lanes in results
                ):
                    wrong.append(use.name)
        assert wrong == []

    def test_a_decision_replays_lane_0_and_can_flip(self, dtype):
        """Lanes 1 and 2 replay on operands moved both ways. With no jump, their mean is lane 0's result.

        Lane 3 decides for itself on the moved operands, and lane 4 follows it on the original ones.
        """
        (batch,) = [
            batch for batch in batches(dtype) if batch.uses[0].kind in (Kind.DECISION, Kind.QUANTISER)
        ]
        rng, inputs = np.random.default_rng(0), []
        for x in batch.program.inputs:
            if jnp.issubdtype(x.dtype, jnp.floating):
                x, step = np.float32(x), np.float32(rng.standard_normal(x.shape) / 4)
                x = np.stack([x, x + step, x - step, x + step, x])
            inputs.append(x)
        moved = [isinstance(x, np.ndarray) for x in inputs]
        lanes = batch.lanes([0] * 5, [Mode.OWN, Mode.REPLAY, Mode.REPLAY, Mode.OWN, Mode.FOLLOW])
        with engine_settings(False):
            results = batch.split(jit_block(batch.program.block, batch.noisy, moved)(inputs, lanes))
        jumping, stuck, changed = [], [], []
        for use, outputs in results.items():
            first, up, down, _, follower = (flat(x[lane] for x in outputs) for lane in range(5))
            if not np.allclose((up + down) / 2, first, atol=1e-4):
                jumping.append(use.name)
            if np.allclose(follower, first):
                stuck.append(use.name)
            others = flat(batch.plain[use]), flat(batch.true[use])
            if not all(np.allclose(x, first, atol=0.05) for x in others):
                changed.append(use.name)
        assert (jumping, stuck, changed) == ([], [], [])

    def test_the_stepwise_runner_agrees(self, dtype):
        assert outside_limits(dtype, stepwise=True)[0] == []
