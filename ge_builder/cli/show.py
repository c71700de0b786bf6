"""`ge-builder show`."""

from __future__ import annotations

import click

from ge_builder import formats
from ge_builder._text import printable
from ge_builder.formats.listing import listing
from ge_builder.formats.variables import share_variable_types


@click.command()
@click.argument("file", type=click.Path())
def command(file: str) -> None:
    """Print a graph file's nodes and a summary.

    FILE is an .air, ge_proto or ge_onnx file. Each node is shown with its shapes. The summary has the operator counts,
    the weights' bytes, and each collective with its group and bytes.
    """
    graph = formats.load(file)
    share_variable_types([graph])
    click.echo("\n".join(map(printable, listing(graph))))
