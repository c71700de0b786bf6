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
from ge_builder.cli._netron import LOOPBACK, server
from ge_builder.formats.naming import newest_dump


@click.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8080, or another if that is taken.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def command(file: Path | None, port: int | None, no_browser: bool) -> None:
    """Open a graph file in Netron.

    FILE is an .air, ge_proto or ge_onnx file; by default the newest one here. It is served on loopback until Ctrl-C.
    """
    from ge_builder.formats.drawing import drawing

    file = file or newest_dump()
    content = drawing(formats.load(file))
    try:
        serving = server(content, click.format_filename(file), port)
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
