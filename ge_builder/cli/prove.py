"""`ge-builder prove`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ge_builder._text import printable_lines
from ge_builder.cli._groups import read_groups
from ge_builder.error import InvalidValueError

if TYPE_CHECKING:
    from ge_builder.ir import Graph

_EXISTING = click.Path(exists=True, path_type=Path)
_STATUS = {"proved": 0, "refuted": 1, "undecided": 3}


def _axes(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[int, int]:
    try:
        return {int(index): int(axis) for index, axis in (text.replace("=", ":").split(":") for text in given)}
    except ValueError:
        raise click.BadParameter("write INDEX:AXIS, such as 0:-1") from None


@click.command()
@click.argument("one_rank", metavar="ONE_RANK_FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("paths", nargs=-1, required=True, metavar="RANK_FILES_OR_FOLDER...", type=_EXISTING)
@click.option("--groups", metavar="JSON|FILE", help="The sub-groups. By default a folder's groups.json, if it has one.")
@click.option(
    "--sharded", metavar="INDEX:AXIS", multiple=True, callback=_axes, help="An output that ranks hold in parts."
)
@click.option(
    "--input",
    "inputs",
    metavar="INDEX:AXIS",
    multiple=True,
    callback=_axes,
    help="An input that is split along a size that varies.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    one_rank: Path,
    paths: tuple[Path, ...],
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
    as_json: bool,
) -> None:
    """Prove that the ranks' graphs compute what the one-rank graph does, or name the first wrong node.

    The exit status is 0 if it is proved, 1 if it is refuted and 3 if it stays undecided.
    """
    import ge_builder
    from ge_builder.analysis.proof.prover import prove_graphs

    reference = ge_builder.load(one_rank)._graph
    if groups is None and (beside := paths[0] / "groups.json").is_file():
        groups = str(beside)
    proof = prove_graphs(reference, _ranks(one_rank, reference.name, paths), read_groups(groups), sharded, inputs)
    click.echo(json.dumps(proof.to_dict(), indent=2) if as_json else printable_lines(str(proof)))
    raise SystemExit(_STATUS[proof.verdict])


def _ranks(one_rank: Path, name: str, paths: tuple[Path, ...]) -> list[Graph]:
    from ge_builder.analysis.cross_rank.files import select_files

    sets = select_files(paths, leave_out=one_rank).sets
    named = sets if len(sets) == 1 else [found for found in sets if found.name == name]
    if len(named) != 1:
        names = ", ".join(f'"{found.name}"' for found in sets)
        raise InvalidValueError(
            f'the ranks have several graphs ({names}), and not just one called "{name}"; give its files'
        )
    if missing := [str(rank) for rank, file in enumerate(named[0].files) if file is None]:
        raise InvalidValueError(f'no file of graph "{named[0].name}" was found for rank {", ".join(missing)}')
    return [file.graph for file in named[0].files if file]
