"""How a message names a file."""

from pathlib import Path


def display_path(file: Path) -> str:
    """Spell a path as the user would type it here."""
    here = Path.cwd()
    return str(file.relative_to(here) if file.is_relative_to(here) else file)
