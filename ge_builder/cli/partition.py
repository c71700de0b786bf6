"""`ge-builder partition`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ge_builder._files import write_atomically
from ge_builder._text import printable_lines
from ge_builder.cli._estimating import STEP_OPTIONS, step_options
from ge_builder.cli._importing import is_transformers_model
from ge_builder.cli._proving import timeout_option

if TYPE_CHECKING:
    from ge_builder.graph import Graph
    from ge_builder.session._partition import Partition

_COUNT = click.IntRange(1)
_USUAL_PROMPT = 2048
_CARDS = 8
"""The cards of one server, in the rank table."""


def _pins(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int | None]:
    pins = {}
    for text in given:
        if not (found := re.fullmatch(r"(.+)=(whole|-?[0-9]{1,3})", text)):
            raise click.BadParameter(f"{text!r} is neither PATTERN=AXIS, as in '*lm_head*=0', nor PATTERN=whole")
        pins[found[1]] = None if found[2] == "whole" else int(found[2])
    return pins


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("-n", "--ranks", type=_COUNT, required=True, help="The number of all the ranks.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), help="The folder to write to.")
@click.option("--pipeline", type=_COUNT, default=1, metavar="N", help="Cut the model into N stages.")
@click.option("--data", type=_COUNT, default=1, metavar="N", help="Split the batch N ways.")
@click.option("--sequence", is_flag=True, help="Share out the tokens between the products.")
@click.option("--experts", is_flag=True, help="Place whole experts on ranks.")
@click.option(
    "--pin", "pins", multiple=True, metavar="PATTERN=AXIS|whole", callback=_pins, help="Fix how weights split."
)
@click.option("--fused", is_flag=True, help="Use the boards' fused matmul collectives.")
@click.option("--batch", type=_COUNT, metavar="N", help="A transformers model's sequences. By default, --data.")
@click.option("--capacity", type=_COUNT, metavar="N", help="The tokens that a transformers model's cache holds.")
@click.option("--dtype", help="A transformers model's dtype, such as float16.")
@click.option("--no-weights", is_flag=True, help="Read only a transformers model's config.json.")
@click.option("--board", metavar="NAME|FILE", help="Also print the estimate for this board, such as 910B3.")
@click.option("--search", is_flag=True, help="Only rank the mixes of parallelism, by their estimates.")
@timeout_option
@step_options
def command(
    models: tuple[str, ...],
    ranks: int,
    output: Path | None,
    batch: int | None,
    capacity: int | None,
    dtype: str | None,
    no_weights: bool,
    board: str | None,
    search: bool,
    timeout: float,
    **options: Any,
) -> None:
    """Derive each rank's graph, prove it, and print the plan and the verdict.

    MODEL is a graph file, an ONNX file, or a transformers folder or name. Several files are partitioned together.
    With -o it writes one .air per rank, groups.json and rank_table.json. The exit status is 1 if the proof is refuted.
    """
    import ge_builder

    step = {name: options.pop(name) for name in STEP_OPTIONS}
    _require_usable(board, search, step, output, options)
    importing = {"batch": batch, "capacity": capacity, "dtype": dtype, "weights": False if no_weights else None}
    graphs = _graphs(models, {name: x for name, x in importing.items() if x is not None}, options["data"])
    if board is not None or search:
        step["sizes"] = _with_prompt(graphs, step["sizes"])
    if search:
        _search(_by_name(graphs, graphs), ranks, board or "910B3", step, options)
        return
    if output is not None:
        _require_no_other_ranks(output, graphs, ranks)
    results = dict(zip(graphs, ge_builder.partition(list(graphs.values()), ranks, **options), strict=True))
    estimate = None if board is None else ge_builder.estimate(_by_name(graphs, results), board, **step)
    verdicts = set()
    for prefix, graph in graphs.items():
        click.echo(f"{results[prefix]}\n")
        proof = ge_builder.prove(graph, results[prefix], timeout=timeout)
        click.echo(f"{printable_lines(str(proof))}\n")
        verdicts.add(proof.verdict)
    if "refuted" in verdicts:
        raise click.ClickException("the ranks don't compute what the model does, so nothing was written")
    if "undecided" in verdicts:
        click.echo(
            "The proof is undecided: it found no mistake, but the ranks are not proved. Compare a run with one rank's."
        )
    if estimate is not None:
        click.echo(f"{estimate}\n")
    if output is not None:
        _write(output, results, ranks)


def _require_usable(
    board: str | None, search: bool, step: Mapping[str, Any], output: Path | None, options: Mapping[str, Any]
) -> None:
    """Refuse flags that would have no effect, and a wrong board, before the model is read."""
    from ge_builder.analysis.estimate.boards import board_of

    if search and (output or options["experts"] or options["pipeline"] * options["data"] > 1):
        raise click.UsageError("--search tries --pipeline, --data and --experts itself, and writes nothing to -o")
    if board is not None:
        board_of(board)
    elif not search and any(value and value != STEP_OPTIONS[name] for name, value in step.items()):
        raise click.UsageError("--size, --context, --servers, --rank-table and --imbalance need --board or --search")


def _by_name(graphs: Mapping[str, Graph], items: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix.removesuffix("_") or graphs[prefix].name: item for prefix, item in items.items()}


def _with_prompt(graphs: Mapping[str, Graph], sizes: dict[str, Any]) -> dict[str, Any]:
    """A language model's prompt fills its cache, up to a usual length, unless a size is given."""
    import ge_builder

    if (
        sizes
        or list(graphs) != ["prefill_", "decode_"]
        or graphs["prefill_"]._graph.inputs[0].outputs[0].declared.static
    ):
        return sizes
    (step,) = ge_builder.estimate(graphs["decode_"]).steps.values()
    tokens = min(step.context or _USUAL_PROMPT, _USUAL_PROMPT)
    click.echo(f"The estimate takes a prompt of {tokens} tokens; --size tokens=N sets another.\n")
    return {"tokens": tokens}


def _search(
    graphs: Mapping[str, Graph], ranks: int, board: str, step: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    from ge_builder.analysis.estimate.report import as_text
    from ge_builder.session._search import ranking, trials

    shared = {name: options[name] for name in ("sequence", "pins", "fused")}
    tried = []
    for trial in trials(graphs, ranks, board, step, shared):
        tried.append(trial)
        click.echo(f"tried {trial.mix}", err=True)
    click.echo(as_text(ranking(tried)))
    if all(trial.estimate is None for trial in tried):
        raise SystemExit(1)


def _graphs(models: Sequence[str], importing: dict[str, Any], data: int) -> dict[str, Graph]:
    """The one-rank graphs, each under the text that its ranks' file names start with."""
    import ge_builder

    paths = list(map(Path, models))
    if len(paths) == 1 and is_transformers_model(models[0]):
        options: dict[str, Any] = {"batch": data, "allow_recurrent": True} | importing
        prefill, decode = ge_builder.from_transformers(models[0], **options)
        return {"prefill_": prefill, "decode_": decode}
    if importing:
        raise click.UsageError("--batch, --capacity, --dtype and --no-weights are for a transformers folder or name")
    if len({path.stem for path in paths}) < len(paths):
        raise click.UsageError("the files need different names, since their ranks' files are named after them")
    return {f"{path.stem}_" * (len(paths) > 1): ge_builder.load(path) for path in paths}


def _require_no_other_ranks(folder: Path, graphs: Mapping[str, Graph], ranks: int) -> None:
    """The files of an earlier run with more ranks would pass for part of this one."""
    for prefix in graphs:
        if (stale := folder / f"{prefix}rank_{ranks}.air").exists():
            raise click.ClickException(
                f"{stale} is from a run with more than {ranks} ranks; empty the folder, or name another"
            )


def _write(folder: Path, results: Mapping[str, Partition], ranks: int) -> None:
    from ge_builder.cluster import Rank, RankTable
    from ge_builder.exchange.layout import GROUP_LIST

    folder.mkdir(parents=True, exist_ok=True)
    for prefix, result in results.items():
        for rank, graph in enumerate(result):
            graph.save_to_air(folder.absolute() / f"{prefix}rank_{rank}.air")
    write_atomically(folder / "groups.json", next(iter(results.values())).groups.options()[GROUP_LIST] + "\n")
    table = RankTable(Rank(rank, f"server_{rank // _CARDS}", rank % _CARDS) for rank in range(ranks))
    (RankTable.local(range(ranks)) if ranks <= _CARDS else table).save(folder / "rank_table.json")
    click.echo(printable_lines(f"Wrote {ranks * len(results)} .air files, groups.json and rank_table.json to {folder}"))
    if ranks > _CARDS:
        click.echo("The table's servers have no addresses; for boards, make one with `ge-builder rank-table`.")
