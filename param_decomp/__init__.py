"""Numerical parity tests for JAX (`parity`), and the model that they are proved on (`decomposition`)."""
