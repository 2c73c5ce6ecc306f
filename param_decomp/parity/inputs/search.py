"""The search itself. Hypothesis draws pairs of changes, shrinks a counterexample, and stores it."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hypothesis
import msgspec
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from .changes import Change, Space, Variation

_PAIRS = 32
_SHRINK_STARTS = 50


def stored(key: bytes) -> Iterator[Variation]:
    """Yield the counterexamples of earlier runs, from the database of the current Hypothesis profile."""
    if database := hypothesis.settings().database:
        for content in sorted(database.fetch(key)):
            with contextlib.suppress(msgspec.DecodeError):  # Another release wrote it.
                yield msgspec.json.decode(content, type=Variation)


def store(key: bytes, variation: Variation | None) -> None:
    """Make this the only stored counterexample, or with None forget them all."""
    if database := hypothesis.settings().database:
        for content in list(database.fetch(key)):
            database.delete(key, content)
        if variation:
            database.save(key, msgspec.json.encode(variation))


def draw_pairs(openers: Sequence[Change], others: Sequence[Change]) -> list[Variation]:
    """Draw pairs of changes to different leaves, of which the first brings some idle part into play."""
    pairs: dict[Variation, None] = {}

    def collect(pair: tuple[Change, Change]) -> bool:
        first, second = pair
        if {*first.paths, first.symbol or 0}.isdisjoint({*second.paths, second.symbol or 1}):
            pairs[pair] = None
        return False

    if openers and others:
        _find(st.tuples(_one_of(openers), _one_of(others)), collect, _PAIRS)
    return list(pairs)


def shrink(space: Space, variation: Variation, still_differs: Callable[[Variation], bool]) -> Variation:
    """Drop changes, leave leaves out and weaken what is left, for as long as the sides still differ."""

    def up_to(most: int, least: int = 0) -> st.SearchStrategy[int]:
        # Most draws give `most`, so Hypothesis soon meets the known counterexample and shrinks from there.
        return st.integers(least, 64 * (most + 1)).map(lambda n: min(n, most))

    def reduced(change: Change) -> st.SearchStrategy[Change | None]:
        def build(end: int, count: int, strength: int) -> Change | None:
            paths = change.paths[:end][-count:]
            return msgspec.structs.replace(space.milder(change, strength), paths=paths) if strength else None

        leaves = st.just(len(change.paths)) if space.are_tied(change) else up_to(len(change.paths), 1)
        return st.builds(build, leaves, leaves, up_to(space.strengths(change)))

    # Hypothesis would seldom draw the whole of a long variation, which is where it must start.
    for change in variation:
        if (rest := tuple(x for x in variation if x != change)) and still_differs(rest):
            variation = rest
    smaller = st.tuples(*map(reduced, variation)).map(lambda changes: tuple(x for x in changes if x))
    found: Variation | None = _find(smaller, lambda x: bool(x) and still_differs(x), _SHRINK_STARTS)
    return found or variation


def _one_of(changes: Sequence[Change]) -> st.SearchStrategy[Change]:
    """Choose by coin flips. Hypothesis's integers also depend on the constants in every imported module."""
    flips = st.tuples(*[st.booleans()] * (len(changes).bit_length() + 2))
    return flips.map(lambda bits: changes[sum(bit << i for i, bit in enumerate(bits)) % len(changes)])


def _find(strategy: st.SearchStrategy[Any], condition: Callable[[Any], bool], examples: int) -> Any:
    """Return the smallest draw that meets a condition, or None. Hypothesis cannot run inside itself."""
    if hypothesis.currently_in_test_context():
        return None
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    try:
        return hypothesis.find(strategy, condition, settings=settings, random=random.Random(0))
    except NoSuchExample:
        return None
