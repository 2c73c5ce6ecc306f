"""Checks of a training loop: donation, dispatch and rollouts."""
