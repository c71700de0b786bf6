"""HTML for notebooks. Every `str` is escaped, so a user's names stay text; only `Markup` passes as it is."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ge_builder._text import printable_lines

GOOD, BAD, UNSURE = "#2e8540", "#c62828", "#a66b00"
"""Colours that read on light and dark themes."""
_WRAPPED = "white-space:pre-wrap"
_CELL = f"text-align:left;vertical-align:top;padding:2px 10px;{_WRAPPED}"


class Markup(str):
    """HTML that is already escaped."""

    __slots__ = ()


def element(tag: str, *children: object, style: str = "") -> Markup:
    inner = "".join(x if isinstance(x, Markup) else html.escape(printable_lines(str(x))) for x in children)
    return Markup(f'<{tag} style="{html.escape(style)}">{inner}</{tag}>' if style else f"<{tag}>{inner}</{tag}>")


def page(*children: object) -> str:
    """What `_repr_html_` returns. The classes keep MathJax from reading a name's dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{element("div", *children)}</div>'


def heading(title: str, rest: str = "", colour: str = "inherit") -> Markup:
    return element("p", element("b", title, style=f"color:{colour}"), f" {rest}" if rest else "", style=_WRAPPED)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """A table, or nothing if it has no rows. `header` may be empty."""
    body = [element("tr", *(element("td", cell, style=_CELL) for cell in row)) for row in rows]
    head = [element("thead", element("tr", *(element("th", cell, style=_CELL) for cell in header)))] if header else []
    return element("table", *head, element("tbody", *body), style="margin-left:0") if body else Markup()


def preformatted(text: str) -> Markup:
    return element("pre", text, style="margin:0;white-space:pre;overflow-x:auto")


def details(summary: object, *children: object) -> Markup:
    """A section that opens on a click."""
    title = element("summary", summary, style="cursor:pointer;display:list-item")
    return element("details", title, element("div", *children, style="margin-left:1.5em"))
