"""Measured tolerances: how far rounding alone can move each output."""
