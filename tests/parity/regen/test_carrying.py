"""A pin whose generator moves to another tree: checked through `convert=`, and carried over by regen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding
from tests.parity.pins.project import generator, text_of

pytestmark = pytest.mark.usefixtures("without_diagnosis")

EXACT = {"rtol": 0, "atol": 0}
X = np.linspace(-1, 1, 4, dtype="float32")


def layers(seed=0):
    weights = np.random.default_rng(seed).normal(size=(3, 4, 4)).astype("float32") / 2
    return [{"w": jnp.asarray(w), "b": jnp.zeros(4)} for w in weights]


def looped(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


def scanned(stacked, x, reverse=False):
    step = lambda x, layer: (jnp.tanh(x @ layer["w"] + layer["b"]), None)
    return jax.lax.scan(step, x, stacked, reverse=reverse)[0]


def backwards(stacked, x):
    return scanned(stacked, x, reverse=True)


def stacking(layers, x):
    return parity.stack(layers), x


def doubled(tree):
    return jax.tree.map(lambda x: x * 2, tree)


@pytest.mark.slow
@pytest.mark.parametrize("store", [True, False])
def test_a_pin_is_checked_before_and_after_its_generator_moves_and_then_carried_over(bench, store):
    case = lambda *args: parity.Case(*args, grad=True, store_inputs=store)
    bench.write(lambda: case(looped, layers(), X)).check(scanned, convert=stacking)
    if store:
        parity.frozen(bench.file).check(scanned, convert=stacking)
    old = bench.file.read_bytes()

    pin = bench.define(lambda: case(backwards, *stacking(layers(), X)))
    assert has_finding(pin.check(scanned, convert=stacking), Kind.GENERATOR_MOVED, names=[])
    with fails_at("output"):
        pin.check(backwards, convert=stacking)
    with pytest.raises(parity.PinError, match="carries the pin over.*convert="):
        pin.check(scanned)
    assert bench.regen().headline == "inputs and outputs changed"

    pin = bench.define(lambda: case(scanned, *stacking(layers(), X)))
    assert bench.regen(check=True).status == "rearranged" and bench.file.read_bytes() == old
    assert [bench.regen().status, bench.regen().status] == ["carried", "current"]
    pin.check(scanned)


def test_other_values_are_carried_over_only_by_a_conversion_that_is_given(bench):
    options = {"rtol": 1e-5, "atol": 1e-6}
    bench.write(lambda: parity.Case(looped, layers(), X, **options))
    pin = bench.define(lambda: parity.Case(backwards, *stacking(layers(seed=1), X), **options))
    assert has_finding(pin.check(scanned, convert=stacking), Kind.GENERATOR_MOVED, names=["args[0]['w']"])
    # A failure under a guess that no value bears out is not held against the code.
    assert bench.regen().headline == "inputs changed" and "--convert" in text_of(bench.regen())
    assert bench.regen(convert=stacking).headline == "inputs and outputs changed"

    bench.define(lambda: parity.Case(scanned, *stacking(layers(seed=1), X), **options))
    assert bench.regen().status == "moved" and "on the old inputs:\n  pass" in text_of(bench.regen())
    assert "does not give the generator's tree" in text_of(bench.regen(convert=lambda *args: args))
    assert bench.regen(convert=stacking).status == "carried"


def attention(dtype):
    draw = lambda seed: np.random.default_rng(seed).normal(size=(12, 12)).astype(dtype)
    projections = lambda i: {n: {"w": draw([i, ord(n)]), "b": np.zeros(12, dtype)} for n in "kqv"}
    return [projections(i) for i in range(2)]


def fuse(join):
    return lambda layer: {"qkv": {key: join([layer[n][key] for n in "qkv"]) for key in "wb"}}


side_by_side = fuse(lambda xs: np.concatenate(xs, -1))
by_head = fuse(lambda xs: np.stack([x.reshape(*x.shape[:-1], 3, 4) for x in xs], -2))
LAYOUTS = {
    "stacked": parity.stack,
    "stacked last": lambda layers: parity.stack(layers, -1),
    "fused": lambda layers: [*map(side_by_side, layers)],
    "fused by head": lambda layers: [*map(by_head, layers)],
    "fused and stacked": lambda layers: parity.stack(map(side_by_side, layers)),
    "transposed": lambda layers: jax.tree.map(np.transpose, layers),
    "renamed": lambda layers: {f"block_{i}": layer for i, layer in enumerate(layers)},
}


@pytest.mark.parametrize("dtype", ["float32", jnp.bfloat16])
@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_worked_out_for_weights_biases_and_moments(bench, name, is_undone, dtype):
    """Each element of the results is another number, so one that is misplaced among the zeros shows."""
    weights = attention(dtype)
    numbers = iter(np.random.default_rng(0).permutation(2000))
    marks = jax.tree.map(lambda x: np.float32([next(numbers) for _ in x.flat]).reshape(x.shape), weights)

    def case(layout):
        state = {"params": layout(weights), "mu": layout(jax.tree.map(np.zeros_like, weights))}
        step = lambda state: {key: jax.tree.map(np.add, x, layout(marks)) for key, x in state.items()}
        return lambda: parity.Case(step, state, **EXACT)

    old, new = (LAYOUTS[name], list) if is_undone else (list, LAYOUTS[name])
    bench.write(case(old))
    bench.define(case(new))
    assert (outcome := bench.regen()).status == "carried", text_of(outcome)


@pytest.mark.parametrize(
    "case",
    [
        lambda tree: parity.Case(doubled, tree, rtol=0, atol=1),
        lambda tree: parity.Case(doubled, {"w": tree["w"]}, **EXACT),
        lambda tree: parity.Case(doubled, tree | {"w": tree["w"].at[1, 2, 3].add(0.01)}, **EXACT),
        lambda tree: parity.Case(lambda tree, _: doubled(tree), tree, X, **EXACT),
        lambda tree: parity.Case(lambda tree: doubled(tree) | {"b": tree["b"] + 1}, tree, **EXACT),
    ],
    ids=["a tolerance", "an array less", "an element", "an array more", "a result"],
)
def test_a_pin_is_not_carried_over_another_change(bench, case):
    bench.write(lambda: parity.Case(doubled, layers(), **EXACT))
    old = bench.file.read_bytes()
    bench.define(lambda: case(parity.stack(layers())))
    assert bench.regen().status == "moved" and bench.file.read_bytes() == old


def test_convert_excuses_no_other_edit_of_the_generator(bench):
    transposing = lambda tree: (jax.tree.map(jnp.transpose, tree),)
    bench.write(lambda: parity.Case(doubled, layers(), **EXACT))
    bench.define(lambda: parity.Case(doubled, *transposing(layers()), **EXACT)).check(
        doubled, convert=transposing
    )
    for args, message in [(layers(seed=1), "stale"), (layers()[:2], "another tree than convert makes")]:
        with pytest.raises(parity.PinError, match=message):
            bench.define(lambda: parity.Case(doubled, args, **EXACT)).check(doubled, convert=transposing)  # noqa: B023


def test_inputs_that_are_not_stored_must_be_the_old_ones(bench):
    bench.write(lambda: parity.Case(looped, layers(), X, store_inputs=False, **EXACT))
    pin = bench.define(lambda: parity.Case(scanned, *stacking(layers(1), X), store_inputs=False, **EXACT))
    with pytest.raises(parity.PinError, match="stale"):
        pin.check(scanned, convert=stacking)
    assert bench.regen(convert=stacking).status == "moved"


class Tower(nnx.Module):
    def __init__(self, layers, factor=2):
        self.layers, self.factor = nnx.data(jax.tree.map(nnx.Param, layers)), factor

    def grow(self):
        nnx.update(self, jax.tree.map(lambda x: x * self.factor + 1, nnx.state(self)))


def test_dicts_from_convert_take_the_generators_classes(bench):
    bench.write(lambda: parity.Case(Tower.grow, Tower(layers()), **EXACT))
    convert = lambda tower: ({"layers": parity.stack(tower["layers"])},)
    values = lambda layer: {key: x["value"] for key, x in layer.items()}
    wrong = bench.define(lambda: parity.Case(Tower.grow, Tower(parity.stack(layers()), 3), **EXACT))
    with fails_at("layers[2]['w']"):
        wrong.check(Tower.grow, convert=convert)
    # The setting that the generator has got wrong is tried, even if convert builds the right one.
    right = lambda tower: (Tower(parity.stack(map(values, tower["layers"]))),)
    wrong.check(Tower.grow, convert=right)
    assert bench.regen(convert=right).headline == "inputs and outputs changed"
    pin = bench.define(lambda: parity.Case(Tower.grow, Tower(parity.stack(layers())), **EXACT))
    pin.check(Tower.grow, convert=convert)
    with pytest.raises(AttributeError, match="dicts and lists"):
        pin.check(Tower.grow, convert=lambda tower: (Tower(parity.stack(tower.layers)),))
    assert bench.regen().status == "carried"


def test_a_parameter_may_be_called_convert(bench):
    pin = bench.write(lambda convert: parity.Case(lambda x: x * convert, X, **EXACT), convert=[2, 3])
    pin.check(doubled, convert=2)
    with fails_at("output"):
        pin.check(doubled, convert=3)


def test_the_command_takes_a_conversion(project):
    project.module("test_m.py", generator("case"))
    project.parity("regen")
    project.module("test_m.py", generator("case", "lambda d: d['x'] * 4", "{'x': np.float32(range(6))}"))
    project.write("moving.py", "halve = lambda x: ({'x': x / 2},)\nsize = 1")
    for name in ("moving:absent", "moving:size"):
        assert "--convert takes module:function" in project.parity("regen", "--convert", name).text
    assert project.parity("regen").status == 1
    assert project.parity("regen", "--check", "--convert", "moving:halve").status == 1
    ran = project.parity("regen", "--convert", "moving:halve")
    assert ran.status == 0 and "1 carried" in ran.text
