"""`python -m param_decomp.parity` is the `parity` command."""

from .cli.main import main

main(prog_name="parity")
