"""Locating a divergence, and auditing what a pin can see."""
