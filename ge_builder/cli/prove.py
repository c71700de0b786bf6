"""`ge-builder prove`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from ge_builder._text import printable_lines
from ge_builder.cli._proving import proof_options, prove_files

_EXISTING = click.Path(exists=True, path_type=Path)
_STATUS = {"proved": 0, "refuted": 1, "undecided": 3}


@click.command()
@click.argument("one_rank", metavar="ONE_RANK_FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("paths", nargs=-1, required=True, metavar="RANK_FILES_OR_FOLDER...", type=_EXISTING)
@proof_options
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
    proof, _ = prove_files(one_rank, paths, groups, sharded, inputs)
    click.echo(json.dumps(proof.to_dict(), indent=2) if as_json else printable_lines(str(proof)))
    raise SystemExit(_STATUS[proof.verdict])
