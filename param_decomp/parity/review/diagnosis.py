"""Checking one comparison's two sides as `assert_parity` would, for its verdict and the line at fault."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checks.check import judge_candidate
from ..checks.explanation import explain
from ..checks.sides import Side
from ..checks.standards import standard_of_values
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaves
from ..errors import PreconditionFailed
from ..programs.calls import output_leaves
from ..reports.divergence import Divergence
from ..verdict.decide import Reason
from ..verdict.judge import Judgement
from .comparisons import Comparison, Leaf
from .measurement import Unmeasurable
from .origins import Origins
from .replay import Replay


class _RecordedSide(Side):
    """A side that has been called already. A replay under `jit` could round otherwise than the test did."""

    def __init__(self, function: Callable[..., Any], inputs: list[Any], outputs: list[np.ndarray]) -> None:
        super().__init__(function, inputs, Options(allow_nan=True))
        self._outputs = outputs

    def call_again(self, is_reference: bool = False) -> Leaves:
        return output_leaves(self._outputs)


class Check:
    """The side under test, as the candidate, against the other's program or its values."""

    def __init__(self, comparison: Comparison, origins: Origins, tested: int, has_reference: bool) -> None:
        self._replay = Replay([comparison], origins, for_diagnosis=True)
        needed = (tested, 1 - tested)[: 1 + has_reference]
        self._leaves = [x for x in comparison.leaves if all(x.sides[side].origin for side in needed)]
        with jax.enable_x64(self._replay.x64):
            self._candidate = self._side(tested)
            self._reference = self._side(1 - tested) if has_reference else None
            try:
                standard = (
                    None if has_reference else standard_of_values(self._values(1 - tested), self._candidate)
                )
                self._judgement: Judgement = judge_candidate(self._candidate, self._reference, standard)
            except PreconditionFailed as error:
                raise Unmeasurable(error.report.bad_leaves[0].lines[0]) from None

    @property
    def has_another_formula(self) -> bool:
        return not {Reason.ANOTHER_FORMULA, Reason.DIFFERS}.isdisjoint(self._judgement.reasons.values())

    def divergence(self) -> Divergence | None:
        if not self._judgement.report.failed_leaves:
            return None
        with jax.enable_x64(self._replay.x64):
            return explain(self._judgement, self._candidate, self._reference).divergence

    def _values(self, side: int) -> list[np.ndarray]:
        return [np.broadcast_to(x.sides[side].values, x.shape).astype(_dtype_of(x)) for x in self._leaves]

    def _side(self, side: int) -> Side:
        replay = self._replay.function([leaf.sides[side] for leaf in self._leaves])

        def function(*inputs: Any) -> list[Any]:
            outputs = zip(replay(*inputs), self._leaves, strict=True)
            return [jnp.broadcast_to(x, leaf.shape).astype(_dtype_of(leaf)) for x, leaf in outputs]

        # A fix names an argument as its function's signature does, and these are known only by their shapes.
        names = (
            f"input{i}_{'x'.join(map(str, x.shape)) or 'scalar'}" for i, x in enumerate(self._replay.inputs)
        )
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return _RecordedSide(function, self._replay.inputs, self._values(side))


def _dtype_of(leaf: Leaf) -> np.dtype:
    """Choose the narrower of the two sides' floats, in which both are compared."""
    dtypes = [side.values.dtype for side in leaf.sides if is_inexact(side.values.dtype)]
    is_complex = any(dtype.kind == "c" for dtype in dtypes)
    narrowest = max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))
    return np.dtype(
        jax.dtypes.canonicalize_dtype(jnp.result_type(narrowest, 1j) if is_complex else narrowest)
    )
