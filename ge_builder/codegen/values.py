"""The C++ expressions in a prototype: a port's types and an attribute's default."""

from __future__ import annotations

import ast
import codecs
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ge_builder.codegen.tokens import is_name
from ge_builder.ir import AttrType, DataType, Format
from ge_builder.ops.declare import NAMED_SETS
from ge_builder.ops.inference.attrs import BAD_VALUE, CONVERTERS

_DTYPES = {
    **DataType.__members__,
    "DT_FP32": DataType.DT_FLOAT,
    "DT_FLOAT32": DataType.DT_FLOAT,
    "DT_BFLOAT16": DataType.DT_BF16,
    "DT_FLOAT64": DataType.DT_DOUBLE,
    "DT_FLOAT8_E4M3": DataType.DT_FLOAT8_E4M3FN,
}
_AROUND_TYPES = {"ge", "DataType", "TensorType", "ListTensorType", "Promote", "::", ",", "(", ")", "{", "}"}
_CONSTANTS: dict[str, Any] = {
    **_DTYPES,
    **Format.__members__,
    **dict.fromkeys(("true", "True"), True),
    **dict.fromkeys(("false", "False"), False),
    **dict.fromkeys(("INT_MAX", "INT32_MAX"), 2**31 - 1),
    **dict.fromkeys(("INT_MIN", "INT32_MIN"), -(2**31)),
    **dict.fromkeys(("INT64_MAX", "LLONG_MAX", "LONG_MAX"), 2**63 - 1),
    **dict.fromkeys(("INT64_MIN", "LLONG_MIN", "LONG_MIN"), -(2**63)),
    "FLT_MAX": 3.4028234663852886e38,
    "FLT_MIN": 2.0**-126,
    "FLT_EPSILON": 2.0**-23,
    "INFINITY": float("inf"),
    "UNKNOWN_DIM": -1,
    "UNKNOWN_SHAPE": [-1],
    "UNKNOWN_RANK": [-2],
}
_ELEMENTS = {kind: AttrType[kind.name.removeprefix("List")] for kind in AttrType if kind.name.startswith("List")}
_SCALARS: dict[AttrType, Callable[..., Any]] = {
    AttrType.Int: int,
    AttrType.Float: float,
    AttrType.Bool: bool,
    AttrType.String: str,
    AttrType.Type: lambda number=0: DataType(number),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b) if isinstance(a, int) and isinstance(b, int) else a / b,
    ast.LShift: lambda a, b: a << min(b, 64),
}
_MOST_WORDS = 2000


def read_dtypes(words: Sequence[str], symbols: Mapping[str, Sequence[str]]) -> frozenset[DataType] | None:
    """The dtypes that `words` name, whatever brackets stand around them; None if any word is not understood."""
    found: set[DataType] = set()
    pending, followed = list(words), set()
    while pending:
        if (word := pending.pop()) in _DTYPES:
            found.add(_DTYPES[word])
        elif word in NAMED_SETS:
            found |= NAMED_SETS[word]
        elif (symbol := word.strip('"')) in symbols:
            if symbol not in followed:
                followed.add(symbol)
                pending += symbols[symbol]
        elif word not in _AROUND_TYPES:
            return None
    return frozenset(found) or None


def read_default(kind: AttrType, words: Sequence[str]) -> Any:
    """The value that C++ would give the attribute, or None if it can't be worked out."""
    if len(words) > _MOST_WORDS:
        return None
    try:
        literals: dict[str, Any] = {}
        value = _converted(kind, _evaluated(ast.parse(_as_python(words, literals), mode="eval").body, literals))
        CONVERTERS[kind](value)
    except (*BAD_VALUE, SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None
    return value


def _as_python(words: Sequence[str], literals: dict[str, Any]) -> str:
    """A C++ expression as Python, with a key of `literals` for each value, so that no header text is parsed."""
    parts: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if "::" in (word, following):
            continue
        if word in ("{", "}", "(", ")", ",", "+", "-", "*", "/", "<<"):
            parts.append({"{": "[", "}": "]"}.get(word, word))
        elif word.startswith('"') and parts and isinstance(literals.get(parts[-1]), str):
            literals[parts[-1]] += _literal(word)
        else:
            parts.append(f"v{len(literals)}")
            literals[parts[-1]] = _literal(word)
    return " ".join(parts)


def _literal(word: str) -> Any:
    if len(word) > 1 and word[0] == word[-1] == '"':
        escape = r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}|[abfnrtv0\\'"])"""
        text = re.sub(escape, lambda match: codecs.decode(match[0], "unicode_escape"), word[1:-1].replace("\\\n", ""))
        return text.encode().decode()  # raises for half a surrogate pair
    if is_name(word):
        return _CONSTANTS[word]
    if integer := re.fullmatch(r"(0x[0-9a-f]+|0b[01]+|[0-9]+)[ul]*", word.lower()):
        digits = integer[1]
        return int(digits, 8 if digits.isdecimal() and digits.startswith("0") else 0)
    return float(word.rstrip("fFlL"))


def _evaluated(node: ast.expr, literals: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return literals[node.id]
    if isinstance(node, ast.List):
        return [_evaluated(item, literals) for item in node.elts]
    if isinstance(node, ast.Tuple) and len(node.elts) == 1:  # a trailing comma
        return _evaluated(node.elts[0], literals)
    if isinstance(node, ast.UnaryOp | ast.BinOp):
        sides = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
        numbers = [_evaluated(side, literals) for side in sides]
        if all(isinstance(number, int | float) for number in numbers):
            return _OPERATORS[type(node.op)](*numbers)
    raise ValueError


def _converted(kind: AttrType, value: Any) -> Any:
    if kind in _ELEMENTS:
        if isinstance(value, list):
            return [_converted(_ELEMENTS[kind], item) for item in value]
        if value == 0:  # a vector's constructor takes a bare number as its length
            return []
        raise ValueError
    if isinstance(value, list) and len(value) < 2:
        return _converted(kind, value[0]) if value else _SCALARS[kind]()
    if isinstance(value, list) or isinstance(value, str) != (kind is AttrType.String):
        raise ValueError
    return _SCALARS[kind](value)
