"""Profiles, the environment that they resolve to, and child processes."""
