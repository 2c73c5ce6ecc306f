"""Leaves by path under fixed tolerances, in NumPy on the host."""
