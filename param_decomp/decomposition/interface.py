"""What the stacked and the unstacked model both offer. Sites go by name, whatever the layout."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jax import Array

from .sites import Mask
from .target import Target


class Model(Protocol):
    """A frozen target with some of its matrices decomposed. Tokens are [B, T], logits [B, T, vocab]."""

    @property
    def target(self) -> Target[Any]: ...

    @property
    def components(self) -> Any:
        """Every V and U, in the implementation's own layout."""

    @property
    def sizes(self) -> dict[str, int]:
        """Each site's number of components, in the order in which the forward reaches them."""

    def clean_output(self, tokens: Array) -> Array:
        """The logits with no site live."""

    def site_inputs(self, tokens: Array) -> dict[str, Array]:
        """What enters each site on the clean path: [B, T, d_in]."""

    def weight_deltas(self) -> dict[str, Array]:
        """W - V U for each site: [d_in, d_out]."""

    def masked_output(self, tokens: Array, masks: Mapping[str, Mask]) -> Array:
        """The logits when exactly the sites in `masks` are live."""


Implementation = Callable[[Any, Any], Model]
"""`Stacked` or `Unstacked`: joins a target and components of its own layout."""
