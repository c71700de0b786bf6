"""`ge-builder check`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ge_builder._text import printable_lines
from ge_builder.cli._groups import read_groups

if TYPE_CHECKING:
    from ge_builder.analysis.cross_rank.files import FileSet
    from ge_builder.analysis.cross_rank.report import Report


@click.command()
@click.argument(
    "paths", nargs=-1, required=True, metavar="FILE_OR_DIR...", type=click.Path(exists=True, path_type=Path)
)
@click.option("--groups", metavar="JSON|FILE", help="The sub-groups, as in ge.exec.hcomGrouplist.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(paths: tuple[Path, ...], groups: str | None, as_json: bool) -> None:
    """Find where ranks' collectives disagree or would hang, from their graph files.

    Give one .air, ge_proto or ge_onnx file per rank, or folders of dumps. In a folder each graph name is checked by
    itself, with one stage per rank. The exit status is 1 if an error is found.
    """
    from ge_builder.analysis.cross_rank.checker import check_sets
    from ge_builder.analysis.cross_rank.files import select_files

    members = read_groups(groups, paths)
    selection = select_files(paths)
    results = list(zip(selection.sets, check_sets(selection.sets, members), strict=True))
    ok = all(report.ok for _, report in results)
    if as_json:
        graphs = [{"graph": files.name, "files": _paths(files), **report.to_dict()} for files, report in results]
        click.echo(json.dumps({"ok": ok, "graphs": graphs, "skipped": selection.unreadable}, indent=2))
    else:
        for reason in selection.unreadable:
            click.echo(f"skipped: {printable_lines(reason)}")
        click.echo("\n\n".join(printable_lines(_describe(files, report)) for files, report in results))
    if not ok:
        raise SystemExit(1)


def _paths(files: FileSet) -> list[str | None]:
    return [click.format_filename(file.path) if file else None for file in files.files]


def _describe(files: FileSet, report: Report) -> str:
    used = [f"  rank {rank}: {path}" for rank, path in enumerate(_paths(files)) if path]
    return "\n".join([f'graph "{files.name}"', *used, str(report)])
