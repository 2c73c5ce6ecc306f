"""Tracing a function for a test of the engine."""

from param_decomp.parity.engine.rules.table import definition_of
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.trace import trace


def program_of(fn, *args):
    return trace(Call(fn, args), definition_of)
