"""What users read about the built-in operators: docstrings, `ge-builder ops` and the operator table."""

from __future__ import annotations

import inspect
import itertools
import re
import textwrap
from collections.abc import Iterable

from ge_builder.codegen.functions import header_source
from ge_builder.codegen.regop import declaration_of
from ge_builder.codegen.signature import FunctionSpec
from ge_builder.ops.base import Op
from ge_builder.ops.registry import operators

_TABLE_HEAD = """\
# Operators

These {count} operators are built in, each with a shape rule and a function in `ge_builder.es.all`, except the few that
the builder makes itself. They were computed and tested on the CPU; none has run on a board. `ge-builder ops NAME`
prints an operator's prototype, Python signature and limits. For CANN's others, see [More operators](more-operators.md).

What is *refused* builds, dumps and saves, and raises `UnsupportedError` by name when it is run on the CPU. Breaking a
limit of the boards, or a prototype's list of dtypes, gives a `PortabilityWarning`.

This page is generated from the operators' declarations by `python -m ge_builder.codegen.builtin`.
"""


def signature_of(op: type[Op]) -> FunctionSpec:
    return FunctionSpec(op.proto, op.same_count)


def description_of(op: type[Op]) -> str:
    return inspect.cleandoc(op.__doc__ or "")


def limits_of(op: type[Op]) -> list[str]:
    """A sentence for each limit and each refusal."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in op.refuses.items():
        by_reason.setdefault(reason, []).append(f"`{name}`")
    refusals = (
        f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} refused on the CPU: {reason}."
        for reason, names in by_reason.items()
    )
    mixed = ["Operands of two dtypes promote as in Add (a guess), with a warning."] if op.one_dtype else []
    ranks = [f"Warns of more than {op.most_axes} axes."] if op.most_axes else []
    return [*op.notes, *mixed, *ranks, *refusals]


def _bullets(sentences: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(text, 112, initial_indent="- ", subsequent_indent="  ") for text in sentences)


def docstring_of(op: type[Op]) -> str:
    return f"{description_of(op)}\n\n{_bullets(limits_of(op))}".strip()


def page_of(op: type[Op]) -> str:
    """All there is to say about one operator, for a terminal."""
    signature = signature_of(op)
    python = header_source(signature).removesuffix(":").replace("_Ints", "Sequence[int]")
    python = re.sub(r"_Derived\((.*?)\)", r"\1", python.replace("_Sequence", "Sequence"))
    if len(signature.fields) > 1:
        python += f"\n# {signature.returns} has the fields {', '.join(field.name for field in signature.fields)}"
    choices = [f"`{name}` is one of {', '.join(map(repr, valid))}." for name, valid in op.choices.items()]
    sections = {
        f"{op.proto.name} ({op.family})": description_of(op),
        "Prototype": declaration_of(op.proto),
        "Python": python if op.has_function else "It has no function: GraphBuilder makes this node.",
        "Limits": _bullets([*choices, *limits_of(op)]) or "None beyond the prototype.",
    }
    return "\n\n".join(f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items())


def _cell(text: str) -> str:
    text = " ".join(text.split()).replace("|", "\\|").replace("](", "] (")
    spans = text.split("`")
    for mark in "*<[":  # formulas stand outside code spans, where these would be markup
        spans[::2] = [span.replace(mark, f"\\{mark}") for span in spans[::2]]
    return "`".join(spans)


def operator_table() -> str:
    lines = [_TABLE_HEAD.format(count=len(operators()))]
    for family, ops in itertools.groupby(operators().values(), lambda op: op.family):
        lines += [f"## {family}", "", "| Operator | Computes | Limits and refusals |", "|---|---|---|"]
        for op in ops:
            limits = "<br>".join(map(_cell, limits_of(op)))
            lines.append(f"| `{op.proto.name}` | {_cell(description_of(op))} | {limits} |")
        lines.append("")
    return "\n".join(lines)
