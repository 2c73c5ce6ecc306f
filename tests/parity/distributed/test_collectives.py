"""Each fault beside its correct twin. An abstract mesh needs no devices; compiling does."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity

X = jax.ShapeDtypeStruct((16, 4), jnp.float32)
W = jax.ShapeDtypeStruct((4,), jnp.float32)
MESH = AbstractMesh((4,), ("d",), (AxisType.Auto,))


def sharded(body, check_vma=False, mesh=MESH):
    """`body(x, w)`, with the rows of x split over the mesh and w replicated."""
    rows = P(mesh.axis_names)
    return jax.shard_map(body, mesh=mesh, in_specs=(rows, P()), out_specs=rows, check_vma=check_vma)


def passes(programs, *args, **options):
    assert parity.assert_collectives_agree(programs, *(args or (X, W)), **options) is None


def failure(programs, *args, **options):
    with pytest.raises(parity.CollectiveError) as caught:
        parity.assert_collectives_agree(programs, *(args or (X, W)), **options)
    return str(caught.value)


def line(fn, offset=0):
    """How an error shows a line of `fn`."""
    lines, first = inspect.getsourcelines(fn)
    return f"test_collectives.py:{first + offset}: {lines[offset].strip()}"


keep = lambda x: x
total = lambda x: x + lax.psum(x, "d")
largest = lambda x: x + lax.pmax(x, "d")
scatter = lambda x: x + lax.psum_scatter(x, "d", tiled=True)
exchange = lambda x: lax.all_to_all(x, "d", 0, 0, tiled=True)
gather = lambda x: x + lax.all_gather(x, "d").sum(0)
shift = lambda x, by=1: lax.ppermute(x, "d", [(i, (i + by) % 4) for i in range(4)])
mine = lambda x, w: x[0, 0] > 0
agreed = lambda x, w: lax.psum(x[0, 0], "d") > 0


def branching(predicate, on_true=total, on_false=keep):
    def body(x, w):
        return lax.cond(predicate(x, w), on_true, on_false, x)

    return body


VARYING = {
    "a shard": mine,
    "the device's index": lambda x, w: lax.axis_index("d") == 0,
    "a neighbour's shard": lambda x, w: shift(x)[0, 0] > 0,
    "a scattered sum": lambda x, w: lax.psum_scatter(x, "d", tiled=True)[0, 0] > 0,
    "a choice between constants": lambda x, w: lax.cond(mine(x, w), lambda: True, lambda: False),
    "the count of a local loop": lambda x, w: lax.while_loop(lambda i: i < x[0, 0], lambda i: i + 1, 0) > 2,
}
UNIFORM = {
    "a replicated argument": lambda x, w: w[0] > 0,
    "a sum": agreed,
    "a maximum": lambda x, w: lax.pmax(mine(x, w).astype(int), "d") > 0,
    "a gather": lambda x, w: lax.all_gather(x, "d").sum() > 0,
    "a draw from one key": lambda x, w: jax.random.bernoulli(jax.random.key(0)),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", VARYING)
def test_a_collective_in_one_branch_fails_if_the_predicate_varies(name, check_vma):
    message = failure(sharded(branching(VARYING[name]), check_vma))
    assert "can differ along mesh axis 'd'" in message
    assert line(branching, 2) in message and line(total) in message


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", UNIFORM)
def test_it_passes_forward_and_backward_if_the_predicate_is_the_same_everywhere(name, check_vma):
    passes(sharded(branching(UNIFORM[name]), check_vma))


DIFFERENT = {
    "kind": (scatter, exchange),
    "reduction": (total, largest),
    "shape": (total, lambda x: x + lax.psum(x[0], "d")),
    "dtype": (total, lambda x: x + lax.psum(x.astype("bfloat16"), "d")),
    "order": (lambda x: total(gather(x)), lambda x: gather(total(x))),
    "count": (total, lambda x: total(total(x))),
    "permutation": (shift, functools.partial(shift, by=2)),
    "groups": (total, lambda x: lax.psum(x, "d", axis_index_groups=[[0, 1], [2, 3]])),
}


@pytest.mark.parametrize("what", DIFFERENT)
def test_branches_and_ranks_must_agree_in(what):
    one, other = DIFFERENT[what]
    assert "The branches differ" in failure(sharded(branching(mine, one, other)))
    passes(sharded(branching(mine, other, lambda x: 2 * other(x))))
    assert "in the jaxpr" in failure([sharded(lambda x, w, f=f: f(x)) for f in (one, other)])
    passes([sharded(lambda x, w, k=k: other(k * x)) for k in (2, 3)])


def test_the_error_sets_the_sequences_side_by_side_with_their_lines():
    programs = [
        sharded(lambda x, w, f=f: total(f(gather(x)))) for f in (scatter, scatter, exchange, exchange)
    ]
    title, heads, before, at, after, _, left, right, _ = failure(programs).splitlines()
    assert title == "Rank 2 issues other collectives than rank 0 (so does rank 3), in the jaxpr:"
    assert at.startswith("  > 2  reduce_scatter over d: float32[4,4]")
    column = heads.index("rank 2")
    assert [row[column:].split()[0] for row in (before, at, after)] == ["all_gather", "all_to_all", "psum"]
    assert left.startswith("  rank 0: ") and left.endswith(line(scatter))
    assert right.startswith("  rank 2: ") and right.endswith(line(exchange))


def test_a_late_difference_is_shown_with_its_neighbours_only():
    turns = lambda n: sharded(lambda x, w: lax.fori_loop(0, n, lambda _, x: total(x), x))
    message = failure([turns(1000), turns(1020)])
    assert "> 1001  (nothing)" in message and message.count("...") == 2
    assert len(message.splitlines()) < 25


def test_a_scan_agrees_with_its_unrolled_loop():
    scanned = sharded(lambda x, w: lax.scan(lambda x, _: (total(x), None), x, length=2)[0])
    passes([scanned, sharded(lambda x, w: total(total(x)))])


def test_a_switch_names_the_branch_that_differs():
    body = lambda last: lambda x, w: lax.switch(lax.axis_index("d"), [total, total, last], x)
    assert re.search(f"branch 2: .*{re.escape(line(gather))}", failure(sharded(body(gather))))
    passes(sharded(body(total)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loop_that_holds_a_collective_must_end_everywhere_at_once(check_vma):
    def until(predicate, step):
        return sharded(lambda x, w: lax.while_loop(lambda x: predicate(x, w), step, x), check_vma)

    message = failure(until(mine, total))
    assert "A loop holds a collective" in message and line(until, 1) in message and line(total) in message
    assert "A loop holds" in failure(until(lambda x, w: agreed(x, w) & mine(x, w), keep))
    passes(until(agreed, total))
    passes(until(mine, keep))


def test_what_varies_is_followed_round_a_loop():
    def body(last):
        def turn(c, x):
            return (c[1], c[2], last(x[0])), lax.cond(c[0] > 0, total, keep, x)

        return sharded(lambda x, w: lax.scan(turn, (w[0],) * 3, x)[1])

    assert "The branches differ" in failure(body(keep))
    passes(body(lambda x: lax.psum(x, "d")))


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *args: jax.vjp(f, *args), lambda pullback, g: pullback(g))
    return wrapped


def with_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(functools.partial(jax.jvp, f))
    return wrapped


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "while": lambda f: (
        lambda x, w: lax.while_loop(lambda c: c[0] < w[0], lambda c: (c[0] + 1, f(c[1], w)), (0, x))[1]
    ),
    "cond": lambda f: lambda x, w: lax.cond(w[1] > 0, f, lambda x, w: x, x, w),
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_fault_is_found_under(name, where):
    wrap = WRAPPERS[name]
    program = lambda body: sharded(wrap(body)) if where == "inside" else wrap(sharded(body))
    assert line(total) in failure(program(branching(mine)))
    passes(program(branching(agreed)))


def test_a_predicate_may_vary_along_an_axis_that_the_collective_does_not_cross():
    mesh = AbstractMesh((2, 2), ("d", "model"), (AxisType.Auto,) * 2)
    passes(sharded(branching(agreed), mesh=mesh))
    assert "axis 'model'" in failure(sharded(branching(agreed, lambda x: lax.psum(x, "model")), mesh=mesh))
    assert "psum over model" in failure(
        [sharded(lambda x, w, a=a: lax.psum(x, a), mesh=mesh) for a in mesh.shape]
    )


def test_a_sum_within_groups_does_not_agree_across_them():
    in_pairs = lambda x, w: lax.psum(x[0, 0], "d", axis_index_groups=[[0, 1], [2, 3]]) > 0
    assert "The branches differ" in failure(sharded(branching(in_pairs)))


def test_an_output_that_is_only_declared_replicated_still_varies():
    def program(summary):
        first = jax.shard_map(summary, mesh=MESH, in_specs=P("d"), out_specs=P(), check_vma=False)
        return lambda x, w: sharded(branching(lambda x, w: w[0] > 0))(x, first(x))

    assert "The branches differ" in failure(program(lambda x: x[0]))
    passes(program(lambda x: lax.psum(x[0], "d")))


def test_pmap_is_checked():
    program = lambda predicate: jax.pmap(branching(predicate), "d", in_axes=(0, None))
    args = np.ones((1, 4, 4), "float32"), np.ones(4, "float32")
    assert line(total) in failure(program(mine), *args)
    passes(program(agreed), *args)


def test_a_vmapped_axis_is_no_mesh_axis():
    across = jax.vmap(lambda row: lax.psum(row, "rows"), axis_name="rows")
    passes(sharded(branching(mine, across)))


def test_a_sum_that_only_the_backward_pass_has_is_found():
    """The gradient of a replicated weight is summed where the weight first meets a shard."""
    faulty = sharded(lambda x, w: lax.cond(mine(x, w), lambda: x * w, lambda: x), check_vma=True)
    message = failure(faulty)
    assert "with the backward pass" in message and "psum over d" in message and "grad=False" in message
    passes(faulty, grad=False)
    passes(sharded(lambda x, w: jnp.where(mine(x, w), x * w, x), check_vma=True))


def test_the_weights_backward_pass_is_checked_although_the_data_has_none():
    def program(predicate):
        def body(x, w):
            x = x / lax.pmax(x.max(), "d")
            return lax.cond(predicate(x, w), lambda: x * w, lambda: x)

        return sharded(body, check_vma=True)

    assert "with the backward pass" in failure(program(mine))
    passes(program(agreed))


def test_ranks_that_agree_forward_can_differ_backward():
    program = lambda f: sharded(lambda x, w: x * f(w), check_vma=True)
    assert "in the jaxpr with the backward pass" in failure([program(keep), program(lax.stop_gradient)])
    passes([program(keep), program(jnp.tanh)])


def test_a_fault_within_one_ranks_program_names_the_rank():
    assert "in rank 1's program" in failure([sharded(branching(agreed)), sharded(branching(mine))])


def test_nothing_runs_and_other_arguments_pass_through():
    calls, x = [], jnp.ones(3)

    @functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
    def step(x, mode):
        jax.debug.callback(calls.append, x)
        return x * len(mode)

    passes([step, step], x, "train")
    jax.effects_barrier()
    assert not calls and not x.is_deleted()


def test_misuse_is_explained():
    for programs in [], [keep, 3], None:
        with pytest.raises(TypeError, match="one function per rank"):
            parity.assert_collectives_agree(programs, X)
    with pytest.raises(ValueError, match="with its jax.shard_map"):
        parity.assert_collectives_agree(total, X)


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()), ("d",))


@pytest.mark.parity_devices(4)
def test_a_collective_that_only_automatic_sharding_adds_is_found(mesh):
    def program(spec):
        def step(x):
            return lax.with_sharding_constraint(jnp.tanh(x), NamedSharding(mesh, spec))

        return step

    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("d")))
    message = failure([program(P()), program(P(None, "d"))], x)
    assert (
        "in the compiled module" in message and "all-gather f32[16,4]" in message and "all-to-all" in message
    )
    assert line(program, 2) in message
    passes([program(P()), program(P())], x)


@pytest.mark.parity_devices(4)
def test_a_collective_that_the_compiler_drops_on_one_rank_is_found(mesh):
    program = lambda use: sharded(lambda x, w: use(x, total(x)), mesh=mesh)
    message = failure([program(lambda x, y: x * y), program(lambda x, y: x * x)])
    assert (
        "in the compiled module" in message
        and "all-reduce add f32[4,4]" in message
        and line(total) in message
    )
    passes([program(lambda x, y: x * y), program(lambda x, y: x - y)])


@pytest.mark.parity_devices(4)
def test_compiled_loops_and_branches_are_read(mesh):
    def turns(n):
        step = lambda c: (c[0] + 1, branching(agreed)(c[1], None))
        return sharded(lambda x, w: lax.while_loop(lambda c: c[0] < n, step, (0, x))[1], mesh=mesh)

    message = failure([turns(2), turns(3)])
    assert "in the compiled module" in message and "branch 1:" in message
    passes([turns(2), turns(2)])


@pytest.mark.parity_devices(4)
def test_an_explicit_mesh_and_a_whole_train_step_pass(mesh):
    def step(x, w):
        loss = lambda w: jnp.square(sharded(branching(agreed), mesh=mesh)(x * w, w)).mean()
        return w - jax.grad(loss)(w)

    passes([step, step])
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))):
        x, w = jax.device_put(np.ones((16, 4), "float32"), P("d")), jnp.ones(4)
        passes([lambda x, w: (x * w).sum()] * 2, x, w)
        assert "branches differ" in failure(jax.shard_map(branching(mine), out_specs=P("d")), x, w)


TABLES = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32")
OPERANDS = {
    "arguments": lambda x, y, rank: (x, y),
    "arguments, scaled by rank": lambda x, y, rank: (x * (rank + 2), y * (rank + 2)),
    "moments": lambda x, y, rank: (x, x * x),
    "factors": lambda x, y, rank: (2 * x, 3 * x),
    "slices": lambda x, y, rank: tuple(jnp.tile(x, 2)[:, n : n + 4] for n in (0, 1)),
    "closed-over arrays": lambda x, y, rank: tuple(map(jnp.sin, TABLES)),
    "results of a loop": lambda x, y, rank: lax.fori_loop(0, 2, lambda _, c: (c[0] * 2, c[1] * 2), (x, y)),
}


def in_order(order, operands=OPERANDS["arguments"], send=total, rank=0):
    def body(x, y):
        values = operands(x, y, rank)
        sent = {n: send(values[n]) for n in order}
        return sent[0] - sent[1]

    return body


def per_rank(*bodies, mesh=MESH):
    return [jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False) for f in bodies]


@pytest.mark.parametrize("name", OPERANDS)
def test_ranks_that_send_operands_in_opposite_order_fail(name):
    first = in_order((0, 1), OPERANDS[name])
    assert line(total) in failure(per_rank(first, in_order((1, 0), OPERANDS[name], rank=1)), X, X, grad=False)
    passes(per_rank(first, in_order((0, 1), OPERANDS[name], rank=1)), X, X)


@pytest.mark.parametrize("send", [largest, scatter, exchange, gather, shift])
def test_any_collective_can_be_crossed(send):
    failure(per_rank(in_order((0, 1), send=send), in_order((1, 0), send=send)), X, X, grad=False)


@pytest.mark.parametrize("name", WRAPPERS)
def test_crossed_operands_are_found_under(name):
    wrap = lambda order: lambda x, y: WRAPPERS[name](lambda x, _: in_order(order)(x, y))(x, jnp.ones(2))
    failure(per_rank(wrap((0, 1)), wrap((1, 0))), X, X, grad=False)
    passes(per_rank(wrap((0, 1)), wrap((0, 1))), X, X, grad=False)


def test_three_operands_that_rotate_fail_between_any_two_ranks():
    three = lambda x, y, rank: (x, y, x * y)
    other = in_order((0, 1, 2), lambda x, y, rank: (0 * x, 0 * x, 0 * x))
    assert "rank 1" in failure(per_rank(other, in_order((0, 1, 2), three), in_order((1, 2, 0), three)), X, X)


def test_branches_may_cross_operands_only_if_all_devices_take_the_same():
    body = lambda predicate: lambda x, y: lax.cond(predicate(x, y), in_order((0, 1)), in_order((1, 0)), x, y)
    failure(per_rank(body(mine)), X, X)
    passes(per_rank(body(agreed), body(agreed)), X, X)


@pytest.mark.parametrize(
    "operands",
    [
        lambda x, y, rank: (x, y) if rank else (y * x, x),
        lambda x, y, rank: (jnp.sin(x), y) if rank else (jnp.cos(x), x),
        lambda x, y, rank: [x if rank == n else jnp.zeros_like(x) for n in (0, 1)],
        lambda x, y, rank: [x if rank == n else 0 * x for n in (0, 1)],
        lambda x, y, rank: [x * (rank == n) for n in (0, 1)],
        lambda x, y, rank: [jnp.where(rank == n, x, 0) for n in (0, 1)],
    ],
)
def test_ranks_may_send_different_values_or_take_turns(operands):
    passes(per_rank(*(in_order((0, 1), operands, rank=rank) for rank in (0, 1))), X, X, grad=False)


@pytest.mark.parity_devices(4)
def test_crossed_sums_that_only_automatic_sharding_adds_fail(mesh):
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("d")))
    one, other = (lambda x, y: (x.sum(0), y.sum(0))), (lambda x, y: (y.sum(0), x.sum(0)))
    assert "in the compiled module" in failure([one, other], x, x, grad=False)
    passes([one, lambda x, y: one(2 * x, 3 * y)], x, x)
    passes(
        per_rank(
            *(in_order((0, 1), OPERANDS["arguments, scaled by rank"], rank=n) for n in (0, 1)), mesh=mesh
        ),
        x,
        x,
    )
