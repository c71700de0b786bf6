"""`ge-builder gen`."""

from __future__ import annotations

import keyword
import sys
from pathlib import Path

import click

from ge_builder.codegen.headers import SUFFIXES, read_headers
from ge_builder.codegen.package import NOT_GENERATED, package_files, write_package

_MOST_NOTES = 20


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="HEADER_OR_DIR...", type=click.Path(True, path_type=Path))
@click.option("-o", "--output", required=True, metavar="DIR", type=click.Path(path_type=Path), help="The package.")
@click.option("-v", "--verbose", is_flag=True, help=f"Show every note, not only the first {_MOST_NOTES}.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if any prototype can't be read.")
def command(sources: tuple[Path, ...], output: Path, verbose: bool, strict: bool) -> None:
    """Write a typed Python package with a function for each REG_OP prototype in CANN's headers.

    A prototype that can't be read is reported, and the rest go on. Of several declarations the first counts. A DIR
    named es_NAME, with its parent on PYTHONPATH, is also ge.es.NAME.
    """
    catalogue = read_headers(sources)
    shown = catalogue.notes if verbose else catalogue.notes[:_MOST_NOTES]
    for note in shown:
        click.echo(f"note: {note}", err=True)
    if len(shown) < len(catalogue.notes):
        click.echo(f"note: and {len(catalogue.notes) - len(shown)} more; -v shows them", err=True)
    for error in catalogue.errors:
        click.echo(f"warning: {error}", err=True)
    if skipped := sorted(catalogue.declarations.keys() & NOT_GENERATED):
        click.echo(f"note: as in GE, these get no function: {', '.join(skipped)}", err=True)
    count = len(catalogue.declarations) - len(skipped)
    if not count:
        found = f"{catalogue.headers} read" if catalogue.headers else f"no file that ends in {', '.join(SUFFIXES)}"
        raise click.ClickException(f"no usable REG_OP prototype in {', '.join(map(str, sources))} ({found})")
    write_package(output, package_files(catalogue.declarations))
    if not (name := output.resolve().name).isidentifier() or keyword.iskeyword(name):
        click.echo(f"note: an import statement can't name {name!r}; rename the folder", err=True)
    left_out = f"; {len(catalogue.errors)} could not be read" if catalogue.errors else ""
    click.echo(f"Wrote {count} operators from {catalogue.headers} headers to {output}{left_out}")
    if strict and catalogue.errors:
        sys.exit(1)
