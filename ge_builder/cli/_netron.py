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

from ge_builder.formats.folded_drawing import BOX, COLLECTIVE, CULPRIT

LOOPBACK = "127.0.0.1"
_USUAL_PORTS = (8080, 8081, 0)
_MODEL, _NO_COOKIES, _FOLDED = "/data/graph.onnx", "/no-cookies.js", "/folded.js"
_POLICY = "default-src 'self' 'unsafe-inline' blob: data:"
"""The browser refuses every other origin, whatever a later Netron may try."""
_SCRIPT = b'Object.defineProperty(document, "cookie", { get: () => "consent=1", set: () => {} });\n'
"""With nothing to consent to, the page skips the country's lookup and its question, and stores no cookie."""
_FOLDED_SCRIPT = b"""
Object.defineProperty(window, "__view__", { configurable: true, set(view) {
    Object.defineProperty(window, "__view__", { value: view, writable: true });
    view.options.names = true;
    Object.assign(view._defaultOptions ?? {}, { names: true });
    const render = view.render;
    view.render = async (...given) => {
        const status = await render.apply(view, given);
        const [frame, drawing] = ["target", "origin"].map((id) => document.getElementById(id));
        if (frame && drawing && view.target) {
            const size = drawing.getBBox();
            const fit = Math.min((frame.clientHeight - 60) / size.height, (frame.clientWidth - 40) / size.width);
            view.target.zoom = Math.min(Math.max(fit, 0.7), 1.25);
            if (fit >= 0.7) {
                const spare = [frame.scrollWidth - frame.clientWidth, frame.scrollHeight - frame.clientHeight];
                frame.scrollTo(spare[0] / 2, spare[1] / 2 + 12);
            } else {
                const culprit = document.querySelector('[id^="node-name-CULPRIT"]');
                culprit?.scrollIntoView({ block: "center", inline: "center" });
            }
        }
        return status;
    };
} });
new MutationObserver(() => {
    for (const text of document.querySelectorAll(".node-argument tspan")) {
        if (text.textContent.startsWith("\\u3008")) {
            text.textContent = ` ${text.textContent.slice(1, -1)}`;
        }
    }
}).observe(document, { childList: true, subtree: true });
""".replace(b"CULPRIT", CULPRIT.encode())
"""Shows names, which hold a folded drawing's labels, and fits each page to the window if it then stays legible.

It also takes the brackets off a weight's shape, since only Chinese and Japanese fonts have them.
"""
_FOLDED_STYLE = f"""
#canvas [id^="node-name-{BOX}"] > .node-item-type:not(:hover) path {{ fill: #358; }}
#canvas [id^="node-name-{COLLECTIVE}"] > .node-item-type:not(:hover) path {{ fill: #275e3b; }}
#canvas [id^="node-name-{CULPRIT}"] > .node-item-type:not(:hover) path {{ fill: #d11; }}
#canvas [id^="node-name-{CULPRIT}"] > .node-border {{ stroke: #d11; stroke-width: 4px; }}
#canvas .edge-path:is([id*=" axis "], [id*="· pieces"]) {{ stroke: #27c; stroke-width: 1.6px; }}
#canvas .edge-path[id*="partial sum"] {{ stroke: #e70; stroke-width: 1.6px; }}
"""


def server(model: bytes, title: str, port: int | None, is_folded: bool = False) -> socketserver.TCPServer:
    """A server that listens on loopback: on `port`, or else on Netron's usual one if that is free."""
    spec = importlib.util.find_spec("netron")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'netron'", name="netron")
    folder = Path(spec.origin).parent
    page = ("text/html", _page((folder / "index.html").read_text(encoding="utf-8"), title, is_folded))
    own = {"/": page, "/index.html": page, _NO_COOKIES: ("text/javascript", _SCRIPT)}
    own[_FOLDED] = "text/javascript; charset=utf-8", _FOLDED_SCRIPT
    handler = functools.partial(_Handler, own | {_MODEL: ("application/octet-stream", model)}, directory=str(folder))
    *first, last = _USUAL_PORTS if port is None else (port,)
    for candidate in first:
        with contextlib.suppress(OSError):
            return _Server((LOOPBACK, candidate), handler)
    return _Server((LOOPBACK, last), handler)


def _page(template: str, title: str, is_folded: bool) -> bytes:
    """Version 0.0.0 marks a copy of Netron that is run from source, which sends no telemetry."""
    settings = {"type": "Python", "version": "0.0.0", "file": _MODEL, "identifier": "graph.onnx", "name": title}
    head = "".join(f'<meta name="{name}" content="{html.escape(value)}">\n' for name, value in settings.items())
    head += f'<script src="{_NO_COOKIES}"></script>'
    if is_folded:
        head += f'<script src="{_FOLDED}"></script><style>{_FOLDED_STYLE}</style>'
    return re.sub(r'<meta name="version"[^>]*>', lambda _: head, template, count=1).encode(errors="replace")


class _Server(socketserver.ThreadingTCPServer):
    """Unlike `HTTPServer`, this does not look up the host's name, which could ask a name server."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64  # the page asks for its scripts all at once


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
