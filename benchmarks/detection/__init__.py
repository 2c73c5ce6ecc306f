"""The detection benchmark: false alarms on harmless rewrites, and planted bugs caught.

A model wrote the programs and labelled each variant as harmless or as a bug, before any was scored.
"""
