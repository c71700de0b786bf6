"""Strings and floats as protobuf's text format spells them."""

from __future__ import annotations

import math
import struct

from ge_builder.error import FormatError

_ESCAPES = [chr(code) if 32 <= code < 127 else f"\\{code:03o}" for code in range(256)]
for _character, _letter in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True):
    _ESCAPES[ord(_character)] = f"\\{_letter}"
_FLOAT32 = struct.Struct("<f")


def encode(text: str) -> bytes:
    """A string attribute's bytes. Those that were not UTF-8 when read come back as they were."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise FormatError(f"the text {text!r:.80} is not valid Unicode") from None


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def quote(value: str | bytes | memoryview) -> str:
    data = encode(value) if isinstance(value, str) else value
    return f'"{str(data, "latin-1").translate(_ESCAPES)}"'


def quote_name(name: str) -> str:
    """Quote a `string` field, leaving non-ASCII letters as they are: Netron shows escaped bytes one by one."""
    if name.isascii():
        return quote(name)
    return '"' + "".join(c if c > "\x7f" and c.isprintable() else quote(c)[1:-1] for c in name) + '"'


def float_text(value: float) -> str:
    """A float32 as text: six digits where they give it back, or else nine."""
    if not math.isfinite(value):
        return str(value)
    short = f"{value:.6g}"
    return short if _FLOAT32.pack(float(short)) == _FLOAT32.pack(value) else f"{value:.9g}"
