"""Bugs in small programs whose candidate does the reference's maths in another style.

A program is a file beside its set's module. It has `reference`, `candidate`, `arguments()`, and perhaps
`OPTIONS`, a dict of keywords for `assert_parity`.
"""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .planting import Pair, edit_line, find_line, import_copy


@dataclass(frozen=True)
class RewriteBug:
    """An edit of the candidate in `<program>.py`, where `old` occurs once.

    The floating-point arguments are cast to `dtype`. `folder` is filled in when the set is loaded.
    """

    kind: ClassVar[str] = "rewrites"
    program: str
    name: str
    old: str
    new: str
    dtype: str = "float32"
    folder: Path = Path()

    @property
    def pair_key(self) -> Hashable:
        """Equal for bugs that are planted in the same pair."""
        return self.folder, self.program, self.dtype

    @contextlib.contextmanager
    def pair(self, planted: bool = True) -> Iterator[Pair]:
        source = (self.folder / f"{self.program}.py").read_text(encoding="utf-8")
        line = find_line(source, self.old)
        if planted:
            source = edit_line(source, line, self.old, self.new)
        with import_copy(f"rewrite_{self.program}", source) as module:
            arguments = jax.tree.map(self._cast, tuple(module.arguments()))
            options = getattr(module, "OPTIONS", {})
            yield Pair(module.candidate, module.reference, arguments, options, Path(module.__file__), (line,))

    def _cast(self, leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        return jnp.asarray(leaf, self.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else None)
