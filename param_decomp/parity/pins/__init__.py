"""Generators, the pin file format, and other people's array files."""
