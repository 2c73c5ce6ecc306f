"""Proofs that two programs are one function of real numbers."""
