"""Why a model can't be converted."""

from __future__ import annotations

from collections import defaultdict

from ge_builder.error import FormatError

_MOST_REASONS = 3
_MOST_CHARACTERS = 300


class Refusal(Exception):
    """An operator, an attribute's value or a type that GE's operators can't express."""


class Unknown(Refusal):
    """A converter needs a rank, a size or elements that only a run tells."""


def damaged(cause: str) -> FormatError:
    return FormatError(f"it is standard ONNX, but damaged: {cause}")


def quoted(name: str | bytes) -> str:
    return f'"{printable(name)}"'


def printable(text: str | bytes) -> str:
    """A file's text, cut short and with no control characters. protobuf gives bytes where it is not UTF-8."""
    text = (text.decode(errors="replace") if isinstance(text, bytes) else text)[:_MOST_CHARACTERS]
    return "".join(letter if letter.isprintable() else "?" for letter in text)


class Problems:
    """Everything that was refused, so that one error can list it."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))

    def add(self, subject: str, reason: str, place: str = "") -> None:
        self._places[printable(subject)][printable(reason.partition("\n")[0])][place] = None

    def raise_any(self) -> None:
        if not self._places:
            return
        lines = ["it is standard ONNX, and these parts of it can't be converted to GE's operators:"]
        for subject, reasons in self._places.items():
            for reason, places in list(reasons.items())[:_MOST_REASONS]:
                first, more = next(iter(places)), f" and {len(places) - 1} more" * (len(places) > 1)
                lines.append(f"  {subject}: {reason}" + f" (node {quoted(first)}{more})" * bool(first))
        raise FormatError("\n".join([*lines, "Export the model without them, or run it with ONNX Runtime."]))
