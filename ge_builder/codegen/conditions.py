"""The integer expression of an `#if`, as C's preprocessor works it out."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence

_BITS = 64
_MOST_WORDS = 400
_INTEGER = re.compile(r"(0x[0-9a-f]{1,16}|0b[01]{1,64}|[0-9]{1,20})([ul]{0,3})")


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LEVELS: Sequence[dict[str, Callable[[int, int], int]]] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << min(b, _BITS), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - _quotient(a, b) * b},
)
"""From the loosest binding to the tightest."""
_BINARY = {word: (level, apply) for level, words in enumerate(_LEVELS) for word, apply in words.items()}
_UNARY: dict[str, Callable[[int], int]] = {"!": operator.not_, "~": operator.inv, "-": operator.neg, "+": operator.pos}


def holds(words: Sequence[str]) -> bool | None:
    """Whether a condition of numbers and operators is true, or None if it can't be worked out."""
    if len(words) > _MOST_WORDS:
        return None
    parser = _Parser(words)
    try:
        value = parser.choice(live=True)
    except (ValueError, IndexError, ZeroDivisionError, RecursionError):
        return None
    # Unsigned arithmetic differs from ours only once a value is negative.
    return None if parser.rest or (parser.saw_unsigned and parser.saw_negative) else bool(value)


class _Parser:
    """Evaluates as it reads. What `&&`, `||` or `?:` skips is not `live`, and may divide by zero."""

    def __init__(self, words: Sequence[str]) -> None:
        self.rest = list(reversed(words))
        self.saw_unsigned = self.saw_negative = False

    def choice(self, live: bool) -> int:
        condition = self._binary(0, live)
        if self.rest[-1:] != ["?"]:
            return condition
        self._expect("?")
        first = self.choice(live and bool(condition))
        self._expect(":")
        second = self.choice(live and not condition)
        return first if condition else second

    def _binary(self, loosest: int, live: bool) -> int:
        value = self._operand(live)
        while self.rest and self.rest[-1] in _BINARY and _BINARY[self.rest[-1]][0] >= loosest:
            level, apply = _BINARY[word := self.rest.pop()]
            skips = (word == "||" and value) or (word == "&&" and not value)
            other = self._binary(level + 1, live and not skips)
            value = self._checked(apply(value, other)) if live else 0
        return value

    def _operand(self, live: bool) -> int:
        word = self.rest.pop()
        if word in _UNARY:
            return self._checked(_UNARY[word](self._operand(live)))
        if word == "(":
            value = self.choice(live)
            self._expect(")")
            return value
        if re.fullmatch("'[ -~]'", word):
            return ord(word[1])
        if (number := _INTEGER.fullmatch(word.lower())) is None:
            raise ValueError(word)
        self.saw_unsigned |= "u" in number[2]
        return self._checked(int(number[1], 8 if number[1].isdecimal() and number[1].startswith("0") else 0))

    def _checked(self, value: int) -> int:
        if abs(value) >= 1 << (_BITS - 1):
            raise ValueError("overflow")
        self.saw_negative |= value < 0
        return int(value)

    def _expect(self, word: str) -> None:
        if self.rest.pop() != word:
            raise ValueError(word)
