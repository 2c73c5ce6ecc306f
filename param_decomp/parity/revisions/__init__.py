"""Code as it was at a git revision, or under another release of a library, run in this process."""
