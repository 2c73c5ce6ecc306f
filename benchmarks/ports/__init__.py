"""Ports of four public PyTorch checkpoints, as they are and with one-line bugs."""
