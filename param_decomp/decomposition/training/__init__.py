"""Learns the components, and which of them each token needs. One step serves both implementations."""
