"""`ge-builder view`."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import webbrowser
from pathlib import Path

import click

from ge_builder import formats
from ge_builder._text import printable_lines
from ge_builder.cli._netron import LOOPBACK, server
from ge_builder.cli._proving import proof_options, prove_files
from ge_builder.formats.drawing import drawing
from ge_builder.formats.folded_drawing import Notes, folded_drawing
from ge_builder.formats.folding import is_large
from ge_builder.formats.naming import newest_dump
from ge_builder.ir import Graph


@click.command()
@click.argument("paths", nargs=-1, metavar="[FILE]", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8080, or another if that is taken.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--scope", metavar="NAME", help="Draw only this scope, such as layers.7.")
@click.option("--flat", is_flag=True, help="Draw every node on one page, however large the graph is.")
@click.option(
    "--prove",
    "one_rank",
    metavar="ONE_RANK_FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Prove the ranks against this graph, and draw how values are split and where the proof fails.",
)
@click.option("--rank", type=click.IntRange(0), help="The rank to draw. By default the one that the proof names, or 0.")
@proof_options
def command(
    paths: tuple[Path, ...],
    port: int | None,
    no_browser: bool,
    scope: str | None,
    flat: bool,
    one_rank: Path | None,
    rank: int | None,
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
) -> None:
    """Open a graph file in Netron.

    FILE is an .air, ge_proto, ge_onnx or ONNX file; by default the newest dump here. It is served on loopback until
    Ctrl-C. A large graph is folded: each scope is a box that opens, and equal layers are one box.

    With --prove, give every rank's file, or their folder, or the file to draw in that folder.
    """
    if flat and (scope is not None or one_rank):
        raise click.UsageError("--flat draws the whole graph as it is; leave it out for --scope and --prove")
    notes = None
    if one_rank:
        file, graph, notes = _proved(one_rank, paths, rank, groups, sharded, inputs)
    elif paths[1:] or rank is not None or groups or sharded or inputs:
        raise click.UsageError("several files, --rank, --groups, --sharded and --input need --prove ONE_RANK_FILE")
    else:
        file = paths[0] if paths else newest_dump()
        graph = formats.load(file)
    is_folded = not flat and (is_large(graph) or scope is not None or notes is not None)
    _serve(folded_drawing(graph, scope, notes) if is_folded else drawing(graph), file, port, no_browser, is_folded)


def _proved(
    one_rank: Path,
    paths: tuple[Path, ...],
    rank: int | None,
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
) -> tuple[Path, Graph, Notes]:
    """Print the proof, and return the file and graph to draw with what the proof says about it."""
    if not paths:
        raise click.UsageError("--prove needs the ranks' files or their folder")
    is_one_file = len(paths) == 1 and paths[0].is_file()
    proof, files = prove_files(one_rank, (paths[0].parent,) if is_one_file else paths, groups, sharded, inputs)
    blamed = proof.node.rank if proof.node else None
    if rank is None and is_one_file:
        rank = next((k for k, file in enumerate(files) if file.path.samefile(paths[0])), None)
        if rank is None:
            raise click.UsageError(f"{paths[0]} is not among the ranks' files of its folder; give every rank's file")
    rank = (blamed or 0) if rank is None else rank
    if rank >= len(files):
        raise click.BadParameter(f"the ranks are 0 to {len(files) - 1}", param_hint="--rank")
    click.echo(printable_lines(str(proof)))
    if blamed not in (None, rank):
        click.echo(f"That node is on rank {blamed}; --rank {blamed} draws it.")
    culprit = proof.node.name if proof.node and blamed == rank else None
    return files[rank].path, files[rank].graph, Notes(proof.splits(rank), culprit, str(proof))


def _serve(content: bytes, file: Path, port: int | None, no_browser: bool, is_folded: bool) -> None:
    try:
        serving = server(content, click.format_filename(file), port, is_folded)
    except OSError as error:
        raise click.ClickException(f"can't serve on port {port}: {error.strerror}; pass another --port") from None
    bound = serving.server_address[1]
    address = f"http://{LOOPBACK}:{bound}"
    click.echo(f"Serving {click.format_filename(file)} at {address} (Ctrl-C stops)")
    if any(os.environ.get(name) for name in ("SSH_CONNECTION", "SSH_CLIENT", "SSH_TTY")):
        click.echo(f"On your own machine, run this and open that address:\n  {_tunnel_command(bound)}")
    elif not no_browser and (sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        webbrowser.open(address)
    with serving, contextlib.suppress(KeyboardInterrupt):
        serving.serve_forever()


def _tunnel_command(port: int) -> str:
    connection = os.environ.get("SSH_CONNECTION", "").split()
    host, ssh_port = connection[2:] if len(connection) == 4 else (os.uname().nodename, "22")
    user = os.environ.get("USER") or os.environ.get("LOGNAME")
    words = ["ssh", "-N", "-L", f"{port}:{LOOPBACK}:{port}", *(["-p", ssh_port] if ssh_port != "22" else [])]
    return shlex.join([*words, f"{user}@{host}" if user else host])
