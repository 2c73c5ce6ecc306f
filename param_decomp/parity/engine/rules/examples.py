"""What the table's examples are built from. The tests hold each rule to the real error of its example.

An example takes two square matrices of standard normal numbers, both float32 or both bfloat16. It is never
called outside the tests, so it may use whatever only some versions of JAX, or other libraries, have.
"""

import inspect
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ...programs.jax_internals import primitives, private
from .rule import Example, Interval

AXIS = "devices"


def lax_function(name: str) -> Any:
    """Return the function of `jax.lax` or `jax.lax.linalg` that has a primitive's name."""
    return getattr(lax if hasattr(lax, name) else lax.linalg, name)


def elementwise(function: Callable[..., Any], a: Any, b: Any, domain: Interval | None = None) -> Any:
    """Call a function on as many matrices as it needs, with the first moved into its domain."""
    if domain:
        a = domain[0] + jnp.exp(a) if math.isinf(domain[1]) else jnp.clip(a / 4, *domain)
    needed = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    return function(*(a, b, a.T)[: len(needed)])


def positive(a: Any) -> Any:
    return jnp.exp(a / 2)


def near_one(a: Any) -> Any:
    """Return factors whose product neither overflows nor vanishes."""
    return 1 + a / 8


def small_integers(a: Any) -> Any:
    """Return integers from 0 to 3, which also serve as indices."""
    return (a > 0).astype(jnp.uint32) + 2 * (a.T > 0).astype(jnp.uint32)


def as_complex(a: Any, b: Any) -> Any:
    return lax.complex(a.astype(jnp.float32), b.astype(jnp.float32))


def positive_definite(a: Any) -> Any:
    """Return a positive definite matrix that is well conditioned."""
    return a @ a.T / len(a) + jnp.eye(len(a), dtype=a.dtype)


def pool(a: Any, start: float = -math.inf, combine: Callable[..., Any] = lax.max) -> Any:
    return lax.reduce_window(a, start, combine, (4, 4), (2, 2), "VALID")


def key() -> Any:
    return jax.random.key(0)


def key_operations(a: Any, b: Any) -> Any:
    rewrapped = jax.random.wrap_key_data(jax.random.key_data(jax.random.clone(key())))
    return jax.random.bits(jax.random.split(jax.random.fold_in(rewrapped, 1))[0], (4,))


def hash_words(name: str, words: int, a: Any, b: Any) -> Any:
    """Apply a random generator's hash to so many words of key and counter."""
    return primitives()[name].bind(*small_integers(a)[:words])


def total_orders(a: Any, b: Any) -> Any:
    """Apply the comparisons that `jnp.searchsorted` and `jnp.unique` use, which put NaN in order too."""
    return [primitives()[name].bind(a, a.T) for name in ("lt_to", "le_to", "eq_to")]


def ragged_gradients(a: Any, b: Any) -> Any:
    """Return a product by groups of rows, and its gradients. That of the weights sums each group's rows."""
    sizes = jnp.array([3, len(a) - 3], jnp.int32)
    product, backward = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), a, jnp.stack([b, b.T]))
    return product, backward(b)


def reflections(a: Any) -> tuple[Any, Any]:
    """Return Householder vectors and their scales."""
    vectors, scales = jnp.linalg.qr(a, mode="raw")
    return vectors.T, scales


def with_layout(a: Any, function: str) -> Any:
    layout = import_module("jax.experimental.layout")
    return private(f"pjit.{function}")(a, layout.Layout((1, 0)))


def reshard(a: Any) -> Any:
    return private("pjit.reshard")(a, sharding(AxisType.Explicit))


def sharding(kind: AxisType = AxisType.Auto) -> NamedSharding:
    """Return a sharding that spreads rows over all devices."""
    return NamedSharding(jax.make_mesh((jax.device_count(),), (AXIS,), (kind,)), PartitionSpec(AXIS))


def on_devices(function: Callable[[Any], Any], check_vma: bool = True) -> Example:
    """Return an example in which each device calls `function` on its share of the rows."""

    def example(a: Any, b: Any) -> Any:
        rows = sharding()
        specs: dict[str, Any] = {"in_specs": rows.spec, "out_specs": rows.spec}
        return jax.shard_map(function, mesh=rows.mesh, check_vma=check_vma, **specs)(a)

    return example


def reduced_types(a: Any, b: Any) -> Any:
    """Make values whose type says that their gradient is yet to be summed over the devices."""

    def shard(rows: Any, shared: Any) -> Any:
        reduced = (
            lax_function("all_gather")(rows, AXIS, to="reduced"),
            lax_function("pcast")(shared, AXIS, to="reduced"),
        )
        return [lax_function("pcast")(x, AXIS, to="varying") for x in reduced]

    rows = sharding(AxisType.Explicit)
    specs: dict[str, Any] = {"in_specs": (rows.spec, PartitionSpec()), "out_specs": rows.spec}
    return jax.shard_map(shard, mesh=rows.mesh, **specs)(reshard(a), b)


def in_kernel(function: Callable[[Any, Any], Any]) -> Example:
    """Return an example in which a Pallas kernel calls `function` on the `pallas` module and a matrix."""

    def example(a: Any, b: Any) -> Any:
        pallas = import_module("jax.experimental.pallas")
        kernel = lambda x, out: out.__setitem__(..., function(pallas, x[...]))
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(a.shape, a.dtype), interpret=True)(a)

    return example


def sparse_operations(a: Any, b: Any) -> Any:
    """Apply every operation of `jax.experimental.sparse` to three by three matrices."""
    sparse, a, b = import_module("jax.experimental.sparse"), a[:3, :3], b[:3, :3]
    layouts = sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR
    bcoo, bcsr, coo, csr = [layout.fromdense(a, nse=a.size) for layout in layouts]
    product = (((1,), (0,)), ((), ()))
    return (
        (bcoo @ b, bcsr @ b, coo @ b, csr @ b, coo @ b[0], csr @ b[0]),
        (bcoo.todense(), bcsr.todense(), csr.todense(), coo.todense(), sparse.todense(coo)),
        (bcoo.T.sort_indices(), bcoo.sum_duplicates(a.size), bcoo @ bcoo),
        (sparse.bcoo_extract(bcoo, b), sparse.bcsr_extract(bcsr.indices, bcsr.indptr, b)),
        sparse.bcoo_dot_general_sampled(a, b, bcoo.indices, dimension_numbers=product),
    )


def equinox_operations(a: Any, b: Any) -> Any:
    """Apply every primitive of `equinox.internal`."""
    internal = import_module("equinox.internal")

    def trip(state: Any) -> Any:
        return state[0] + 1, state[1].at[state[0]].set(a[0] * b[0])

    negated = internal.create_vprim("negated", lambda x: [-x], lambda x: [x], None, None)
    options = {"max_steps": 2, "buffers": lambda state: state[1], "kind": "lax"}
    return (
        internal.while_loop(lambda state: state[0] < 2, trip, (0, b[:2]), **options),
        (internal.unvmap_all(a > 0), internal.unvmap_any(a > 0), internal.unvmap_max(small_integers(a))),
        internal.nontraceable(internal.nonbatchable(internal.nondifferentiable_backward(a))),
        jax.vmap(negated.bind)(a),
        internal.announce_transform(a, announce=lambda text: None),
    )


def lineax_solve(a: Any, b: Any) -> Any:
    lineax = import_module("lineax")
    return lineax.linear_solve(lineax.MatrixLinearOperator(positive_definite(a)), b[0]).value
