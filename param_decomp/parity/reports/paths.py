"""How a message names a file."""

from pathlib import Path

# The folders that hold another revision's files, each with the name of that revision.
_revisions: dict[Path, str] = {}


def display_path(file: Path) -> str:
    """Spell a path as the user would type it here, or as git would for a revision: `HEAD:lm/train.py`."""
    for folder, revision in _revisions.items():
        if file.is_relative_to(folder):
            return f"{revision}:{file.relative_to(folder).as_posix()}"
    here = Path.cwd()
    return str(file.relative_to(here) if file.is_relative_to(here) else file)


def name_revision(folder: Path, revision: str) -> None:
    """Have the files under a folder shown as those of a revision."""
    _revisions[folder] = revision
