"""Lines of source code, and which of them are the user's."""

import dataclasses
import functools
import linecache
import sysconfig
from pathlib import Path
from types import CodeType

from ..reports.paths import display_path

_FRAMEWORK = Path(__file__).parents[1]
# A user cannot mend a line inside these, so their call to one of them is the line to show.
_LIBRARIES = frozenset("flax equinox optax haiku chex diffrax lineax optimistix".split())
# Nor can they in these, whose lines say nothing of a model's settings either.
_FOUNDATIONS = frozenset(
    "jax jaxlib numpy scipy einops jaxtyping opt_einsum torch".split()
    + "pytest _pytest pluggy xdist execnet absl hypothesis".split()
)

Span = tuple[int | None, int | None, int | None, int | None]


@dataclasses.dataclass(frozen=True, order=True)
class Source:
    """A line of source code. `offset` tells apart the expressions on it.

    `span` is the first and last line and column of that expression, and `function` is the one around it.
    """

    file: str
    line: int
    text: str
    offset: int = dataclasses.field(default=0, compare=False)
    span: Span | None = dataclasses.field(default=None, compare=False)
    function: str = dataclasses.field(default="", compare=False)

    @classmethod
    def at(cls, code: CodeType, line: int, offset: int) -> "Source":
        """Describe the instruction that lies `offset` bytes into a function's code."""
        text = linecache.getline(code.co_filename, line).strip()
        return cls(code.co_filename, line, text, offset, _spans(code)[offset // 2], code.co_qualname)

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
    if path.is_relative_to(_FRAMEWORK):
        return False
    if package := _installed_package(path):
        return package not in _LIBRARIES | _FOUNDATIONS
    return not (file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib")))


@functools.cache
def is_librarys(file: str) -> bool:
    """Return whether a file belongs to a known library of layers, optimisers or solvers."""
    return _installed_package(Path(file)) in _LIBRARIES


def _installed_package(path: Path) -> str | None:
    markers = (x for x in ("site-packages", "dist-packages") if x in path.parts[:-1])
    return next((path.parts[path.parts.index(marker) + 1] for marker in markers), None)


@functools.lru_cache(maxsize=1024)
def _spans(code: CodeType) -> list[Span]:
    return list(code.co_positions())
