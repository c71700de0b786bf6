"""`ge-builder estimate`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ge_builder._text import printable_lines
from ge_builder.cli._estimating import step_options
from ge_builder.cli._groups import read_groups
from ge_builder.cli._messages import print_warning
from ge_builder.error import InvalidValueError

_FILE = click.Path(dir_okay=False, path_type=Path)


def _list_boards(context: click.Context, parameter: click.Parameter, asked: bool) -> None:
    if asked:
        from ge_builder.analysis.estimate.boards import board_of, built_in
        from ge_builder.analysis.estimate.report import as_text, in_bytes

        boards = [board_of(name) for name in built_in()]
        rows = [
            [x.name, in_bytes(x.memory_bytes), f"{x.memory_bandwidth / 1e9:.0f}", f"{x.fp16_rate / 1e12:.1f}"]
            for x in boards
        ]
        header, *lines = as_text(iter([[["board", "memory", "GB/s", "fp16 TFLOPS"], *rows]])).splitlines()
        click.echo("\n".join([header, *(f"{line}  {x.source}" for line, x in zip(lines, boards, strict=True))]))
        context.exit()


@click.command()
@click.argument(
    "paths", nargs=-1, required=True, metavar="FILE_OR_DIR...", type=click.Path(exists=True, path_type=Path)
)
@click.option("--board", default="910B3", show_default=True, metavar="NAME|FILE", help="The board of each rank.")
@click.option("--boards", is_flag=True, is_eager=True, expose_value=False, callback=_list_boards, help="List them.")
@click.option("-n", "--ranks", type=click.IntRange(1, 1 << 20), metavar="N", help="Run the one file on N ranks.")
@step_options
@click.option("--groups", metavar="JSON|FILE", help="The sub-groups, as in ge.exec.hcomGrouplist.")
@click.option("--trace", type=_FILE, help="Write the step as a Chrome trace.")
@click.option("--plot", type=_FILE, help="Draw memory and time as a .png, .svg or .pdf file.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    paths: tuple[Path, ...],
    board: str,
    ranks: int | None,
    groups: str | None,
    trace: Path | None,
    plot: Path | None,
    as_json: bool,
    **step: Any,
) -> None:
    """Work out whether graphs would fit on boards, and a floor for the time of one step.

    Give one file per rank, or folders of them, as for `check`. A rank's graphs share their variables. The exit status
    is 1 if they don't fit.
    """
    from ge_builder.analysis.estimate.boards import board_of
    from ge_builder.analysis.estimate.plot import plot_format
    from ge_builder.session._estimate import estimate

    chip: Any = board_of(board)
    if plot is not None:
        plot_format(plot)
    if ranks is None and step["rank_table"] is not None:
        from ge_builder.cluster.table import RankTable

        step["rank_table"] = RankTable.load(step["rank_table"], warn=False)
        ranks = len(step["rank_table"])
    result = estimate(dict(_graphs(paths, ranks)), chip, groups=read_groups(groups, paths), **step)
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else printable_lines(str(result)))
    for path, save in ((trace, result.save_trace), (plot, result.save_plot)):
        if path is not None:
            save(path)
            click.echo(f"wrote {click.format_filename(path)}", err=True)
    if not result.fits:
        raise SystemExit(1)


def _graphs(paths: Sequence[Path], ranks: int | None) -> Iterator[tuple[str, Any]]:
    from ge_builder.analysis.cross_rank.files import select_files
    from ge_builder.exchange.wording import name_ranks
    from ge_builder.formats.variables import share_variable_types
    from ge_builder.graph import Graph

    selection = select_files(paths)
    for reason in selection.unreadable:
        print_warning(f"skipped: {reason}")
    for found in selection.sets:
        if missing := [rank for rank, file in enumerate(found.files) if file is None]:
            raise InvalidValueError(f'no file of graph "{found.name}" was found for {name_ranks(missing)}')
        if len(found.files) not in (1, ranks or len(found.files)):
            raise InvalidValueError(f'graph "{found.name}" has files for {len(found.files)} ranks, not for {ranks}')
    for own in zip(*(found.files for found in selection.sets), strict=False):
        share_variable_types([file.graph for file in own if file])
    names = [found.name for found in selection.sets]
    for number, found in enumerate(selection.sets):
        graphs = [Graph._view(file.graph) for file in found.files if file]
        name = found.name if names.count(found.name) == 1 else f"{found.name} ({number})"
        yield name, graphs * (ranks or 1) if len(graphs) == 1 else graphs
