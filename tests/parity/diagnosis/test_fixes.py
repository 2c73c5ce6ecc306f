"""An edit is called confirmed only if it was run, and it is given in words at its line."""

import functools
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from param_decomp import parity

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return jnp.asarray(RNG.normal(size=shape) * scale, jnp.float32)


X, W = normal(6, 8, scale=0.1), normal(2, 4, 8, 8, scale=0.4)


def texts(divergence):
    return [linecache.getline(file, line) for file, line in divergence.suspects]


def attention(weights, x, numpy=jnp):
    for wq, wk, wv, wo in weights:
        h = x / numpy.sqrt(numpy.mean(x**2, -1, keepdims=True) + 1e-5)
        shares = numpy.exp(h @ wq @ (h @ wk).T / 3) * np.tri(6, dtype=np.float32)
        x = x + shares / shares.sum(-1, keepdims=True) @ (h @ wv) @ wo
    return x


def port(weights, x, bugs=()):
    def layer(x, w):
        h = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + (1e-6 if "epsilon" in bugs else 1e-5))
        q, k, v = jnp.einsum("td,nde->nte", h, w[:3])
        visible = jnp.tril(jnp.ones((6, 6), bool), k=1 if "mask" in bugs else 0)
        mixed = jax.nn.softmax(jnp.where(visible, q @ k.T / 3, -1e9)) @ v
        return x + mixed @ (w[3].T if "weight" in bugs else w[3]), None

    return lax.scan(layer, x, weights)[0]


def test_one_run_names_a_wrong_epsilon_a_wrong_mask_and_a_transposed_weight():
    bugs = "epsilon", "mask", "weight"
    assert parity.locate(port, attention, W, X) is None
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(functools.partial(port, bugs=bugs), attention, W, X)
    found = caught.value.report.divergence
    assert found.confirmed and all(any(f'"{bug}"' in x for x in texts(found)[:3]) for bug in bugs), found
    assert "1e-05 for 1e-06" in found.fix and "0 for 1" in found.fix
    assert (found.file, found.line) == found.suspects[0]
    assert str(caught.value).splitlines()[1] == f"Confirmed: {found.fix}:"


def test_a_fix_needs_only_the_outputs_of_a_numpy_reference():
    reference = lambda weights, x: attention(np.asarray(weights), np.asarray(x), np)
    found = parity.locate(functools.partial(port, bugs=["epsilon"]), reference, W, X)
    assert found.fix.startswith("with 1e-05 for 1e-06 at") and '"epsilon"' in texts(found)[0]


def test_a_wrong_mask_is_described_by_query_and_key():
    def attend(x, window):
        distance = jnp.arange(6)[:, None] - jnp.arange(6)
        visible = (distance >= 0) & (distance < window)
        return jax.nn.softmax(jnp.where(visible, x @ x.T, -1e30)) @ x

    found = parity.locate(lambda x: attend(x, 5), lambda x: attend(x, 4), X)
    assert "the masks first differ at query 4, key 0, which only the reference hides" in found.hints
    assert "visible =" in texts(found)[0]


@pytest.mark.slow
def test_one_key_for_every_layer_is_put_at_the_line_that_makes_the_keys():
    def noisy(x, key, step):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.full(3, 0) if not step else jnp.arange(3))
        return lax.scan(lambda x, key: (jnp.sin(x) + jax.random.uniform(key, x.shape), None), x, keys)[0]

    found = parity.locate(*(functools.partial(noisy, step=x) for x in (0, 1)), X, jax.random.key(0))
    assert "the layers' random keys differ" in str(found) and "keys =" in texts(found)[0]


def test_a_setting_inside_a_library_is_given_with_both_values():
    def update(eps):
        adam = optax.adam(0.1, eps=eps)
        return lambda g: adam.update(g, adam.init(g))[0]

    found = parity.locate(update(1e-7), update(1e-8), X / 1e3)
    assert "(eps is 1e-07 here and 1e-08 there, in `scale_by_adam`)" in found.fix


def test_a_constant_is_put_at_the_line_that_writes_it():
    def smooth(x):
        share = 0.2
        return jnp.sin(x) * share + x

    found = parity.locate(smooth, lambda x: x + 0.3 * jnp.sin(x), X)
    assert [x.split()[0] for x in texts(found)] == ["share", "return"] and "0.3 for 0.2" in found.fix


def test_a_table_from_numpy_is_followed_to_the_line_that_computes_it():
    def table(base):
        rates = 100.0 ** -np.linspace(0, base, 8, dtype=np.float32)
        return np.cos(np.arange(6, dtype=np.float32)[:, None] * rates)

    def turn(x, base):
        angles = table(base)
        return jnp.tanh(jnp.sin(x) * angles)

    found = parity.locate(lambda x: turn(x, 1), lambda x: turn(x, 2), X)
    assert not found.confirmed and found.fix is None and "rates =" in texts(found)[0]
    assert len(found.suspects) <= 5 and "Suspects, best first" in str(found)
    assert found.last_agreement.operation == "sin" and found.first_difference.operation == "mul"


def test_an_input_that_hides_the_fault_is_named():
    def layer(x, bias, bend):
        return jnp.tanh(jnp.sin(x) + bend(bias))

    found = parity.locate(*(functools.partial(layer, bend=f) for f in (jnp.cbrt, jnp.arcsinh)), X, X[0] / 9)
    assert "they agree when `bias` is zero" in found.hints


def test_an_edit_that_works_only_on_these_inputs_is_not_confirmed():
    def largest(x):
        return jnp.sin(x) / jnp.min(x, -1, keepdims=True)

    # Each row's first element is its largest, which the reference takes.
    x = jnp.sort(jnp.exp(X), descending=True)
    found = parity.locate(largest, lambda x: jnp.sin(x) / x[:, :1], x)
    assert not found.confirmed and "max" not in str(found)


def test_an_output_of_another_dtype_blames_no_line():
    with pytest.raises(parity.Mismatch, match="dtype") as caught:
        parity.assert_parity(lambda x: jnp.sin(x).astype(jnp.bfloat16), jnp.sin, X)
    assert caught.value.report.divergence is None


@pytest.mark.slow
def test_a_long_loop_is_recorded_only_until_the_fault_shows():
    def rnn(xs, scale):
        return lax.scan(lambda h, x: (jnp.tanh(h @ W[0, 0] * scale + x),) * 2, jnp.zeros(8), xs)[1]

    # The trail of every trip would be over this project's memory for locating.
    found = parity.locate(lambda xs: rnn(xs, 0.51), lambda xs: rnn(xs, 0.5), normal(50_000, 8))
    assert "0.5 for 0.51" in found.fix


def test_pytest_shows_the_whole_report_under_v(pytester):
    pytester.makepyfile("""
        import numpy as np
        from param_decomp import parity

        def test_many():
            parity.assert_close([np.float32(2)] * 40, [np.float32(1)] * 40)
    """)
    brief, whole = (pytester.runpytest_inprocess(*x).stdout.str() for x in ([], ["-v"]))
    assert "more lines with pytest -v" in brief and "The whole parity report" not in brief
    assert "The whole parity report" in whole and "[39]" in whole


def test_a_loop_that_is_cut_short_between_its_trips_is_recorded_further():
    def total(rows):
        return lax.scan(lambda total, row: (total + row, None), jnp.zeros(8), rows[1:])[0]

    found = parity.locate(total, lambda rows: rows.sum(0), normal(600, 8))
    assert "lax.scan" in texts(found)[0], found


def test_another_operand_in_a_loop_is_found_by_the_outputs_alone():
    def reference(x):
        y = np.asarray(x)
        for _ in range(6):
            y = y + np.sort(np.cos(y + np.sort(np.cos(y)) / 2))
        return y

    def step(y, _):
        first = jnp.sort(jnp.cos(y))
        second = jnp.sort(jnp.cos(y + first / 2))
        return y + first + 0 * second, None

    found = parity.locate(lambda x: lax.scan(step, x, length=6)[0], reference, X)
    assert found.confirmed and "`second` of line" in found.fix and "return y +" in texts(found)[0]


def test_an_edit_of_layout_is_listed_at_both_lines_that_could_make_it():
    def merged(x, w):
        heads = jnp.einsum("td,hde->teh", x, w)
        return heads.reshape(6, -1)

    found = parity.locate(merged, lambda x, w: np.einsum("td,hde->the", x, w).reshape(6, -1), X, W[0])
    assert found.confirmed
    assert all(any(word in text for text in texts(found)) for word in ("->teh", "heads.reshape"))
