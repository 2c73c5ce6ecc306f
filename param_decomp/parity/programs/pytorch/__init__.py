"""PyTorch programs: called as they are for their values, and replayed as JAX operations for all else.

The modules that import PyTorch are themselves imported only when a call is made.
"""
