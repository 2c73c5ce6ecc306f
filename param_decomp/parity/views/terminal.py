"""Printing text that came from users' files, and showing that work is under way."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


@contextlib.contextmanager
def activity(first: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets a status line. The line shows only on a terminal, and is then erased."""
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        yield lambda text: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(soft_wrap=True).status(Text(first)) as status:
        yield lambda text: status.update(Text(printable(text)))
