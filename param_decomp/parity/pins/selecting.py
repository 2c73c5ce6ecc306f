"""The patterns that select pins by their names, `module/generator-value`."""

import fnmatch
from collections.abc import Sequence


def is_selected(name: str, patterns: Sequence[str]) -> bool:
    """Whether any glob matches the name, its generator, or its module. No pattern selects every pin."""
    module, _, stem = name.partition("/")
    generator = stem.partition("-")[0]
    spellings = (name, f"{module}/{generator}", module, stem, generator)
    return not patterns or any(fnmatch.fnmatchcase(s, pattern) for s in spellings for pattern in patterns)


def may_select(module: str, patterns: Sequence[str]) -> bool:
    """Whether the patterns could match a pin of a module whose generators are not known."""
    return not patterns or any(
        "/" not in p or fnmatch.fnmatchcase(module, p.partition("/")[0]) for p in patterns
    )
