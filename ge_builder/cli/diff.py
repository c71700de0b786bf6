"""`ge-builder diff`."""

from __future__ import annotations

import click

from ge_builder import formats
from ge_builder._text import printable
from ge_builder.formats.difference import difference
from ge_builder.formats.variables import share_variable_types


@click.command()
@click.argument("old", metavar="A", type=click.Path())
@click.argument("new", metavar="B", type=click.Path())
def command(old: str, new: str) -> None:
    """Compare two graph files by structure.

    Operators, attributes, types, edges and small constants count. Names, source lines and the weights' elements don't.
    A change that many layers share is printed once. The exit status is 1 if the graphs differ.
    """
    graphs = [formats.load(old), formats.load(new)]
    for graph in graphs:
        share_variable_types([graph])
    if lines := difference(*graphs):
        names = [f"--- {click.format_filename(old)}", f"+++ {click.format_filename(new)}"]
        click.echo("\n".join(map(printable, [*names, *lines])))
        raise SystemExit(1)
    click.echo("the graphs have the same structure; the weights' elements were not compared")
