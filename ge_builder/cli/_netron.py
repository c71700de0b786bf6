"""Serve one model to Netron's page, which is kept from contacting anything but this server.

As Netron serves it, the page asks an outside host for the visitor's country and then reports its use to another.
"""

from __future__ import annotations

import contextlib
import functools
import html
import importlib.util
import re
import socketserver
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
_USUAL_PORTS = (8080, 8081, 0)
_MODEL, _NO_COOKIES = "/data/graph.onnx", "/no-cookies.js"
_POLICY = "default-src 'self' 'unsafe-inline' blob: data:"
"""The browser refuses every other origin, whatever a later Netron may try."""
_SCRIPT = b'Object.defineProperty(document, "cookie", { get: () => "consent=1", set: () => {} });\n'
"""With nothing to consent to, the page skips the country's lookup and its question, and stores no cookie."""


def server(model: bytes, title: str, port: int | None) -> socketserver.TCPServer:
    """A server that listens on loopback: on `port`, or else on Netron's usual one if that is free."""
    spec = importlib.util.find_spec("netron")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'netron'", name="netron")
    folder = Path(spec.origin).parent
    page = ("text/html", _page((folder / "index.html").read_text(encoding="utf-8"), title))
    own = {"/": page, "/index.html": page, _NO_COOKIES: ("text/javascript", _SCRIPT)}
    handler = functools.partial(_Handler, own | {_MODEL: ("application/octet-stream", model)}, directory=str(folder))
    *first, last = _USUAL_PORTS if port is None else (port,)
    for candidate in first:
        with contextlib.suppress(OSError):
            return _Server((LOOPBACK, candidate), handler)
    return _Server((LOOPBACK, last), handler)


def _page(template: str, title: str) -> bytes:
    """Version 0.0.0 marks a copy of Netron that is run from source, which sends no telemetry."""
    settings = {"type": "Python", "version": "0.0.0", "file": _MODEL, "identifier": "graph.onnx", "name": title}
    head = "".join(f'<meta name="{name}" content="{html.escape(value)}">\n' for name, value in settings.items())
    head += f'<script src="{_NO_COOKIES}"></script>'
    return re.sub(r'<meta name="version"[^>]*>', lambda _: head, template, count=1).encode(errors="replace")


class _Server(socketserver.ThreadingTCPServer):
    """Unlike `HTTPServer`, this does not look up the host's name, which could ask a name server."""

    allow_reuse_address = daemon_threads = True


class _Handler(SimpleHTTPRequestHandler):
    """Answers with our own pages, and else with the files of Netron's package."""

    extensions_map = {".js": "text/javascript", ".css": "text/css"}  # noqa: RUF012  # as the base class declares it

    def __init__(self, own: dict[str, tuple[str, bytes]], *arguments: Any, directory: str) -> None:
        self._own = own
        super().__init__(*arguments, directory=directory)

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            if (found := self._own.get(urlsplit(self.path).path)) is None:
                super().do_GET()
                return
            self.send_response(200)
            self.send_header("Content-Type", found[0])
            self.send_header("Content-Length", str(len(found[1])))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(found[1])

    def end_headers(self) -> None:
        self.send_header("Content-Security-Policy", _POLICY)
        super().end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not logged."""
