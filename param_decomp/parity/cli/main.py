"""The `parity` command. Each subcommand is a module with a `command`, which imports JAX only once it runs."""

import importlib
from typing import Any

import click

from ..errors import UnusableError

_COMMANDS = ("check", "regen", "show", "diff", "audit", "profiles", "merge")


class _Unusable(click.ClickException):
    exit_code = 2


class _Parity(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__package__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnusableError as error:
            raise _Unusable(str(error)) from None


@click.group(cls=_Parity, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="param-decomp-parity")
def main() -> None:
    """Numerical parity tests for JAX programs.

    Exit status: 0 all agree, 1 something differs or is inconclusive, 2 unusable input or set-up.
    """
