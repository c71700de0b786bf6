"""`ge-builder prove`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from ge_builder._text import printable_lines
from ge_builder.cli._importing import is_transformers_model
from ge_builder.cli._proving import proof_options, prove_files, prove_imported, timeout_option

_EXISTING = click.Path(exists=True, path_type=Path)
_STATUS = {"proved": 0, "refuted": 1, "undecided": 3}


@click.command()
@click.argument("one_rank", metavar="ONE_RANK_FILE_OR_MODEL")
@click.argument("paths", nargs=-1, required=True, metavar="RANK_FILES_OR_FOLDER...", type=_EXISTING)
@proof_options
@timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    one_rank: str,
    paths: tuple[Path, ...],
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
    timeout: float,
    as_json: bool,
) -> None:
    """Prove that the ranks' graphs compute what the one-rank graph does, or name the first wrong node.

    The first argument is a graph file, an ONNX file, or a transformers folder or name. The exit status is 0 if it is
    proved, 1 if it is refuted and 3 if it stays undecided.
    """
    if not is_transformers_model(one_rank):
        proof, _ = prove_files(_EXISTING(one_rank), paths, groups, sharded, inputs, timeout)
        click.echo(json.dumps(proof.to_dict(), indent=2) if as_json else printable_lines(str(proof)))
        raise SystemExit(_STATUS[proof.verdict])
    proofs = prove_imported(one_rank, paths, groups, sharded, inputs, timeout)
    if as_json:
        click.echo(json.dumps({step: proof.to_dict() for step, proof in proofs.items()}, indent=2))
    else:
        click.echo("\n\n".join(printable_lines(f"{step}\n{proof}") for step, proof in proofs.items()))
    raise SystemExit(min(filter(None, (_STATUS[proof.verdict] for proof in proofs.values())), default=0))
