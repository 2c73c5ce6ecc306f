"""The libraries benchmark: third-party code against plain JAX rewrites, each with one planted bug.

A model wrote the rewrites and labelled them as correct or buggy, without running parity on any of them.
It needs the `bench` extra.
"""
