"""Text for messages: long lists cut short, and text from files made safe to print."""

from __future__ import annotations

from collections.abc import Iterable


def first_few(items: Iterable[object], most: int, *, counted: bool = False) -> str:
    """The first `most` items with commas between them, and then ", ..." or, if `counted`, " and 3 more"."""
    words = list(map(str, items))
    rest = len(words) - most
    return ", ".join(words[:most]) + ("" if rest <= 0 else f" and {rest} more" if counted else ", ...")


def printable(text: str) -> str:
    """With escapes for whatever could act on a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
