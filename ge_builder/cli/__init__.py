"""The `ge-builder` command. Each public module here defines one click `command`, and is imported only when used."""

from __future__ import annotations

import importlib
import io
import pkgutil
import sys
import warnings
from typing import Any

import click

from ge_builder import __version__
from ge_builder._text import printable_lines
from ge_builder.cli._messages import print_warning
from ge_builder.error import GeError, GeWarning


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(m.name.replace("_", "-") for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(action="default", category=GeWarning):
                warnings.showwarning = print_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (GeError, OSError) as error:
            raise click.ClickException(printable_lines(_in_words(error))) from error


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ge-builder")
def _group() -> None:
    """Build, check, view and run Ascend GE graphs, with or without an NPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # names can have characters that the locale lacks
    _group(prog_name="ge-builder")
