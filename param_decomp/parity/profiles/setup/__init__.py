"""Building the environments of emulated and `jax==` profiles."""
