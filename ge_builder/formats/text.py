"""Protobuf's text format, to and from the wire format.

The protobuf library's own parser drops or refuses fields that the schema lacks, and takes a second for each megabyte.
Here a field that is known only by number is written by number, and one known only by name travels as text in the
field `_BY_NAME`, which other readers skip. Lines and small messages that repeat, as most do, are converted once.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from ge_builder.error import FormatError
from ge_builder.formats import wire
from ge_builder.formats.literals import float_text, quote

_BY_NAME = 2**29 - 1
_DEEPEST = 64
_CACHED_SIZE, _CACHED_ITEMS = 2048, 8192
_SMALL_MESSAGE = 400
"""Bytes: more than a desc or an attribute takes, and less than an operator, which never repeats."""

_GAP = rb"[,;]?(?:\s++|#[^\n]*+)*+"
_ESCAPE = rb"""\\(?:[0-3][0-7]{0,2}|[4-7][0-7]?(?![0-7])|x[0-9a-fA-F]{2}|[abfnrtv\\'"])"""
_STRING = rb"""(?:"(?:[^"\\\n]++|%b)*+"|'(?:[^'\\\n]++|%b)*+')""" % (_ESCAPE, _ESCAPE)
_SCALAR = rb"(?:%b(?:\s*+%b)*+|[\w.+-]++)" % (_STRING, _STRING)
_LIST = rb"\[\s*+(?:%b\s*+,?\s*+)*+\]" % _SCALAR
_ITEM = re.compile(rb"%b((\w++)\s*+(?::?\s*+[{<]|:\s*+(%b|%b))|[}>])" % (_GAP, _SCALAR, _LIST))
_SKIP, _SCALARS, _STRINGS = re.compile(_GAP), re.compile(_SCALAR), re.compile(_STRING)

_FLOATS = {FieldDescriptor.TYPE_FLOAT: (wire.FIXED32, "<f"), FieldDescriptor.TYPE_DOUBLE: (wire.FIXED64, "<d")}
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_BOOLS = {b"true": 1, b"True": 1, b"t": 1, b"1": 1, b"false": 0, b"False": 0, b"f": 0, b"0": 0}


class _Open(NamedTuple):
    """A message whose closing brace has not come yet."""

    descriptor: Any
    """None where the schema does not know it."""
    number: int
    start: int
    parts: list[bytes]


def field_names(text: bytes) -> Iterator[bytes]:
    """The names of the fields at any depth, as far as `text` is well formed."""
    position = 0
    while match := _ITEM.match(text, position):
        position = match.end()
        if match[2]:
            yield match[2]


def parse(text: bytes, descriptor: Any) -> bytes:
    """The wire form of the message that `text` spells out."""
    stack = [_Open(descriptor, 0, 0, [])]
    seen: dict[tuple[Any, bytes], bytes] = {}
    position = 0
    while match := _ITEM.match(text, position):
        top, (start, position) = stack[-1], match.span(1)
        item, name, value = match.groups()
        if name is not None and value is None:
            item = _likely_block(text, match.start(), start)
        if (encoded := seen.get((top.descriptor, item))) is not None:
            top.parts.append(encoded)
            position = start + len(item)
            continue
        try:
            if value is not None:
                encoded = _encode_line(top.descriptor, item, name, value)
            elif name is not None:
                _open(stack, name, start)
                continue
            else:
                item, encoded = _close(stack, text, position)
        except (ValueError, OverflowError, struct.error) as error:
            if value is not None and position == len(text):  # the value may have been cut in two
                _require_end(text, position, stack)
            raise FormatError(f"line {_line(text, start)}: {error}") from None
        stack[-1].parts.append(encoded)
        if len(seen) > _CACHED_ITEMS:
            seen.clear()
        if 0 < len(item) < _CACHED_SIZE:
            seen[stack[-1].descriptor, item] = encoded
    _require_end(text, position, stack)
    return b"".join(stack[0].parts)


def _likely_block(text: bytes, gap: int, start: int) -> bytes:
    """The text up to the next brace that is indented like the name at `start`. A wrong guess is in no cache."""
    closing = text[max(text.rfind(b"\n", gap, start), gap) : start] + b"}"
    end = text.find(closing, start, start + _CACHED_SIZE)
    return b"" if end < 0 else text[start : end + len(closing)]


def _open(stack: list[_Open], name: bytes, start: int) -> None:
    if len(stack) > _DEEPEST:
        raise ValueError(f"messages are nested more than {_DEEPEST} deep")
    descriptor, number = _nested(stack[-1].descriptor, name)
    stack.append(_Open(descriptor, number, start, []))


def _close(stack: list[_Open], text: bytes, end: int) -> tuple[bytes, bytes]:
    """The finished message's text, if it is short, and its wire form as a field."""
    if len(stack) == 1:
        raise ValueError("this brace closes nothing")
    done = stack.pop()
    payload = text[done.start : end] if done.number == _BY_NAME else b"".join(done.parts)
    short = end - done.start < _CACHED_SIZE
    return text[done.start : end] if short else b"", wire.field(done.number, wire.DELIMITED, payload)


def _line(text: bytes, position: int) -> int:
    return text.count(b"\n", 0, position) + 1


def _require_end(text: bytes, position: int, stack: list[_Open]) -> None:
    gap = _SKIP.match(text, position)
    start = gap.end() if gap else position
    if b"\n" in text[start:].rstrip() or (start < len(text) and len(stack) == 1):
        shown = text[start : start + 60].splitlines()[0].decode(errors="replace")
        raise FormatError(f"line {_line(text, start)} is not protobuf text: {shown!r}")
    if len(stack) > 1:
        raise FormatError(f"it is truncated: the brace on line {_line(text, stack[-1].start)} is never closed")


def _field_named(descriptor: Any, name: bytes) -> tuple[Any, int]:
    """The schema's field or None, and the number that it travels under."""
    if name.isdigit():
        if len(name) > 9 or not 0 < int(name) < _BY_NAME:
            raise ValueError(f"{name.decode():.20} is not a field number")
        return None, int(name)
    found = descriptor and descriptor.fields_by_name.get(name.decode())
    return found, found.number if found else _BY_NAME


@functools.lru_cache(maxsize=512)
def _nested(descriptor: Any, name: bytes) -> tuple[Any, int]:
    found, number = _field_named(descriptor, name)
    if found and found.message_type is None:
        raise ValueError(f"{found.name} takes a value, not a block in braces")
    return found and found.message_type, number


def _encode_line(descriptor: Any, item: bytes, name: bytes, value: bytes) -> bytes:
    found, number = _field_named(descriptor, name)
    new_enum_name = found and found.enum_type and value[:1].isalpha() and not _enum_value(found, value)
    if number == _BY_NAME or new_enum_name:
        return wire.field(_BY_NAME, wire.DELIMITED, item)
    values = _SCALARS.findall(value) if value.startswith(b"[") else [value]
    try:
        return b"".join(wire.field(number, *(_encode(found, x) if found else _encode_unknown(x))) for x in values)
    except (ValueError, KeyError):
        raise ValueError(f"{name.decode()} can't be {value[:40].decode(errors='replace')}") from None


def _enum_value(field: Any, name: bytes) -> Any:
    return field.enum_type.values_by_name.get(name.decode())


def _unquote(value: bytes) -> bytes:
    if value[:1] not in b"\"'":
        raise ValueError
    return b"".join(part[1:-1].decode("unicode_escape").encode("latin-1") for part in _STRINGS.findall(value))


def _encode(field: Any, value: bytes) -> tuple[int, bytes]:
    if field.type in _TEXTS:
        return wire.DELIMITED, _unquote(value)
    if field.type in _FLOATS:
        kind, layout = _FLOATS[field.type]
        return kind, struct.pack(layout, float(value if value.endswith(b"inf") else value.removesuffix(b"f")))
    if field.type == FieldDescriptor.TYPE_BOOL:
        return wire.VARINT, wire.varint(_BOOLS[value])
    named = field.enum_type and _enum_value(field, value)
    number = named.number if named else int(value, 0)
    if field.message_type or not -(2**63) <= number < 2**63:
        raise ValueError
    return wire.VARINT, wire.varint(number)


def _encode_unknown(value: bytes) -> tuple[int, bytes]:
    if value[:1] in b"\"'":
        return wire.DELIMITED, _unquote(value)
    if value.startswith(b"0x") and len(value) in (10, 18):
        return wire.FIXED32 if len(value) == 10 else wire.FIXED64, bytes.fromhex(value[2:].decode())[::-1]
    return wire.VARINT, wire.varint(int(value, 0))


def render(data: bytes, descriptor: Any) -> list[str]:
    """A message's text, in pieces, as GE prints it: fields in the order of their numbers, maps in that of the keys."""
    pieces: list[str] = []
    _render(memoryview(data), descriptor, "", pieces)
    return pieces


@functools.lru_cache(maxsize=4096)
def _render_small(data: bytes, descriptor: Any, indent: str) -> str:
    pieces: list[str] = []
    _render(data, descriptor, indent, pieces)
    return "".join(pieces)


@functools.cache
def _fields_of(descriptor: Any) -> tuple[dict[int, Any], set[int]]:
    """A message's fields by number, and the numbers of those that are maps."""
    known = dict(descriptor.fields_by_number)
    return known, {n for n, field in known.items() if field.message_type and field.message_type.GetOptions().map_entry}


@functools.lru_cache(maxsize=4096)
def _small_key(entry: bytes) -> bytes:
    return _key(entry)


def _key(entry: wire.Chunk) -> bytes:
    return next((bytes(value) for number, _, value, _, _ in wire.fields(entry) if number == 1), b"")


def _render(data: wire.Chunk, descriptor: Any, indent: str, pieces: list[str]) -> None:
    known, maps = _fields_of(descriptor)
    found: list[tuple[int, bytes, int, int, Any]] = []
    for number, kind, value, _, _ in wire.fields(data):
        key = b""
        if number in maps and kind == wire.DELIMITED:
            key = _small_key(bytes(value)) if len(value) < _SMALL_MESSAGE else _key(value)
        found.append((number, key, len(found), kind, value))
    for number, _, _, kind, value in sorted(found):
        field = known.get(number)
        if field and field.message_type and kind == wire.DELIMITED:
            pieces.append(f"{indent}{field.name} {{\n")
            if len(value) < _SMALL_MESSAGE:
                pieces.append(_render_small(bytes(value), field.message_type, indent + "  "))
            else:
                _render(value, field.message_type, indent + "  ", pieces)
            pieces.append(f"{indent}}}\n")
        elif field and (texts := _texts(field, kind, value)) is not None:
            pieces += [f"{indent}{field.name}: {text}\n" for text in texts]
        elif (number, kind) == (_BY_NAME, wire.DELIMITED):
            pieces.append(f"{indent}{str(value, 'utf-8', 'replace')}\n")
        else:
            pieces.append(f"{indent}{number}: {_unknown_text(kind, value)}\n")


def _texts(field: Any, kind: int, value: Any) -> list[str] | None:
    """One for each packed value; None if the wire type is not the field's."""
    if field.type in _TEXTS or field.message_type:
        return [quote(value)] if kind == wire.DELIMITED else None
    if field.type == FieldDescriptor.TYPE_FLOAT:
        fits = kind in (wire.FIXED32, wire.DELIMITED) and not len(value) % 4
        return [float_text(number) for (number,) in struct.iter_unpack("<f", value)] if fits else None
    if kind == wire.VARINT:
        return [_integer_text(field, value)]
    if kind != wire.DELIMITED:
        return None
    texts, position = [], 0
    while position < len(value):
        number, position = wire.read_varint(value, position)
        texts.append(_integer_text(field, number))
    return texts


def _integer_text(field: Any, number: int) -> str:
    if field.type == FieldDescriptor.TYPE_BOOL:
        return "true" if number else "false"
    named = field.enum_type and number < 2**31 and field.enum_type.values_by_number.get(number)
    return str(named.name if named else number - 2**64 if number >= 2**63 else number)


def _unknown_text(kind: int, value: Any) -> str:
    if kind == wire.VARINT:
        return str(value)
    return quote(value) if kind == wire.DELIMITED else f"0x{bytes(value)[::-1].hex()}"
