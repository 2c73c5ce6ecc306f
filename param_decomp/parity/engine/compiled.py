"""Compiling the framework's own programs, which run a few times only and must not share a miscompile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ..programs.jax_internals import known_options

# jaxlib 0.10.2 miscompiles some batched reductions in its YNN fusions. A program that is meant to
# catch that in the reference cannot use them.
_DISTRUSTFUL = (("xla_cpu_experimental_ynn_fusion_type", ""),)
# These halve the time to compile, and cost little when the program runs.
_BRISK = (("xla_cpu_use_fusion_emitters", False), ("xla_llvm_disable_expensive_passes", True))
_CAREFUL = (("xla_backend_optimization_level", 1),)
# Unoptimised code compiles so quickly that splitting it over threads costs more than it saves.
_HASTY = (("xla_backend_optimization_level", 0), ("xla_cpu_parallel_codegen_split_count", 1))


def compiled(fn: Callable[..., Any], *, hasty: bool) -> Callable[..., Any]:
    """`jax.jit(fn)`. `hasty` compiles sooner to slower code, which pays where the arrays are small."""
    if jax.default_backend() != "cpu":
        return jax.jit(fn)
    return jax.jit(
        fn, compiler_options=known_options(*_DISTRUSTFUL, *_BRISK, *(_HASTY if hasty else _CAREFUL))
    )


@contextlib.contextmanager
def own_settings(x64: bool) -> Iterator[None]:
    """A suite may run under JAX's strict modes. They are for the user's code, and ours would trip them."""
    with (
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        yield
