"""Calling programs safely: copies, donation, dispatch, collectives and processes."""
