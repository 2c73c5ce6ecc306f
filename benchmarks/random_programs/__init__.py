"""Seeded random JAX programs, each with a harmless rewrite and a single mutation.

A model wrote the stages without sight of the framework's source. The labels are model-labelled, and each is
checked in NumPy float64 when it is drawn.
"""
