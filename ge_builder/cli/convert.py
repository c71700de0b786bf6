"""`ge-builder convert`."""

from __future__ import annotations

from pathlib import Path

import click

from ge_builder import formats
from ge_builder.formats import Detail, TextFormat

_BY_EXTENSION = {".air": "air", ".txt": "ge_proto", ".pbtxt": "ge_onnx", ".onnx": "onnx"}
_TEXT_FORMATS = {"ge_proto": TextFormat.PROTO, "ge_onnx": TextFormat.ONNX, "readable": TextFormat.READABLE}


@click.command()
@click.argument("source", metavar="IN", type=click.Path())
@click.argument("target", metavar="OUT", type=click.Path(path_type=Path))
@click.option("--to", type=click.Choice(["air", *_TEXT_FORMATS, "onnx"]), help="The format, whatever OUT is called.")
@click.option("--no-weights", is_flag=True, help="Leave the weights out of a ge_proto or ge_onnx file.")
def command(source: str, target: Path, to: str | None, no_weights: bool) -> None:
    """Convert a graph file to another format.

    IN is an .air, ge_proto, ge_onnx or ONNX file. OUT's name gives the format: .air, .txt (ge_proto),
    .pbtxt (ge_onnx), ge_readable*.txt, or .onnx for standard ONNX, which has no collectives.
    """
    to = to or _format_of(target)
    if no_weights and to not in _TEXT_FORMATS:
        raise click.UsageError(f"--no-weights is for the text formats, not for {to}")
    graph = formats.load(source)
    if to == "onnx":
        from ge_builder.compiler.export import export_onnx

        export_onnx(graph, target)
    elif to == "air":
        formats.save_air(graph, target)
    else:
        formats.save_text(graph, target, _TEXT_FORMATS[to], Detail.ATTRIBUTES if no_weights else Detail.WEIGHTS)
    click.echo(f"wrote {click.format_filename(target)} ({to})")
    if graph.cannot_run:
        click.echo(f"It can be viewed and checked, but not run: {graph.cannot_run}", err=True)


def _format_of(target: Path) -> str:
    extension = target.suffix.lower()
    if extension not in _BY_EXTENSION:
        raise click.UsageError(f"{target.name} names no format; end it with {', '.join(_BY_EXTENSION)}, or pass --to")
    return "readable" if extension == ".txt" and target.name.startswith("ge_readable") else _BY_EXTENSION[extension]
