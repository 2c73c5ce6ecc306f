"""What a check or a run concludes, as plain data. Nothing here imports JAX."""
