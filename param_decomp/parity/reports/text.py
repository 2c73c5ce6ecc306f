"""Counts, lists and users' text, as messages write them."""

from collections.abc import Iterable, Sequence

# As many lines as leave the rest of a message on the screen.
_MOST_LISTED = 20


def count_of(number: int, one: str, many: str = "") -> str:
    """Write a number with its noun: "1 leaf", "2,048 elements"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def two_digits(number: float) -> str:
    """Write a number to two digits, without an exponent if it is of an ordinary size: "0.021", "35,000"."""
    return f"{float(f'{number:.2g}'):,g}"


def percent(share: float) -> str:
    """Write a share as a percentage, or as itself where that would start with many zeros."""
    return f"{two_digits(100 * share)}%" if share >= 1e-4 or not share else f"{share:.1e}"


def first_few(lines: Sequence[str], most: int = _MOST_LISTED) -> list[str]:
    """Cut a list short. A model has thousands of leaves, and one mistake can touch them all."""
    rest = len(lines) - most
    return list(lines) if rest <= 1 else [*lines[:most], f"and {rest} more"]


def indented_list(lines: Iterable[str]) -> str:
    """Indent the first few lines, so that they can stand between two sentences of an error."""
    return "".join(f"\n  {line}" for line in first_few(list(lines))) + "\n"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
