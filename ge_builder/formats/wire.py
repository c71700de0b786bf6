"""Protobuf's wire format, one level at a time.

The protobuf library handles only whole messages in memory. Framing by hand lets a model pass through it one operator
at a time, and lets weights go between an array and the file with no copy in between.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ge_builder.error import FormatError

Chunk: TypeAlias = bytes | memoryview
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED64: 8, FIXED32: 4}


def varint(number: int) -> bytes:
    number &= 2**64 - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(number: int, kind: int, payload: bytes) -> bytes:
    return varint(number << 3 | kind) + (varint(len(payload)) if kind == DELIMITED else b"") + payload


def framed(number: int, chunks: Sequence[Chunk]) -> list[Chunk]:
    """`chunks` as one length-delimited field."""
    return [varint(number << 3 | DELIMITED) + varint(sum(map(len, chunks))), *chunks]


def read_varint(data: Chunk, position: int) -> tuple[int, int]:
    """The number at `position`, and where it ends."""
    number = shift = 0
    while shift < 70:
        if position >= len(data):
            raise FormatError("it ends in the middle of a field, so it is truncated or damaged")
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number & 2**64 - 1, position
        shift += 7
    raise FormatError("it holds a number of more than 64 bits, so it is damaged or not a GE graph file")


def fields(data: Chunk) -> Iterator[tuple[int, int, Any, int, int]]:
    """For each field: its number, wire type, value (an int for a varint, or else a slice), start and end."""
    end, size = 0, len(data)
    while end < size:
        start = end
        tag, position = read_varint(data, start)
        number, kind = tag >> 3, tag & 7
        if not 0 < number < 2**29 or (kind not in (VARINT, DELIMITED) and kind not in _WIDTHS):
            raise FormatError("its bytes are not a protobuf message, so it is damaged or not a GE graph file")
        length, position = (_WIDTHS[kind], position) if kind in _WIDTHS else read_varint(data, position)
        if kind == VARINT:
            end = position
            yield number, kind, length, start, end
            continue
        end = position + length
        if end > size:
            raise FormatError(f"a field lacks {end - size} of its {length} bytes, so it is truncated or damaged")
        yield number, kind, data[position:end], start, end


def split(data: Chunk, wanted: int) -> tuple[list[Chunk], bytes]:
    """The payloads of the length-delimited field `wanted`, and the message without them."""
    payloads, rest = [], []
    for number, kind, value, start, end in fields(data):
        if (number, kind) == (wanted, DELIMITED):
            payloads.append(value)
        else:
            rest.append(data[start:end])
    return payloads, b"".join(rest)


def take(data: Chunk, path: Sequence[int]) -> tuple[Chunk | None, Chunk]:
    """The payload at the end of a path of nested fields, if there is exactly one, and the message without it."""
    payloads, rest = split(data, path[0])
    if len(payloads) != 1:
        return None, data
    if len(path) == 1:
        return payloads[0], rest
    found, inner = take(payloads[0], path[1:])
    return (None, data) if found is None else (found, rest + field(path[0], DELIMITED, bytes(inner)))
