"""Generators, and holding a candidate to a pin."""
