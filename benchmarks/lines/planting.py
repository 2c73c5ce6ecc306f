"""Editing one line of a source file, and importing the result from a temporary copy."""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Pair:
    """Two programs and how to check them. `lines` are the faulty lines of the candidate's `file`."""

    candidate: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    file: Path
    lines: tuple[int, ...]


def find_line(source: str, text: str) -> int:
    """The number of the one line that holds `text`."""
    if (count := source.count(text)) != 1:
        raise ValueError(f"{text!r} must occur once in the file, not {count} times.")
    return source[: source.index(text)].count("\n") + 1


def edit_line(source: str, line: int, old: str, new: str) -> str:
    """The source with `old` replaced by `new` in that line."""
    if "\n" in old + new:
        raise ValueError(f"A bug edits one line, but {old!r} or {new!r} has a line break.")
    lines = source.split("\n")
    if lines[line - 1].count(old) != 1:
        raise ValueError(f"{old!r} must occur once in line {line}, which is {lines[line - 1].strip()!r}.")
    lines[line - 1] = lines[line - 1].replace(old, new)
    return "\n".join(lines)


@contextlib.contextmanager
def import_copy(name: str, source: str) -> Iterator[ModuleType]:
    """Import `source` as the module `name`, from a file that lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder).resolve() / f"{name.rpartition('.')[2]}.py"
        file.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, file)
        original = sys.modules.get(name)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            yield module
        finally:
            del sys.modules[name]
            if original is not None:
                sys.modules[name] = original
