"""The environments of emulated and `jax==` profiles, which uv and apt build."""
