"""The line of the user's code that an equation came from."""

import dataclasses
import functools
import linecache
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FRAMEWORK = Path(__file__).parents[1]
# A user cannot mend a line inside these, so their call to one of them is the line to show.
_LIBRARIES = frozenset(
    "jax jaxlib numpy scipy flax equinox optax haiku chex einops jaxtyping opt_einsum "
    "_pytest pluggy hypothesis".split()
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
        """`file:line`, relative to the working folder where the file lies under it."""
        file = Path(self.file)
        inside = file.is_relative_to(Path.cwd())
        return f"{file.relative_to(Path.cwd()).as_posix() if inside else file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.position}: {self.text}" if self.text else self.position


def source_of(eqn: Any, callers: Sequence[Any] = ()) -> Source | None:
    """The user's innermost line behind `eqn`. `callers` are the equations around it, outermost first."""
    return next(iter(stack_of(eqn, callers)), None)


def stack_of(eqn: Any, callers: Sequence[Any] = ()) -> list[Source]:
    """Every line of the user's that led to `eqn`, innermost first."""
    lines = [line for each in (eqn, *reversed(callers)) for line in _user_lines(each, bounded=True)]
    return lines or _user_lines(callers[0] if callers else eqn, bounded=False)


def _user_lines(eqn: Any, bounded: bool) -> list[Source]:
    """JAX caches a jitted function's trace, so the frames beyond it may be those of an unrelated caller."""
    traceback = eqn.source_info.traceback
    lines = []
    for code, instruction in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if is_users(code.co_filename):
            line = traceback.code_addr2line(code, instruction)
            text = linecache.getline(code.co_filename, line).strip()
            lines.append(Source(code.co_filename, line, text, instruction))
        elif bounded and code.co_name.startswith("trace_to_jaxpr"):
            break
    return lines


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file is none of ours, the standard library's, or a framework's."""
    path = Path(file)
    for marker in ("site-packages", "dist-packages"):
        if marker in path.parts[:-1]:
            package = path.parts[path.parts.index(marker) + 1]
            return package not in _LIBRARIES and not path.is_relative_to(_FRAMEWORK)
    standard = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (standard or path.is_relative_to(_FRAMEWORK))
