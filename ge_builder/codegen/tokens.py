"""A C++ header as tokens: decoded, without comments and disabled blocks, and with its own macros expanded."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ge_builder.codegen.conditions import holds

BEGIN, END = "REG_OP", "OP_END_FACTORY_REG"
_MOST_EXPANDED, _MOST_NESTED = 200_000, 40
_CALL_SIZE = 10
"""The words that each use of a macro counts for, beside its own."""
_WORD_SIZE = 16
"""Each further run of this many characters in a word counts as one more word, since `##` can double a word's length."""
_OPENING, _CONTINUING = ("if", "ifdef", "ifndef"), ("elif", "elifdef", "elifndef", "else")
_SPELLED_OUT = {"true": "1", "and": "&&", "or": "||", "not": "!"}
_TOKEN = re.compile(
    r"""(?P<newline>\n)
      | (?P<space>[^\S\n]+ | \\[^\S\n]*\n?)
      | (?P<comment>/\*.*?(?:\*/|\Z) | //(?:\\\n|[^\n])*)
      | "(?:\\.|[^"\\\n])*+"? | '(?:\\.|[^'\\\n])'
      | \.?[0-9](?:[eE][+-]|[0-9A-Za-z_.])* | [A-Za-z_][A-Za-z0-9_]* | :: | \#\# | << | >> | && | \|\| | [<>=!]= | .""",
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


class Doubt(NamedTuple):
    """What may make the tokens differ from a compiler's."""

    line: int
    text: str
    is_fatal: bool
    """Whether the prototype that it stands in can't be trusted."""


@dataclass
class _Block:
    """An open `#if`, at its current branch. The fields include what holds for the blocks around it."""

    in_prototype: bool = False
    is_read: bool = True
    is_compiled: bool = True
    """Whether a compiler takes this branch. Between prototypes, others are read too."""
    was_taken: bool = False
    is_closed: bool = False
    """Whether the later branches are not even read."""
    shadowed: dict[str, _Macro] = field(default_factory=dict)
    """The compiler's macros that this branch, which it does not take, has changed."""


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
    line = 1
    comment: list[str] = []
    for match in _TOKEN.finditer(text):
        found = match.group()
        if match.lastgroup == "newline":
            if tokens:
                yield tokens
            tokens = []
        elif match.lastgroup == "comment":
            if not tokens:
                if not (comment and comment[0][:2] == found[:2] == "//"):
                    comment.clear()
                comment.append(found)
        elif match.lastgroup != "space":
            is_directive = (tokens[0].text if tokens else found) == "#"
            spaced = is_directive and len(tokens) == 3 and found == "(" and text[match.start() - 1].isspace()
            tokens.append(Token(" (" if spaced else found, line, "" if is_directive else "\n".join(comment)))
            comment = comment if is_directive else []
        line += found.count("\n")
    if tokens:
        yield tokens


class Preprocessor:
    """Reads a header as a compiler that knows only this file's macros.

    Between prototypes it also reads the other branches of an `#if`, but for `#if 0`: no operator is lost to a build
    option.
    """

    def __init__(self, never_expanded: Collection[str]) -> None:
        self.doubts: list[Doubt] = []
        self.uncompiled_lines: set[int] = set()
        """The lines that were read in a branch that a compiler does not take."""
        self.exhausted_at: int | None = None
        """The line from which macros were too large to expand."""
        self._never_expanded = never_expanded
        self._macros: dict[str, _Macro] = {}
        self._compiler_macros: dict[str, _Macro] = {}
        self._blocks = [_Block()]
        self._in_prototype = False
        self._budget = _MOST_EXPANDED

    def tokens(self, text: str) -> list[Token]:
        done: list[Token] = []
        pending: list[Token] = []
        for line in _lines(text):
            if line[0].text == "#":
                done += self._expanded(pending, self._macros)
                pending = []
                self._directive([token.text for token in line[1:]] or [""], line[0].line)
            elif self._blocks[-1].is_read:
                pending += line
                for token in line:
                    if token.text in (BEGIN, END):
                        self._in_prototype = token.text == BEGIN
                    if not self._blocks[-1].is_compiled:
                        self.uncompiled_lines.add(token.line)
        return done + self._expanded(pending, self._macros)

    def _directive(self, words: list[str], line: int) -> None:
        kind, rest = words[0], words[1:]
        if kind in _OPENING:
            self._blocks.append(_Block(self._in_prototype))
        if kind in (*_OPENING, *_CONTINUING, "endif"):
            if len(self._blocks) > 1:
                self._macros |= self._blocks[-1].shadowed
                self._blocks[-1].shadowed = {}
                if kind == "endif":
                    self._blocks.pop()
                else:
                    self._enter_branch(kind, [word.strip() for word in rest], line)
        elif kind in ("define", "undef") and rest and self._blocks[-1].is_read and rest[0] not in self._never_expanded:
            self._define(rest[0], _macro(rest[1:]) if kind == "define" else None)

    def _define(self, name: str, macro: _Macro | None) -> None:
        block = self._blocks[-1]
        if not block.is_compiled and name in self._compiler_macros:
            block.shadowed[name] = self._compiler_macros[name]
        for macros in (self._macros, self._compiler_macros) if block.is_compiled else (self._macros,):
            if macro is None:
                macros.pop(name, None)
            else:
                macros[name] = macro

    def _enter_branch(self, kind: str, words: list[str], line: int) -> None:
        outer, block = self._blocks[-2:]
        if block.is_closed or not outer.is_read:
            block.is_read = block.is_compiled = False
            return
        is_taken = not block.was_taken and self._holds(kind, words, line)
        literal = "".join(word for word in words if word not in "()") if kind in ("if", "elif") else ""
        block.was_taken |= is_taken
        block.is_compiled = outer.is_compiled and is_taken
        block.is_read = is_taken if block.in_prototype else literal not in ("0", "false")
        block.is_closed = is_taken if block.in_prototype else literal in ("1", "true")

    def _holds(self, kind: str, words: list[str], line: int) -> bool:
        outer, block = self._blocks[-2:]
        macros = self._compiler_macros if outer.is_compiled else self._macros
        if kind == "else" or kind.endswith("def"):
            return kind == "else" or ("".join(words[:1]) in macros) != kind.endswith("ndef")
        tokens = [Token(word, line) for word in _with_defined_answered(words, macros)]
        expanded = [_SPELLED_OUT.get(token.text, token.text) for token in self._expanded(tokens, macros)]
        expanded = _with_defined_answered(expanded, macros)
        result = holds(["0" if is_name(word) else word for word in expanded])
        if block.in_prototype and result is None:
            self.doubts.append(Doubt(line, f"the condition of this #{kind} can't be worked out", is_fatal=True))
        elif block.in_prototype and (unknown := [word for word in expanded if is_name(word) and word != "false"]):
            text = f"this #{kind} takes {unknown[0]:.60} for 0, since this file does not define it"
            self.doubts.append(Doubt(line, text, is_fatal=False))
        return bool(result)

    def _expanded(
        self,
        tokens: Sequence[Token],
        macros: Mapping[str, _Macro],
        active: frozenset[str] = frozenset(),
        depth: int = 0,
    ) -> list[Token]:
        result, position = [], 0
        closing = _closing_parentheses(tokens) if macros else {}
        while position < len(tokens):
            token, position = tokens[position], position + 1
            macro = None if token.text in active else macros.get(token.text)
            if macro is None or (macro.parameters is not None and position not in closing):
                result.append(token)
                continue
            if self._budget < 0 or depth > _MOST_NESTED:
                self.exhausted_at = self.exhausted_at or token.line
                result.append(token)
                continue
            written: list[list[Token]] = []
            if macro.parameters is not None:
                end = closing[position]
                self._budget -= end - position
                written, position = _arguments(tokens[position + 1 : end]), end + 1
            expanded = [self._expanded(argument, macros, active, depth + 1) for argument in written]
            body = [token._replace(text=word) for word in self._substituted(macro, written, expanded)]
            if self._budget < 0:
                self.exhausted_at = self.exhausted_at or token.line
                result.append(token)
            else:
                result += self._expanded(body, macros, active | {token.text}, depth + 1)
        return result

    def _substituted(self, macro: _Macro, written: list[list[Token]], expanded: list[list[Token]]) -> list[str]:
        """A macro's body with its arguments: as `written` beside `##`, and else `expanded`. Stops at the budget."""
        pasted, plain = (_by_parameter(macro, arguments) for arguments in (written, expanded))
        words: list[str] = []
        self._budget -= len(macro.body) + len(pasted) + _CALL_SIZE
        for index, name in enumerate(macro.body):
            values = pasted if "##" in macro.body[max(index - 1, 0) : index + 2] else plain
            for word in values.get(name, [name]):
                if words[-1:] == ["##"] and len(words) > 1:
                    words[-2:] = [words[-2] + word]
                else:
                    words.append(word)
                self._budget -= (name in values) + len(words[-1]) // _WORD_SIZE
                if self._budget < 0:
                    return words
        return words


def _with_defined_answered(words: Sequence[str], macros: Collection[str]) -> list[str]:
    """Replace each `defined X` and `defined(X)` by 1 or 0."""
    result: list[str] = []
    for word in words:
        result.append(word)
        if result[-2:-1] == ["defined"] and is_name(word):
            result[-2:] = [str(int(word in macros))]
        elif result[-4:-2] == ["defined", "("] and word == ")":
            result[-4:] = [str(int(result[-2] in macros))]
    return result


def _macro(words: list[str]) -> _Macro:
    if words[:1] != ["("] or ")" not in words:
        return _Macro(None, [word.strip() for word in words])
    end = words.index(")")
    parameters = [word for word in words[:end] if is_name(word)]
    return _Macro([*parameters, "__VA_ARGS__"] if "." in words[:end] else parameters, words[end + 1 :])


def _closing_parentheses(tokens: Sequence[Token]) -> dict[int, int]:
    """For the position of each `(` that is closed, that of its `)`."""
    closing, opened = {}, []
    for position, token in enumerate(tokens):
        if token.text == "(":
            opened.append(position)
        elif token.text == ")" and opened:
            closing[opened.pop()] = position
    return closing


def _arguments(tokens: Sequence[Token]) -> list[list[Token]]:
    """Split what stands between a call's parentheses at its own commas."""
    arguments: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token.text == "(") - (token.text == ")")
        if token.text == "," and not depth:
            arguments.append([])
        else:
            arguments[-1].append(token)
    return arguments


def _by_parameter(macro: _Macro, arguments: list[list[Token]]) -> dict[str, list[str]]:
    parameters, texts = macro.parameters or [], [[token.text for token in argument] for argument in arguments]
    values = dict(zip(parameters, texts, strict=False))
    values["__VA_ARGS__"] = [word for argument in texts[len(parameters) - 1 :] for word in (",", *argument)][1:]
    return values
