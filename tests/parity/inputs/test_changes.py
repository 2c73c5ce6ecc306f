import numpy as np
import pytest

from param_decomp.parity.checks.equivalence import scope_of
from param_decomp.parity.inputs.arguments import Role, variable_arguments
from param_decomp.parity.inputs.changes import Change, Edit, Space
from param_decomp.parity.inputs.coverage import Coverage
from param_decomp.parity.inputs.plan import planned_variations

X = np.random.default_rng(0).standard_normal((6, 6)).astype(np.float32)


def space_of(*args, shapes=None, keep=()):
    scope = scope_of(args, (lambda x, y=None, step=None: None,), shapes, keep)
    return Space(variable_arguments(scope.leaves, scope.kept, ()), scope.shapes)


def variations(space, is_watched=False):
    coverage = Coverage()
    coverage.is_watched = is_watched
    plan = [x for stage in planned_variations(space, [coverage], lambda _: True) for x in stage]
    return [values for x in plan if (values := space.values(x))]


STRUCTURES = {
    "positive": (np.exp(X) + 1, lambda x: (x > 0).all()),
    "negative": (-np.exp(X), lambda x: (x < 0).all()),
    "probabilities": (np.exp(X) / np.exp(X).sum(-1, keepdims=True), lambda x: np.allclose(x.sum(-1), 1)),
    "unit rows": (X / np.linalg.norm(X, axis=-1)[:, None], lambda x: np.allclose((x * x).sum(-1), 1)),
    "symmetric": (X + X.T, lambda x: (x == x.T).all()),
    "definite": (X @ X.T + np.eye(6), lambda x: np.linalg.eigvalsh(x)[0] > 0),
    "sorted": (np.sort(X), lambda x: (np.diff(x) > 0).all()),
    "triangular": (np.tril(X), lambda x: not np.triu(x, 1).any()),
    "a Cholesky factor": (np.tril(X, -1) + np.diag(np.exp(X[0])), lambda x: (np.diag(x) > 0).all()),
    "dominant": (X + 9 * np.eye(6), lambda x: (2 * abs(np.diag(x)) >= abs(x).sum(1)).all()),
    "a prefix mask": (np.arange(6) < np.array([[4], [6]]), lambda x: (np.diff(x.astype(int)) <= 0).all()),
    "a permutation": (np.array([2, 0, 3, 1, 4]), lambda x: sorted(x) == [0, 1, 2, 3, 4]),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_variation_keeps_the_given_structure(name):
    given, holds = STRUCTURES[name]
    varied = [values[0,] for values in variations(space_of(given))]
    assert varied and all(holds(x) and x.dtype == given.dtype for x in varied)


@pytest.mark.parametrize("name", ["positive", "symmetric", "sorted", "triangular", "probabilities"])
def test_an_array_without_that_structure_is_not_given_it(name):
    assert not any(STRUCTURES[name][1](values[0,]) for values in variations(space_of(X))[:3])


# The given array, and what holds of some variation of it.
REACHED = {
    "negated": (X, lambda x: (x == -X).all()),
    "all negative": (X, lambda x: (x == -abs(X)).all()),
    "one small row": (X, lambda x: (x[0] == X[0]).all() and 0 < abs(x[-1]).max() < 0.01),
    "one distant row": (X, lambda x: (x[0] == X[0]).all() and x[-1].max() < -90),
    "no padding": (np.arange(6) < np.array([[4], [5]]), np.all),
    "one live entry in each row": (np.ones((3, 4), bool), lambda x: (x.sum(-1) == 1).all()),
    "an empty row of a causal mask": (np.tri(4, dtype=bool), lambda x: x[0, 0] and not x[-1].any()),
    "one class": (np.array([0, 2, 1, 2, 0, 1, 1]), lambda x: not x.any()),
    "positions that differ by row": (np.tile(np.arange(4), (2, 1)), lambda x: x[0, 0] != x[1, 0]),
}


@pytest.mark.parametrize("name", REACHED)
def test_the_plan_reaches_a_corner(name):
    given, holds = REACHED[name]
    assert any(holds(values[0,]) for values in variations(space_of(given), is_watched=True))


def test_two_arguments_also_vanish_together():
    assert any(len(x) == 2 and not (x[0,].any() or x[1,].any()) for x in variations(space_of(X, X.T)))


def test_two_arrays_of_bytes_also_fill_their_range_together():
    space = space_of(*(np.array(x, np.int8) for x in ([1, 5, 1, 3], [4, 2, 2, 7])))
    assert any(
        len(x) == 2 and min(x[0,].max(), x[1,].max()) > 120 for x in variations(space, is_watched=True)
    )


def test_a_padded_mask_keeps_the_first_entry_of_each_row():
    masks = [values[0,] for values in variations(space_of(np.ones((3, 4), bool)))]
    assert masks and all(x[:, 0].all() and not x.all() for x in masks)


def test_tied_weights_stay_tied_and_a_kept_leaf_is_left_alone():
    assert all((x[0,] == x[1,]).all() for x in variations(space_of(X, X.copy())))
    varied = variations(space_of({"w": X, "b": X[0]}, X + 1, keep=["x['w']", 1]))
    assert {path for values in varied for path in values} == {(0, "b")}


def test_bounds_stay_in_order_and_a_main_diagonal_stays_dominant():
    for args, holds in [
        ((X, X + 1), lambda low, high: (low < high).all()),
        ((X[0] + 9, X[1, 1:]), lambda main, band: abs(main).min() >= abs(band).max()),
    ]:
        varied = variations(space_of(*args))
        assert varied and all(holds(x.get((0,), args[0]), x.get((1,), args[1])) for x in varied)


def test_single_numbers_leave_zero_and_keep_their_sign():
    space = space_of(0.0, 7, 0)
    assert {path: x.role for path, x in space.arguments.items()} == {(0,): Role.NUMBER, (2,): Role.COUNTER}
    rates, steps = ([x[path].item() for x in variations(space) if path in x] for path in [(0,), (2,)])
    assert 0 < min(rates) <= max(rates) < 1 and max(steps) == 100_000


def test_sizes_follow_their_expressions_and_positions_go_on_counting():
    space = space_of(np.ones((2, 16, 3)) * X[0, :3], np.arange(3), shapes=("_, 8*t, ...", "t + 1"))
    assert space.shapes.given == {"t": 2}
    values = space.values((Change(Edit.SIZE, (), 4, "t"),))
    assert values[0,].shape == (2, 32, 3) and values[1,].tolist() == [0, 1, 2, 3, 4]


def test_tokens_that_are_distinct_by_chance_grow_within_their_range():
    grown = space_of(np.array([9, 3, 20, 5]), shapes="t").values((Change(Edit.SIZE, (), 64, "t"),))[0,]
    assert (len(grown), grown.min(), grown.max()) == (64, 3, 20)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"shapes": ["a, b"]}, ValueError, "one entry for each of the 2 arguments"),
        ({"shapes": ["a", None]}, ValueError, "a size for each axis"),
        ({"shapes": ["a, b(", None]}, ValueError, "Write sizes as"),
        ({"shapes": ["4*a, _", None]}, ValueError, r"4 \* a cannot be 6"),
        ({"shapes": ["a, _", "a"]}, ValueError, "cannot be 3, with a = 6"),
        ({"shapes": ["a*b, _", None]}, ValueError, "No axis tells a from b"),
        ({"shapes": [6, None]}, TypeError, "must be a string"),
        ({"shapes": [{"w": "a"}, None]}, ValueError, "no array there"),
        ({"shapes": ["a, _", None], "keep": "x"}, ValueError, "keep names it too"),
        ({"keep": "z"}, ValueError, "no argument. Choose from: x, y"),
        ({"keep": [X]}, TypeError, "names or positions"),
    ],
)
def test_shapes_and_keep_that_do_not_fit_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        space_of(X, X[0, :3], **options)
