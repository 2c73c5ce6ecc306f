"""`convert=`: a candidate on other arguments than the reference's, with its results mapped back."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.programs.calls import CONVERSION
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, fails_at, has_finding, raises_finding

pytestmark = pytest.mark.usefixtures("without_diagnosis")

# Where values are only moved or doubled, no noise need be measured.
EXACT = {"rtol": 0, "atol": 0}


def draw(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, "float32")


X = draw(3, 4, seed=9)
LAYERS = [{"w": draw(4, 4, seed=i), "b": jnp.zeros(4)} for i in range(2)]


def looped(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.square(x).mean()


def scanned(stacked, x):
    step = lambda x, layer: (jnp.tanh(x @ layer["w"] + layer["b"]), None)
    return jnp.square(jax.lax.scan(step, x, stacked)[0]).mean()


def stacking(layers, *others):
    return parity.stack(layers), *others


def doubled(tree):
    return jax.tree.map(lambda x: x * 2, tree)


def double_in_place(tree):
    tree.update(doubled(tree))


def test_gradients_are_compared_in_the_references_layout():
    report = parity.assert_parity(scanned, looped, LAYERS, X, convert=stacking, grad=True)
    assert "gradient of args[0][1]['w']" in [leaf.name for leaf in report.leaves]
    assert parity.locate(scanned, looped, LAYERS, X, convert=stacking) is None


def test_a_conversion_that_copies_one_layers_zeros_to_all_fails_in_the_gradients():
    def convert(layers, x):
        return parity.stack([layer | {"b": layers[0]["b"]} for layer in layers]), x

    with fails_at("gradient of args[0][1]['b']"):
        parity.assert_parity(scanned, looped, LAYERS, X, convert=convert, grad=True)


def test_a_slip_is_put_at_its_own_line(monkeypatch):
    monkeypatch.delenv("PARITY_LOCATE")

    def slipped(stacked, x):
        step = lambda x, layer: (jnp.tanh(1.01 * (x @ layer["w"]) + layer["b"]), None)
        return jnp.square(jax.lax.scan(step, x, stacked)[0]).mean()

    assert "1.01 *" in str(parity.locate(slipped, looped, LAYERS, X, convert=stacking))


def test_the_conversion_and_the_way_back_lie_in_their_scope():
    reference = Side(doubled, (LAYERS,), Options())
    candidate = reference.converted(stacking, reference.expected)
    program = candidate.program(candidate.outputs())
    assert program.arguments == 4 and ("output", 1, "w") in program.names
    assert {op.name for op in program.block.ops if CONVERSION not in op.scope} == {"mul"}


def test_what_a_conversion_computes_in_vain_is_not_among_the_unused_results():
    def convert(layers):
        jnp.sin(layers[0]["w"])
        return stacking(layers)

    reference = Side(lambda tree: [jnp.cos(X), doubled(tree)][1], (LAYERS,), Options(grad=True))
    candidate = reference.converted(convert, reference.expected).without_gradients()
    program = candidate.program(candidate.outputs()).with_unused
    assert {"sin", "cos"} & {op.name for op in program.block.ops} == {"cos"}
    assert {path[0] for path in program.names} == {"output"} and ("output", 1, "w") in program.names


def train(loss, optimiser):
    @jax.jit
    def step(params, x):
        state = optimiser.init(params)
        updates, state = optimiser.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return step


def test_returned_weights_and_an_optimisers_state_are_mapped_back():
    old = train(looped, optax.adam(0.01, eps=1e-4))
    report = parity.assert_parity(
        train(scanned, optax.adam(0.01, eps=1e-4)), old, LAYERS, X, convert=stacking
    )
    assert has_finding(report, Kind.MAPPED_BACK, names=containing("output[1][0].nu[1]['w']"))
    with fails_at("output[1][0].nu[1]['w']"):
        wrong = train(scanned, optax.adam(0.01, b2=0.99, eps=1e-4))
        parity.assert_parity(wrong, old, LAYERS, X, convert=stacking)


QKV = {name: draw(4, 4, seed=seed) for seed, name in enumerate("qkv")}
MOVES = {
    "fused": lambda p: {"qkv": jnp.concatenate([p["q"], p["k"], p["v"]], 1)},
    "interleaved": lambda p: {"qkv": jnp.stack([p[name].reshape(4, 2, 2) for name in "qkv"], 2)},
    "split": lambda p: {name: dict(zip("ab", jnp.split(x, 2), strict=True)) for name, x in p.items()},
    "transposed": lambda p: p | {"k": p["k"].T},
    "swapped": lambda p: {"q": p["k"], "k": p["q"], "v": p["v"]},
    "nested": lambda p: {"attention": {"weights": p}},
    "padded": lambda p: p | {"q": jnp.pad(p["q"], 1, constant_values=1)},
    "copied": lambda p: p | {"spare": p["q"]},
    "in NumPy": lambda p: {"qkv": np.stack([p[name] for name in "vkq"])[:, ::-1]},
}


@pytest.mark.parametrize("change", [doubled, double_in_place])
@pytest.mark.parametrize("move", MOVES)
def test_any_move_is_undone_and_hides_no_element(move, change):
    convert = lambda params: (MOVES[move](params),)
    parity.assert_parity(change, change, QKV, convert=convert, **EXACT)

    def one_element_more(params):
        result = change(params)
        (params if result is None else result)["k"] = (QKV["k"] * 2).at[1, 2].add(1)
        return result

    with fails_at("['k']") as caught:
        parity.assert_parity(change, one_element_more, QKV, convert=convert, **EXACT)
    assert "1 of 16 elements" in str(caught.value) and "(1, 2)" in str(caught.value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8", "bool", "complex64", "key"])
def test_arrays_of_any_dtype_are_mapped_back(dtype):
    values = np.random.default_rng(0).normal(size=(2, 20, 30)) * 3
    arrays = jax.random.split(jax.random.key(0), (2, 3)) if dtype == "key" else jnp.asarray(values, dtype)
    convert = lambda params: ({"all": jnp.stack([params["b"], params["a"]]).T},)
    params, kept = {"a": arrays[0], "b": arrays[1]}, lambda params: (params, 1)
    assert Kind.MAPPED_BACK in parity.assert_parity(kept, kept, params, convert=convert, **EXACT).kinds


@pytest.mark.parametrize("change", [doubled, double_in_place])
@pytest.mark.parametrize(
    "move, kind",
    [
        (lambda p: jnp.stack([p["q"] / 2, p["k"], p["v"]]), Kind.CONVERT_COMPUTES),
        (lambda p: jnp.abs(jnp.stack(list(p.values()))), Kind.CONVERT_COMPUTES),
        (lambda p: jnp.stack(list(p.values())).astype("bfloat16"), Kind.CONVERT_COMPUTES),
        (lambda p: jnp.stack(list(p.values()))[:, :3], Kind.CONVERT_DROPS),
    ],
)
def test_what_cannot_be_undone_is_named(move, kind, change):
    with raises_finding(kind, parity.Inconclusive, name="args[0]['qkv']"):
        parity.assert_parity(change, change, QKV, convert=lambda p: ({"qkv": move(p)},), **EXACT)


def test_a_leaf_that_cannot_be_undone_may_be_returned_in_the_references_layout():
    convert = lambda p: (p | {"q": p["q"] / 2},)
    parity.assert_parity(lambda p: doubled(p | {"q": p["q"] * 2}), doubled, QKV, convert=convert, **EXACT)
    with raises_finding(Kind.NOT_MAPPED_BACK, names=["output['q']"]):
        parity.assert_parity(doubled, doubled, QKV, convert=convert, **EXACT)


def test_copies_that_have_come_to_differ_are_not_mapped_back():
    convert = lambda p: (p | {"spare": p["q"]},)
    for odd in ("q", "spare"):
        with raises_finding(Kind.CONVERT_COPIES, parity.Inconclusive, name="args[0]['q']"):
            candidate = lambda p, odd=odd: doubled(p) | {odd: p[odd]}
            parity.assert_parity(candidate, doubled, QKV, convert=convert, **EXACT)


@pytest.mark.parametrize("change", [doubled, double_in_place])
def test_a_leaf_that_convert_drops_is_missed(change):
    with fails_at("['v']"):
        convert = lambda p: ({"qk": jnp.stack([p["q"], p["k"]])},)
        parity.assert_parity(change, change, QKV, convert=convert, **EXACT)


def test_a_mutation_of_the_candidate_alone_fails_and_one_by_convert_does_not():
    def convert(params):
        params["qk"] = jnp.stack([params.pop("q"), params.pop("k")])
        return (params,)

    parity.assert_parity(lambda p: p["v"], lambda p: p["v"], QKV, convert=convert, **EXACT)
    with fails_at("args[0]['k']"):
        parity.assert_parity(lambda p: double_in_place(p) or 1, lambda p: 1, QKV, convert=convert, **EXACT)
    with raises_finding(Kind.CONVERTED_LEAF_RESHAPED, parity.Inconclusive):
        parity.assert_parity(
            lambda p: p.update(qk=p["qk"][0]), double_in_place, QKV, convert=convert, **EXACT
        )


def test_a_result_in_both_layouts_does_not_hide_either():
    convert = lambda p: ({"renamed": p["q"]},)
    with raises_finding(Kind.EXTRA):
        candidate = lambda p: doubled(p) | {"q": p["renamed"][0]}
        parity.assert_parity(candidate, doubled, {"q": QKV["q"]}, convert=convert, **EXACT)


@pytest.mark.parametrize("width", [4, 5])
def test_an_activation_of_a_weights_shape_is_not_taken_for_one(width):
    w, x, convert = draw(4, width), draw(4, 4, seed=1), lambda w, x: (w.T, x)
    options = {"convert": convert, "rtol": 1e-5, "atol": 1e-6}
    parity.assert_parity(lambda w, x: x @ w.T, lambda w, x: x @ w, w, x, **options)
    with raises_finding(Kind.NOT_MAPPED_BACK, names=["output"]):
        parity.assert_parity(lambda w, x: w @ x.T, lambda w, x: x @ w, w, x, **options)
    # The weight itself is known by being near to the argument.
    parity.assert_parity(lambda w, x: w - 0.01 * w @ x.T, lambda w, x: w - 0.01 * x @ w, w, x, **options)


def test_masks_are_in_the_references_layout():
    last_is_wrong = lambda stacked: jax.tree.map(lambda x: (x * 2).at[1].add(1), stacked)
    parity.assert_parity(last_is_wrong, doubled, LAYERS, convert=stacking, where=[None, False], **EXACT)
    with fails_at("output[1]"):
        parity.assert_parity(last_is_wrong, doubled, LAYERS, convert=stacking, where=[False, None], **EXACT)


def test_the_functions_in_a_returned_equinox_module_are_mapped_back_unless_they_change():
    layers = [eqx.nn.MLP(2, 2, 2, 0, key=jax.random.key(seed)) for seed in range(2)]
    double = lambda tree: jax.tree.map(lambda x: x * 2 if eqx.is_array(x) else x, tree)
    parity.assert_parity(double, double, layers, convert=stacking, **EXACT)
    with fails_at("activation"):
        changed = lambda stacked: eqx.tree_at(lambda mlp: mlp.activation, double(stacked), jnp.tanh)
        parity.assert_parity(changed, double, layers, convert=stacking, **EXACT)


class Tower(nnx.Module):
    def __init__(self, layers):
        self.layers = nnx.data(layers)


@nnx.jit
def decay(model, optimiser):
    optimiser.update(model, nnx.state(model, nnx.Param))


def test_an_nnx_optimiser_is_mapped_back_even_if_convert_makes_it_anew():
    def with_optimiser(layers, momentum=0.5):
        model = Tower(layers)
        return model, nnx.Optimizer(model, optax.sgd(0.25, momentum), wrt=nnx.Param)

    def twice(model, optimiser):
        decay(model, optimiser)
        decay(model, optimiser)

    args = with_optimiser([nnx.Param(layer["w"]) for layer in LAYERS])
    convert = lambda model, _, momentum=0.5: with_optimiser(parity.stack(model.layers), momentum)
    parity.assert_parity(twice, twice, *args, convert=convert)
    with fails_at("args[1].opt_state[0].trace['layers'][1]"):
        parity.assert_parity(twice, twice, *args, convert=lambda *args: convert(*args, 0.6), **EXACT)


def test_tied_nnx_weights_are_mapped_back_to_each_of_their_paths():
    def double_first(model):
        model.layers[0][...] *= 2

    shared = nnx.Param(QKV["q"])
    untie = lambda model: (Tower([nnx.Param(x[...]) for x in model.layers]),)
    merge = lambda model: (Tower([nnx.Param(model.layers[0][...].T)]),)
    parity.assert_parity(double_first, double_first, Tower([shared, shared]), convert=merge, **EXACT)
    with raises_finding(Kind.CONVERT_COPIES, parity.Inconclusive):
        parity.assert_parity(double_first, double_first, Tower([shared, shared]), convert=untie, **EXACT)


@pytest.mark.parametrize(
    "convert, message",
    [
        (lambda layers, x: parity.stack(layers), "as a tuple, and it returned a dict"),
        (lambda layers, x: None, "it returned None"),
        (LAYERS, "convert must be a function"),
        (lambda layers, x: (jax.tree.map(lambda *xs: np.stack(xs), *layers), x), "convert leaves JAX"),
    ],
)
def test_a_conversion_that_cannot_be_used_is_refused(convert, message):
    with pytest.raises(TypeError, match=message):
        parity.assert_parity(scanned, looped, LAYERS, X, convert=convert, grad=True, **EXACT)


def test_a_conversion_that_depends_on_the_values_is_told_why_it_got_others():
    def convert(params):
        assert not params[0]["b"].any()
        return stacking(params)

    with pytest.raises(AssertionError, match="also called on other values"):
        parity.assert_parity(doubled, doubled, LAYERS, convert=convert, **EXACT)


@pytest.mark.sweep
def test_half_precision_is_run_wider_through_the_conversion():
    layers, x = jax.tree.map(lambda x: x.astype("bfloat16"), (LAYERS, X))
    new, old = (train(loss, optax.sgd(0.5)) for loss in (scanned, looped))
    parity.assert_parity(new, old, layers, x, convert=stacking)
    with raises_finding(Kind.ANOTHER_FORMULA):
        parity.assert_parity(train(scanned, optax.sgd(0.51)), old, layers, x, convert=stacking)


@pytest.mark.sweep
@pytest.mark.parity_devices(2)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_weights_are_mapped_back(axis_type):
    mesh = jax.make_mesh((2,), ("layers",), (getattr(jax.sharding.AxisType, axis_type),))
    convert = lambda layers: (jax.device_put(parity.stack(layers), jax.NamedSharding(mesh, jax.P("layers"))),)
    scale = lambda factor: jax.jit(lambda tree: jax.tree.map(lambda x: jnp.sin(x + 1) * factor, tree))
    with jax.set_mesh(mesh):
        parity.assert_parity(scale(0.3), scale(0.3), LAYERS, convert=convert, grad=True)
    with fails_at("output[1]['w']"):
        parity.assert_parity(scale(0.3001), scale(0.3), LAYERS, convert=convert)
