"""The options of a proof and its run on files, which `prove` and `view` share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ge_builder.analysis.proof import PROOF_TIMEOUT
from ge_builder.cli._groups import read_groups
from ge_builder.cli._importing import import_arguments
from ge_builder.error import InvalidValueError

if TYPE_CHECKING:
    from ge_builder.analysis.cross_rank.files import FileSet, Loaded
    from ge_builder.analysis.proof.report import Proof


def _axes(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[int, int]:
    try:
        return {int(index): int(axis) for index, axis in (text.replace("=", ":").split(":") for text in given)}
    except ValueError:
        raise click.BadParameter("write INDEX:AXIS, such as 0:-1") from None


timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=PROOF_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="A proof that would take longer is undecided.",
)


def proof_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that a command gets as `groups`, `sharded` and `inputs`."""
    split = "An input that is split along a size that varies."
    in_parts = "An output that ranks hold in parts."
    groups = "The sub-groups. By default a folder's groups.json, if it has one."
    for option in (
        click.option("--input", "inputs", metavar="INDEX:AXIS", multiple=True, callback=_axes, help=split),
        click.option("--sharded", metavar="INDEX:AXIS", multiple=True, callback=_axes, help=in_parts),
        click.option("--groups", metavar="JSON|FILE", help=groups),
    ):
        command = option(command)
    return command


def prove_files(
    one_rank: Path,
    paths: tuple[Path, ...],
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
    timeout: float = PROOF_TIMEOUT,
) -> tuple[Proof, list[Loaded]]:
    """The proof, and each rank's file."""
    import ge_builder
    from ge_builder.analysis.cross_rank.files import select_files
    from ge_builder.analysis.proof.prover import prove_graphs

    reference = ge_builder.load(one_rank)._graph
    files = _ranks(reference.name, select_files(paths, leave_out=one_rank).sets)
    ranks = [file.graph for file in files]
    return prove_graphs(reference, ranks, read_groups(groups, paths), sharded, inputs, timeout), files


def prove_imported(
    model: str,
    paths: tuple[Path, ...],
    groups: str | None,
    sharded: dict[int, int],
    inputs: dict[int, int],
    timeout: float,
) -> dict[str, Proof]:
    """The proofs of a transformers model's "prefill" and "decode", imported as the ranks' graphs were."""
    import ge_builder
    from ge_builder.analysis.cross_rank.files import select_files
    from ge_builder.analysis.proof.prover import prove_graphs

    sets, members = select_files(paths).sets, read_groups(groups, paths)
    arguments = import_arguments([file.graph for file in sets[0].files if file])
    graphs = ge_builder.from_transformers(model, **arguments)._asdict()
    if not (found := {step: x for step, x in graphs.items() if any(files.name == x.name for files in sets)}):
        wanted = " or ".join(f'"{graph.name}"' for graph in graphs.values())
        raise InvalidValueError(f'the ranks have no graph {wanted}, but "{sets[0].name}"; give the model they are of')
    return {
        step: prove_graphs(graph._graph, [x.graph for x in _ranks(graph.name, sets)], members, sharded, inputs, timeout)
        for step, graph in found.items()
    }


def _ranks(name: str, sets: list[FileSet]) -> list[Loaded]:
    named = sets if len(sets) == 1 else [found for found in sets if found.name == name]
    if len(named) != 1:
        names = ", ".join(f'"{found.name}"' for found in sets)
        raise InvalidValueError(
            f'the ranks have several graphs ({names}), and not just one called "{name}"; give its files'
        )
    if missing := [str(rank) for rank, file in enumerate(named[0].files) if file is None]:
        raise InvalidValueError(f'no file of graph "{named[0].name}" was found for rank {", ".join(missing)}')
    return [file for file in named[0].files if file]
