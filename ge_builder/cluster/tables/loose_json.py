"""JSON as people type it. Each slip is mended in place, so that line numbers hold, and reported."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from ge_builder._text import first_few
from ge_builder.cluster.tables.findings import Findings, quote
from ge_builder.cluster.text import INVISIBLE, Text

MAX_DEPTH = 32
_DECISIVE_KEYS = {
    *("rank_id", "server_id", "device_id", "device_ip"),
    *("server_list", "rank_list", "group_list", "instance_list", "device", "devices"),
}

# Every alternative matches even when it is never closed, which keeps a scan linear on any input.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_SLIPS = re.compile(
    rf"""{_STRING}
    |(?P<comment>//[^\n]*|\#[^\n]*|/\*(?s:.*?)(?:\*/|\Z))
    |(?P<quotes>'[^'\n]*+'?|[“”][^“”"\n]*+[“”"]?)
    |(?P<space>[\xa0\u2000-\u200a\u202f\u3000\f{INVISIBLE}]+)
    |(?P<fence>```\w*)
    |(?P<constant>NaN|-?Infinity)
    |(?P<punctuation>[，：])""",
    re.VERBOSE,
)
_TRAILING_COMMAS = re.compile(rf"{_STRING}|(?P<comma>,(?=\s*+[\]}}]))")
_ADVICE = {
    "comment": ("JSON has no comments", "remove them"),
    "quotes": ("JSON strings take straight double quotes", 'write "..."'),
    "space": ("a non-breaking, wide or invisible space is not JSON", "use plain spaces"),
    "punctuation": ("a full-width comma or colon is not JSON", "use the ASCII one"),
    "fence": ("a Markdown code fence is not JSON", "remove it"),
    "constant": ("JSON has no NaN or Infinity", "write a real value"),
    "comma": ("JSON allows no trailing comma", "remove it"),
}


def parse(text: Text, findings: Findings) -> Any:
    """The document, or None after an unreadable finding."""
    if text.encoding not in ("utf-8", "utf-8-sig"):  # HCCL's JSON library skips a byte-order mark
        findings.refuse("file", f"the encoding is {text.encoding.upper()}, and HCCL reads only UTF-8", "save it so")
    if not text.content.strip():
        findings.give_up("file", "the file is empty", "make a table with `ge-builder rank-table generate`")
        return None
    try:
        try:
            document = _load(text.content, findings)
        except ValueError:
            document = _load(_mend(_TRAILING_COMMAS, _mend(_SLIPS, text.content, findings), findings), findings)
        _limit_depth(document)
    except json.JSONDecodeError as error:
        cut_short = not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated")
        fix = "the file seems cut short: copy or generate it again" if cut_short else "mend the syntax there"
        findings.give_up(f"line {error.lineno}, column {error.colno}", f"not JSON ({error.msg})", fix)
    except RecursionError:
        findings.give_up("file", f"nested deeper than the limit of {MAX_DEPTH} levels", "check that it is a rank table")
    except ValueError:
        findings.give_up("file", "a number is too large to read", "shorten it")
    else:
        if isinstance(document, dict):
            return document
        findings.give_up("line 1", "a rank table is a JSON object, and this is not", "check that it is the right file")
    return None


def _load(content: str, findings: Findings) -> Any:
    repeated = Findings()

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if value != result[key]:
                    problem = f"stands twice in one object, as {quote(value)} and {quote(result[key])}"
                    report = repeated.give_up if key in _DECISIVE_KEYS else repeated.warn
                    report(f"key {quote(key)}", problem, "keep one")
        return result

    document = json.loads(content, object_pairs_hook=make_object, parse_float=_finite, parse_constant=_finite)
    findings += repeated
    return document


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _mend(pattern: re.Pattern[str], content: str, findings: Findings) -> str:
    lines: dict[str, dict[int, None]] = {}
    line, position = 1, 0

    def replace(match: re.Match[str]) -> str:
        nonlocal line, position
        kind, found = match.lastgroup, match.group()
        if kind is None:
            return found
        line += content.count("\n", position, match.start())
        position = match.start()
        lines.setdefault(kind, {})[line] = None
        if kind == "quotes":
            return json.dumps(found[1:].rstrip("'\"“”"), ensure_ascii=False)
        if kind == "constant":
            return "null"
        if kind == "punctuation":
            return "," if found == "，" else ":"
        return "\n".join(" " * len(part) for part in found.split("\n"))

    mended = pattern.sub(replace, content)
    for kind, numbers in lines.items():
        first, *others = numbers
        also = first_few(others, 20, counted=True)
        findings.refuse(f"line {first}" + (f" (also {also})" if others else ""), *_ADVICE[kind])
    return mended


def _limit_depth(document: Any) -> None:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise RecursionError
