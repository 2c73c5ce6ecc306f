"""A patch that writes suggested tolerances into their calls, and leaves every other byte as it is."""

import collections
import difflib
import io
import itertools
import re
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..reports.review import Site, Span
from .suggestions import Suggestions

_Edit = tuple[int, int, str]
"""The start and the end of some text, and what takes its place."""


def patch_for(suggestions: Suggestions) -> bytes:
    """Write a unified diff of the files under the working folder, other than installed packages."""
    files: dict[Path, Suggestions] = collections.defaultdict(dict)
    for site, keywords in suggestions.items():
        if (file := Path(site.file)).is_relative_to(Path.cwd()) and "site-packages" not in file.parts:
            files[file][site] = keywords
    return b"".join(_diff(file, files[file]) for file in sorted(files))


def spell(number: float) -> str:
    """Write a tolerance as people do: 0, 3, 0.02 or 1e-5."""
    return re.sub(r"e-0?", "e-", f"{number:.0e}") if 0 < number < 0.01 else f"{number:g}"


def _diff(file: Path, suggestions: Suggestions) -> bytes:
    old = file.read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(old).readline)[0]
    text = old.decode(encoding)
    edits = [edit for site, keywords in suggestions.items() for edit in _edits(text, site, keywords)]
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    name = bytes(file.relative_to(Path.cwd()))
    before, after = (io.BytesIO(content).readlines() for content in (old, text.encode(encoding)))
    name += b"\t" if b" " in name else b""  # A tab ends a name that has spaces in it.
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
    return b"".join(x if x.endswith(b"\n") else x + b"\n\\ No newline at end of file\n" for x in lines)


def _edits(text: str, site: Site, keywords: Mapping[str, float]) -> Iterator[_Edit]:
    spans = {keyword: span for keyword, span in zip(site.keywords, site.values, strict=True) if keyword}
    for keyword, span in spans.items():
        if span:
            yield (*_offsets(text, span), spell(keywords[keyword]))
    if added := [f"{keyword}={spell(keywords[keyword])}" for keyword, span in spans.items() if not span]:
        yield _addition(text, *_offsets(text, site.call), added)


def _addition(text: str, start: int, end: int, added: list[str]) -> _Edit:
    """Put new arguments after a call's last one: on its line or, after a trailing comma, each on its own."""
    call = f"({text[start:end]})"
    starts = [0, *itertools.accumulate(map(len, io.StringIO(call, newline="").readlines()))]
    tokens = tokenize.generate_tokens(io.StringIO(call, newline="").readline)
    last = [x for x in tokens if x.string.strip() and x.type != tokenize.COMMENT][-3]
    at = start - 1 + starts[last.end[0] - 1] + last.end[1]
    if last.string != ",":
        return at, at, "".join(f", {x}" for x in added)
    if not (rest := re.match(r"[^\n]*?(\r?\n)", text[at:end])):
        return at, at, "".join(f" {x}," for x in added)
    line = text[text.rfind("\n", 0, at) + 1 : at]
    indent = line[: len(line) - len(line.lstrip())]
    return at + rest.end(), at + rest.end(), "".join(f"{indent}{x},{rest[1]}" for x in added)


def _offsets(text: str, span: Span) -> tuple[int, int]:
    """Convert positions as `ast` gives them, with columns in bytes of UTF-8, to offsets in the text."""
    lines = io.StringIO(text, newline="").readlines()
    start, end = (
        sum(map(len, lines[: line - 1])) + len(lines[line - 1].encode()[:column].decode())
        for line, column in (span[:2], span[2:])
    )
    return start, end
