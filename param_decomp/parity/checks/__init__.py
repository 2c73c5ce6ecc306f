"""Checks between functions: call, measure, judge, explain."""
