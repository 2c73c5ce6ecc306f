"""Lines of source code, and which of them are the user's."""

import dataclasses
import functools
import sysconfig
from pathlib import Path

from ..reports.paths import display_path

_FRAMEWORK = Path(__file__).parents[1]
# A user cannot mend a line inside these, so their call to one of them is the line to show.
_LIBRARIES = frozenset(
    "jax jaxlib numpy scipy flax equinox optax haiku chex einops jaxtyping opt_einsum "
    "diffrax lineax optimistix torch _pytest pluggy hypothesis".split()
)


@dataclasses.dataclass(frozen=True, order=True)
class Source:
    """A line of source code. `offset` tells apart the expressions on it."""

    file: str
    line: int
    text: str
    offset: int = dataclasses.field(default=0, compare=False)

    @property
    def position(self) -> str:
        """Return `file:line`, relative to the working folder if the file lies under it."""
        return f"{display_path(Path(self.file))}:{self.line}"

    def __str__(self) -> str:
        return f"{self.position}: {self.text}" if self.text else self.position


@functools.cache
def is_users(file: str) -> bool:
    """Return whether a file is the user's, and not ours, the standard library's or a known library's."""
    path = Path(file)
    for marker in ("site-packages", "dist-packages"):
        if marker in path.parts[:-1]:
            package = path.parts[path.parts.index(marker) + 1]
            return package not in _LIBRARIES and not path.is_relative_to(_FRAMEWORK)
    standard = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (standard or path.is_relative_to(_FRAMEWORK))
