"""Instances of the project's own classes, on their way into another revision's function and out of it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding
from tests.parity.pins.project import Bench

pytestmark = pytest.mark.usefixtures("without_diagnosis")

X = jnp.asarray(np.linspace(0.5, 2, 6, dtype="float32"))
EXACT = {"rtol": 0, "atol": 0}
# Each way of holding code leads to a 2.5.
MODEL = """
import dataclasses, enum, functools, typing
import equinox as eqx
from flax import nnx

def scale(x):
    return x * 2.5

jitted = jax.jit(scale)

class Mode(enum.Enum):
    FAST = 1
    def __call__(self, x):
        return scale(x)

@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int = 3
    def __call__(self, x):
        return scale(x)

class Pair(typing.NamedTuple):
    first: int
    def __call__(self, x):
        return scale(x)

class Plain:
    def __init__(self):
        self.itself, self.act = self, lambda x: x * 2.5
    def __call__(self, x):
        return self.itself.act(x)

class Eqx(eqx.Module):
    weight: jax.Array
    config: Config = eqx.field(static=True)
    def __call__(self, x):
        return self.config(x) * self.weight

class Nnx(nnx.Module):
    def __init__(self):
        self.weight, self.last = nnx.Param(jnp.ones(6)), jnp.zeros(6)
    def __call__(self, x):
        return x * 2.5 * self.weight

def train(model, x):
    model.weight[...] += model(x)
    model.last = model(x)
    return model, Mode.FAST, scale
"""


@pytest.fixture
def lm(repository):
    """Today's module, in which the 2.5 of the last commit has become 7."""
    repository.module("lm.py", MODEL)
    repository.write("run.py", "call = lambda f, x: f(x)")
    repository.commit()
    repository.edit("lm.py", "2.5", "7.0")
    repository.edit("lm.py", "width: int = 3", "width: int = 3\n    newer: int = 0")
    repository.edit("lm.py", "def train", "class Newer: ...\n\ndef train")
    return repository.today("lm")


def test_no_argument_brings_todays_code_into_the_old_function(lm):
    def through(tree):
        return lambda x: jax.tree.unflatten(tree, [jnp.ones(6)])(x)

    graph, state = nnx.split(lm.Nnx())
    arguments = {
        "function": lm.scale,
        "jitted function": lm.jitted,
        "partial": lm.functools.partial(lm.scale),
        "method": lm.Config().__call__,
        "enum member": lm.Mode.FAST,
        "config": lm.Config(),
        "named tuple": lm.Pair(1),
        "object with a cycle and a lambda": lm.Plain(),
        "Equinox module": lm.Eqx(jnp.ones(6), lm.Config()),
        "NNX module": lm.Nnx(),
        "inside a library's module": nnx.Sequential(lm.Nnx()),
        "NNX graph": lambda x: nnx.merge(graph, state)(x),
        "tree structure": through(jax.tree.structure(lm.Eqx(jnp.ones(6), lm.Config()))),
        "module": lambda x, module=lm: module.scale(x),
    }
    call = parity.at("HEAD", "run:call")
    assert {name: call(f, X)[0] for name, f in arguments.items()} == dict.fromkeys(arguments, 1.25)
    assert {name: f(X)[0] for name, f in arguments.items()} == dict.fromkeys(arguments, 3.5)


@pytest.mark.parametrize("convert", [None, lambda *args: args])
def test_no_argument_brings_the_old_code_into_the_candidate(lm, repository, convert):
    model, old, new = (
        parity.at("HEAD", "lm:Nnx")(),
        parity.at("HEAD", "run:call"),
        repository.today("run").call,
    )
    assert model(X)[0] == 1.25
    for sides in ((new, old), (old, new), (new, new)):
        with fails_at("output"):
            parity.assert_parity(*sides, model, X, convert=convert, **EXACT)


def test_what_the_old_function_mutates_reaches_the_callers_object(lm):
    model = lm.Nnx()
    assert parity.at("HEAD", "lm:train")(model, jnp.ones(6))[0] is model
    assert (type(model), model.weight[0], model.last[0]) == (lm.Nnx, 3.5, 8.75)


def test_results_and_mutations_compare_across_revisions(repository):
    repository.module("lm.py", MODEL)
    repository.commit()
    repository.edit("lm.py", "x * 2.5 * self.weight", "(x * 2 + x / 2) * self.weight")
    lm = repository.today("lm")
    report = parity.assert_parity(lm.train, parity.at("HEAD", "lm:train"), lm.Nnx(), X, grad=True)
    assert {"args[0].last", "output[0].weight.value", "output[1]"} <= {leaf.name for leaf in report.leaves}


@pytest.mark.parametrize("width", ["3  # As it was.", "4"])
def test_a_constructor_that_only_one_side_has_run_weakens_the_check(repository, width):
    repository.module("lm.py", MODEL, "pad = lambda config, x: x + config.width\n")
    repository.commit()
    repository.edit("lm.py", "int = 3", f"int = {width}")
    lm, old = repository.today("lm"), parity.at("HEAD", "lm:pad")
    old_config = parity.at("HEAD", "lm:Config")()
    for config, convert in [(lm.Config(), None), (old_config, None), (old_config, lambda *args: args)]:
        report = parity.assert_parity(lm.pad, old, config, X, convert=convert, **EXACT)
        assert has_finding(report, Kind.CONSTRUCTOR_NOT_COMPARED, name="lm:Config") == (width == "4")
    with fails_at("output") if width == "4" else contextlib.nullcontext():
        parity.assert_parity(lm.pad, old, old_config, X, convert=lambda _, x: (lm.Config(), x), **EXACT)


def test_a_pin_of_an_old_function_holds_no_path_of_this_machine(repository, monkeypatch):
    monkeypatch.delenv("PARITY_LOCATE")
    repository.module("lm.py", "def scale(x):\n    return jnp.sin(x) * 2.5\n")
    repository.commit()
    bench = Bench(repository.root)
    bench.write(lambda: parity.Case(parity.at("HEAD", "lm:scale"), X))
    assert b"parity-revision" not in bench.file.read_bytes()
    with pytest.raises(parity.Mismatch, match="lm.py:4"):
        parity.frozen(bench.file).check(lambda x: jnp.sin(x) * 2.501)


def test_what_has_no_counterpart_is_refused_by_name(lm, repository):
    class Local(lm.Nnx): ...

    call = parity.at("HEAD", "run:call")
    for argument, message in [
        (lm.Newer(), "lm.Newer, which does not exist at HEAD"),
        (Local(), "Local, which builds on another version's code"),
        (jax.jit(lm.scale), "cannot be rebuilt"),
    ]:
        with pytest.raises(parity.RevisionError, match=message):
            call(argument, X)
    old = parity.at("HEAD", "lm:Plain")()
    repository.edit("lm.py", "self, lambda x: x * 7.0", "self, scale")
    with pytest.raises(parity.RevisionError, match="no clear counterpart.*convert="):
        parity.assert_parity(lambda f, x: f(x), call, old, X)
    del lm.Plain
    with pytest.raises(parity.RevisionError, match="lm.Plain, which does not exist now"):
        parity.assert_parity(lambda f, x: f(x), call, old, X)


def test_an_object_whose_attributes_have_changed_gets_advice(lm):
    model = lm.Nnx()
    del model.weight
    with pytest.raises(AttributeError, match="build them with parity.at"):
        parity.at("HEAD", "run:call")(model, X)
    with pytest.raises(AttributeError, match="give the check a convert="):
        parity.assert_parity(lambda m: m.newer, lambda m: m.weight[...], parity.at("HEAD", "lm:Nnx")())
