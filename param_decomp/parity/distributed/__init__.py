"""Checks across devices and processes."""
