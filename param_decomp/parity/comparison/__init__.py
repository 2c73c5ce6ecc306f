"""Trees, tolerances and reports: NumPy on the host."""
