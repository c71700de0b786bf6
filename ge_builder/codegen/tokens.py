"""A C++ header as tokens: decoded, without comments and disabled blocks, and with its own macros expanded."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

BEGIN, END = "REG_OP", "OP_END_FACTORY_REG"
_MOST_EXPANDED, _MOST_NESTED = 200_000, 40
_TOKEN = re.compile(
    r"""(?P<newline>\n)
      | (?P<space>[^\S\n]+ | \\[^\S\n]*\n?)
      | (?P<comment>/\*.*?(?:\*/|\Z) | //(?:\\\n|[^\n])*)
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'
      | \.?[0-9](?:[eE][+-]|[0-9A-Za-z_.])* | [A-Za-z_][A-Za-z0-9_]* | :: | \#\# | << | .""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    text: str
    line: int
    comment: str = ""
    """The comment that stands right before it."""


class _Macro(NamedTuple):
    parameters: list[str] | None
    body: list[str]


@dataclass
class _Block:
    """An open `#if`."""

    is_read: bool
    settled: bool
    """Whether a branch was taken that rules out the later ones."""
    in_prototype: bool


def is_name(text: str) -> bool:
    return text.isidentifier() and text.isascii()


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        # Line by line, because headers that many people edit mix the two encodings.
        text = "".join(map(_decode_line, content.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_line(line: bytes) -> str:
    for encoding in ("utf-8", "gb18030"):
        try:
            return line.decode(encoding)
        except UnicodeDecodeError:
            continue
    return line.decode("utf-8", "replace")


def _lines(text: str) -> Iterator[list[Token]]:
    """Logical lines. A directive's `(` that follows a space is given as ` (`, since that ends a macro's name."""
    tokens: list[Token] = []
    line, comment = 1, ""
    for match in _TOKEN.finditer(text):
        found = match.group()
        if match.lastgroup == "newline":
            if tokens:
                yield tokens
            tokens = []
        elif match.lastgroup == "comment":
            if not tokens:
                comment = f"{comment}\n{found}" if comment[:2] == found[:2] == "//" else found
        elif match.lastgroup != "space":
            is_directive = (tokens[0].text if tokens else found) == "#"
            spaced = is_directive and len(tokens) == 3 and found == "(" and text[match.start() - 1].isspace()
            tokens.append(Token(" (" if spaced else found, line, "" if is_directive else comment))
            comment = comment if is_directive else ""
        line += found.count("\n")
    if tokens:
        yield tokens


class Preprocessor:
    """Between prototypes every branch of an `#if` is read, but for `#if 0`: no operator is lost to a build option.

    Inside a prototype one branch is read, as by a compiler that knows only this file's macros.
    """

    def __init__(self, never_expanded: Collection[str]) -> None:
        self._never_expanded = never_expanded
        self._macros: dict[str, _Macro] = {}
        self._blocks: list[_Block] = []
        self._in_prototype = False
        self._budget = _MOST_EXPANDED

    def tokens(self, text: str) -> list[Token]:
        done: list[Token] = []
        pending: list[Token] = []
        for line in _lines(text):
            if line[0].text == "#":
                done += self._expanded(pending, frozenset())
                pending = []
                self._directive([token.text for token in line[1:]] or [""])
            elif all(block.is_read for block in self._blocks):
                pending += line
                for token in line:
                    if token.text in (BEGIN, END):
                        self._in_prototype = token.text == BEGIN
        return done + self._expanded(pending, frozenset())

    def _directive(self, words: list[str]) -> None:
        kind, rest = words[0], words[1:]
        if kind in ("if", "ifdef", "ifndef"):
            self._blocks.append(_Block(False, False, self._in_prototype))
        if kind in ("if", "ifdef", "ifndef", "elif", "else") and self._blocks:
            block = self._blocks[-1]
            holds = self._holds(kind, [word for word in rest if word.strip() not in "()"], block.in_prototype)
            block.is_read = not block.settled and holds is not False
            block.settled |= holds is True
        elif kind == "endif":
            del self._blocks[-1:]
        elif rest and all(block.is_read for block in self._blocks):
            if kind == "undef":
                self._macros.pop(rest[0], None)
            elif kind == "define" and rest[0] not in self._never_expanded:
                self._macros[rest[0]] = _macro(rest[1:])

    def _holds(self, kind: str, words: list[str], decide: bool) -> bool | None:
        """None for a condition that depends on how the header is built, unless `decide`."""
        if kind == "else" or (kind in ("if", "elif") and words in (["0"], ["1"], ["false"], ["true"])):
            return kind == "else" or words[0] in ("1", "true")
        if not decide:
            return None
        macro = self._macros.get(words[-1] if words else "")
        is_set = macro is not None and (kind.endswith("def") or "defined" in words or macro.body != ["0"])
        return is_set != (kind == "ifndef" or words[:1] == ["!"])

    def _expanded(self, tokens: Sequence[Token], active: frozenset[str]) -> list[Token]:
        result, position = [], 0
        while position < len(tokens):
            token, position = tokens[position], position + 1
            macro = None if token.text in active else self._macros.get(token.text)
            if macro is None or self._budget < 0 or len(active) > _MOST_NESTED:
                result.append(token)
                continue
            words = macro.body
            if macro.parameters is not None:
                arguments, end = _arguments(tokens, position)
                if end == position:
                    result.append(token)
                    continue
                words, position = _substituted(macro, arguments), end
            self._budget -= len(words) + 1
            result += self._expanded([token._replace(text=word) for word in words], active | {token.text})
        return result


def _macro(words: list[str]) -> _Macro:
    if words[:1] != ["("] or ")" not in words:
        return _Macro(None, [word.strip() for word in words])
    end = words.index(")")
    parameters = [word for word in words[:end] if is_name(word)]
    return _Macro([*parameters, "__VA_ARGS__"] if "." in words[:end] else parameters, words[end + 1 :])


def _arguments(tokens: Sequence[Token], start: int) -> tuple[list[list[str]], int]:
    """The arguments in the parentheses at `start`, and where they end; `start` itself if there are none."""
    arguments: list[list[str]] = [[]]
    depth = 0
    for position in range(start, len(tokens)):
        text = tokens[position].text
        depth += (text == "(") - (text == ")")
        if depth < 1:
            return arguments, position + 1 if position > start else start
        if text == "," and depth == 1:
            arguments.append([])
        elif position > start:
            arguments[-1].append(text)
    return arguments, start


def _substituted(macro: _Macro, arguments: list[list[str]]) -> list[str]:
    parameters = macro.parameters or []
    values = dict(zip(parameters, arguments, strict=False))
    values["__VA_ARGS__"] = [word for argument in arguments[len(parameters) - 1 :] for word in (",", *argument)][1:]
    words: list[str] = []
    for word in (part for name in macro.body for part in values.get(name, [name])):
        if words[-1:] == ["##"] and len(words) > 1:
            words[-2:] = [words[-2] + word]
        else:
            words.append(word)
    return words
