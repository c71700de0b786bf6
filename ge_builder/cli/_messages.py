"""How every command words what it prints."""

from __future__ import annotations

import click

from ge_builder._text import printable_lines


def print_warning(message: object, *_: object, **__: object) -> None:
    """Also serves as `warnings.showwarning`, since the line that warned is ours and would tell the user nothing."""
    click.echo(f"warning: {printable_lines(str(message))}", err=True)
