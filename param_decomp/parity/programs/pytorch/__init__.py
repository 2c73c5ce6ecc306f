"""PyTorch programs: called as they are for their values, and replayed as JAX operations for all else.

Only `runs`, `recorder`, `storages` and `tensors` import PyTorch, and they are imported when a call is made.
"""
