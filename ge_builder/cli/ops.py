"""`ge-builder ops`."""

from __future__ import annotations

import difflib
import textwrap

import click

from ge_builder.codegen.manual import description_of, page_of
from ge_builder.ops.registry import operators


@click.command()
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the built-in operators, or show NAME's REG_OP prototype, Python signature and limits."""
    if name is None:
        width = max(map(len, operators()))
        for op_type, op in operators().items():
            summary = textwrap.shorten(description_of(op).partition("\n\n")[0], 70, placeholder=" ...")
            click.echo(f"{op_type:{width}}  {op.family:17}  {summary}")
    elif name in operators():
        click.echo(page_of(operators()[name]))
    else:
        similar = _similar(name)
        hint = f"did you mean {' or '.join(similar)}?" if similar else "`ge-builder ops` lists them."
        raise click.ClickException(
            f"no built-in operator is named {name!r}; {hint} `ge-builder gen` adds CANN's others."
        )


def _similar(name: str) -> list[str]:
    wanted = name.replace("_", "").lower()
    by_lower = {op_type.lower(): op_type for op_type in operators()}
    if wanted in by_lower:
        return [by_lower[wanted]]
    containing = sorted((other for other in by_lower if len(wanted) > 2 and wanted in other), key=len)
    return [by_lower[other] for other in dict.fromkeys([*containing, *difflib.get_close_matches(wanted, by_lower)])][:3]
