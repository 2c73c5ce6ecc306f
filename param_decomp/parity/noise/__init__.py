"""Measures how far rounding alone can move the outputs of a program. Nothing here judges."""
