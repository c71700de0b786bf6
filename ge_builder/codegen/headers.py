"""Read the REG_OP prototypes of CANN's headers."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ge_builder.codegen.tokens import BEGIN, END, Preprocessor, Token, decode, is_name
from ge_builder.codegen.values import read_default, read_dtypes
from ge_builder.ir import Attr, AttrType, Kind, Port, Proto, Subgraph

SUFFIXES = (".h", ".hh", ".hpp", ".inc")
_INPUTS = {"INPUT": Kind.REQUIRED, "OPTIONAL_INPUT": Kind.OPTIONAL, "DYNAMIC_INPUT": Kind.DYNAMIC}
_OUTPUTS = {"OUTPUT": Kind.REQUIRED, "DYNAMIC_OUTPUT": Kind.DYNAMIC}
_KEYWORDS = {BEGIN, END, *_INPUTS, *_OUTPUTS, "ATTR", "REQUIRED_ATTR", "DATATYPE", "GRAPH", "DYNAMIC_GRAPH"}
_MOST_CLAUSES = 2000
_TOO_LARGE = "macros are nested too deep or grow too large here, and were left as they stand"
_ATTR_TYPES = {kind.name.lower(): kind for kind in AttrType}


class Remark(NamedTuple):
    path: Path
    line: int
    text: str

    def __str__(self) -> str:
        return "".join(c if c.isprintable() else "?" for c in f"{self.path}:{self.line}: {self.text}")


class Declaration(NamedTuple):
    proto: Proto
    doc: str
    path: Path
    line: int


@dataclass
class Catalogue:
    """What a set of headers declares. Of an operator's declarations, the first that can be read counts."""

    declarations: dict[str, Declaration] = field(default_factory=dict)
    errors: list[Remark] = field(default_factory=list)
    """Each is about a prototype, or a file, that was left out."""
    notes: list[Remark] = field(default_factory=list)
    headers: int = 0

    def add(self, new: Declaration) -> None:
        first = self.declarations.setdefault(new.proto.name, new)
        if _parts(first.proto) != _parts(new.proto):
            text = f"{new.proto.name} differs from its first declaration, {first.path}:{first.line}, which is used"
            self.notes.append(Remark(new.path, new.line, text))


def _parts(proto: Proto) -> tuple[object, ...]:
    return proto.inputs, proto.outputs, proto.attrs, proto.subgraphs


class _Clause(NamedTuple):
    keyword: str
    words: list[str]
    """All that follows the keyword, parentheses included."""
    line: int


class _Unreadable(Exception):
    def __init__(self, line: int, text: str) -> None:
        self.line, self.text = line, text


def read_headers(sources: Iterable[Path]) -> Catalogue:
    """Read files, and the headers under folders, in the order given."""
    catalogue = Catalogue()
    seen: set[str] = set()
    for path in (path for source in sources for path in _files(source, seen, catalogue)):
        try:
            text = decode(path.read_bytes())
        except OSError as error:
            catalogue.errors.append(Remark(path, 1, f"the file can't be read: {error.strerror}"))
            continue
        catalogue.headers += 1
        if BEGIN in text:
            _read(path, text, catalogue)
    return catalogue


def _files(path: Path, seen: set[str], catalogue: Catalogue) -> Iterator[Path]:
    if (real := os.path.realpath(path)) in seen:  # an installed CANN is full of links
        return
    seen.add(real)
    if not os.path.isdir(path):
        yield path
        return
    try:
        entries = sorted(path.iterdir())
    except OSError as error:
        catalogue.errors.append(Remark(path, 1, f"the folder can't be read: {error.strerror}"))
        return
    for entry in entries:
        if os.path.isdir(entry) or (entry.suffix.lower() in SUFFIXES and os.path.isfile(entry)):
            yield from _files(entry, seen, catalogue)


def _read(path: Path, text: str, catalogue: Catalogue) -> None:
    """A file's prototypes. Of two for one operator, that in a branch which a compiler takes counts first."""
    preprocessor = Preprocessor(_KEYWORDS)
    tokens = preprocessor.tokens(text)
    if preprocessor.exhausted_at is not None:
        catalogue.notes.append(Remark(path, preprocessor.exhausted_at, _TOO_LARGE))
    doubt_lines = [doubt.line for doubt in preprocessor.doubts]
    starts = [position for position, token in enumerate(tokens) if token.text == BEGIN]
    by_name: dict[str, list[Declaration]] = {}
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        head, *clauses = _clauses(tokens[start:end])
        name = "".join(head.words[1:2])
        reader = _Reader()
        try:
            if head.words != ["(", name, ")"] or not is_name(name):
                raise _Unreadable(head.line, f"{BEGIN}(Name) must be followed by clauses that start with a dot")
            first, last = (bisect.bisect(doubt_lines, line) for line in (head.line, tokens[end - 1].line))
            for doubt in preprocessor.doubts[first:last]:
                if doubt.is_fatal:
                    raise _Unreadable(doubt.line, doubt.text)
                reader.notes.append((doubt.line, doubt.text))
            proto = reader.prototype(name, head.line, clauses)
        except _Unreadable as error:
            subject = name if is_name(name) else "a prototype"
            start_line = "" if error.line == head.line else f" (from {path.name}:{head.line})"
            catalogue.errors.append(Remark(path, error.line, f"{subject}{start_line} is left out: {error.text}"))
            continue
        catalogue.notes += [Remark(path, line, f"{name}: {text}") for line, text in reader.notes]
        by_name.setdefault(name, []).append(Declaration(proto, _prose(tokens[start].comment), path, head.line))
    for declarations in by_name.values():
        for declaration in sorted(declarations, key=lambda found: found.line in preprocessor.uncompiled_lines):
            catalogue.add(declaration)


def _clauses(tokens: Sequence[Token]) -> list[_Clause]:
    """Cut at each `.NAME(`, not at matching brackets: those in a port's types often don't match.

    A name that is not a keyword starts a clause only after a closed one, since a dot among types is a slip.
    """
    clauses = [_Clause(BEGIN, [], tokens[0].line)]
    depth = 0
    for token, following in zip(tokens[1:], [*(token.text for token in tokens[2:]), ""], strict=False):
        words = clauses[-1].words
        dotted = words[-1:] == ["."]
        is_unknown_clause = dotted and words[-2:-1] == [")"] and depth <= 0
        if following == "(" and is_name(token.text) and (is_unknown_clause or token.text in _KEYWORDS):
            del words[len(words) - dotted :]
            clauses.append(_Clause(token.text, [], token.line))
            depth = 0
        else:
            depth += (token.text == "(") - (token.text == ")")
            words.append(token.text)
            if clauses[-1].keyword == END and token.text == ")":
                break
    return clauses


class _Reader:
    """Reads one prototype."""

    def __init__(self) -> None:
        self.notes: list[tuple[int, str]] = []
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self._attrs: dict[str, Attr] = {}
        self._subgraphs: dict[str, Subgraph] = {}
        self._symbols: dict[str, list[str]] = {}

    def prototype(self, name: str, line: int, clauses: Sequence[_Clause]) -> Proto:
        if not clauses or clauses[-1].keyword != END:
            raise _Unreadable(line, f"it does not end with .{END}({name})")
        if len(clauses) > _MOST_CLAUSES:
            raise _Unreadable(line, f"it has more than {_MOST_CLAUSES} clauses")
        if clauses[-1].words != ["(", name, ")"]:
            self.notes.append((clauses[-1].line, f"its {END} names another operator"))
        for clause in sorted(clauses[:-1], key=lambda clause: clause.keyword != "DATATYPE"):
            self._add(clause, *self._arguments(clause))
        parts = (self._inputs, self._outputs, self._attrs, self._subgraphs)
        inputs, outputs, attrs, subgraphs = (list(part.values()) for part in parts)
        return Proto(inputs, outputs, attrs, subgraphs, name)  # type: ignore[arg-type]

    def _arguments(self, clause: _Clause) -> tuple[str, list[str]]:
        """The name that the clause declares, and the words after its comma."""
        if clause.keyword not in _KEYWORDS:
            raise _Unreadable(clause.line, f".{clause.keyword} is not a clause of {BEGIN}")
        words = clause.words[1:-1] if clause.words[-1] == ")" else clause.words[1:]
        name = "".join(words[:1]).strip('"')
        if not is_name(name) or words[1:2] not in ([], [","]):
            raise _Unreadable(clause.line, f".{clause.keyword} must start with a name and a comma")
        if clause.words.count("(") != clause.words.count(")"):
            self.notes.append((clause.line, f"the parentheses of {name} don't match"))
        return name, words[2:]

    def _add(self, clause: _Clause, name: str, words: list[str]) -> None:
        if clause.keyword == "DATATYPE":
            self._symbols[name] = list(dict.fromkeys(words))
        elif clause.keyword in ("GRAPH", "DYNAMIC_GRAPH"):
            self._subgraphs[name] = Subgraph(name, clause.keyword == "DYNAMIC_GRAPH")
        elif clause.keyword in _INPUTS:
            self._add_port(self._inputs, name, _INPUTS[clause.keyword], words, clause.line)
        elif clause.keyword in _OUTPUTS:
            self._add_port(self._outputs, name, _OUTPUTS[clause.keyword], words, clause.line)
        else:
            attr = self._attr(clause, name, words)
            if name in self._attrs:
                self.notes.append((clause.line, f"the attribute {name} is declared twice; a required one counts first"))
            if name not in self._attrs or (attr.required and not self._attrs[name].required):
                self._attrs[name] = attr

    def _add_port(self, ports: dict[str, Port], name: str, kind: Kind, words: list[str], line: int) -> None:
        dtypes = read_dtypes(words, self._symbols)
        is_free_symbol = len(words) == 1 and words[0].startswith('"') and words[0].strip('"') not in self._symbols
        if dtypes is None and not is_free_symbol:
            self.notes.append((line, f"the types of {name} can't be read, so it takes any"))
        if name in ports:
            unused = next(f"{name}_{k}" for k in range(1, len(ports) + 1) if f"{name}_{k}" not in ports)
            self.notes.append((line, f"the port {name} is declared twice; this one is named {unused}"))
            name = unused
        ports[name] = Port(name, dtypes, kind)

    def _attr(self, clause: _Clause, name: str, words: list[str]) -> Attr:
        comma = words.index(",") if "," in words else len(words)
        spelling, default = "".join(words[:comma]).removeprefix("ge::"), words[comma + 1 :]
        kind = _ATTR_TYPES.get(spelling.lower())
        if kind is None:
            raise _Unreadable(clause.line, f"the attribute {name} has the unknown type {spelling!r:.60}")
        if clause.keyword == "REQUIRED_ATTR":
            return Attr(name, kind)
        if kind is AttrType.Tensor:
            if set(default) - {"ge", "::", "Tensor", "(", ")", "{", "}"}:
                raise _Unreadable(clause.line, f"the attribute {name} defaults to a Tensor that is not empty")
            return Attr(name, kind)
        value = read_default(kind, default)
        if value is None:
            self.notes.append((clause.line, f"{name} has no default that can be read, so it is required"))
        return Attr(name, kind, value)


def _prose(comment: str) -> str:
    """A documentation comment without its stars and Doxygen's marks."""
    lines = []
    for line in comment.removesuffix("*/").split("\n"):
        line = re.sub(r"^\s*(/\*+!?|//+!?|\*+)", "", line).strip().removesuffix("\\n")
        lines.append(re.sub(r"^@(brief|par)\b\s*", "", re.sub(r"^@li\b\s*", "- ", line)).strip())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
