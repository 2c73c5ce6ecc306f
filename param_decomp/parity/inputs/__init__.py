"""Variations of a check's arguments, and the search through them. It calls no code of users."""
