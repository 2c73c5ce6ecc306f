"""The patterns that select pins: by their names, `module/generator-value`, or by their files."""

import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path


def is_selected(name: str, file: Path, patterns: Sequence[str]) -> bool:
    """Whether a pattern names the pin, or is the path of its file or module. No pattern selects every pin."""
    paths = (str(file), str(module_of(file)))
    return not patterns or is_named(name, patterns) or any(pattern in paths for pattern in patterns)


def is_named(name: str, patterns: Sequence[str]) -> bool:
    """Whether any glob matches the name, its generator, or its module."""
    module, _, stem = name.partition("/")
    generator = stem.partition("-")[0]
    spellings = (name, f"{module}/{generator}", module, stem, generator)
    return any(fnmatch.fnmatchcase(s, pattern) for s in spellings for pattern in patterns)


def may_select(module: str, patterns: Sequence[str]) -> bool:
    """Whether the patterns could match a pin of a module whose generators are not known."""
    return not patterns or any(
        "/" not in p or os.path.isabs(p) or fnmatch.fnmatchcase(module, p.partition("/")[0]) for p in patterns
    )


def resolved(patterns: Sequence[str]) -> list[str]:
    """The patterns, with those that are paths made independent of the working folder."""
    return [
        str(Path(p).resolve()) if p.endswith((".py", ".npz")) and os.path.isfile(p) else p for p in patterns
    ]


def module_of(file: Path) -> Path:
    """The module that a file under `pins/` belongs to."""
    return file.parents[2] / f"{file.parent.name}.py"
