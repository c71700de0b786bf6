"""Text from files, made safe to print."""

from __future__ import annotations


def printable(text: str) -> str:
    """With escapes for whatever could act on a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
