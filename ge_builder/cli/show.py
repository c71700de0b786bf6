"""`ge-builder show`."""

from __future__ import annotations

import json

import click

from ge_builder import formats
from ge_builder._text import printable
from ge_builder.formats.listing import description, listing
from ge_builder.formats.variables import share_variable_types


@click.command()
@click.argument("file", type=click.Path())
@click.option("--summary", is_flag=True, help="Print only the summary.")
@click.option("--scope", metavar="NAME", help="Take only this scope, such as layers.7.mlp.")
@click.option("--flat", is_flag=True, help="Print every node of a large graph too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every node.")
def command(file: str, summary: bool, scope: str | None, flat: bool, as_json: bool) -> None:
    """Print a graph file's summary and nodes.

    FILE is an .air, ge_proto, ge_onnx or ONNX file. The summary has the operator counts, the bytes of the weights and
    of the caches, and each collective with its group and bytes. A large graph's equal layers are printed once.
    """
    graph = formats.load(file)
    share_variable_types([graph])
    if as_json:
        click.echo(json.dumps(description(graph, scope, summary), indent=2))
    else:
        click.echo("\n".join(map(printable, listing(graph, scope, flat, summary))))
