"""`ge-builder run`."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

import click

from ge_builder import _alias
from ge_builder._text import printable
from ge_builder.cli._timeline import tracing
from ge_builder.cluster import RankTable, logical_device_id
from ge_builder.cluster.devices import require_visible
from ge_builder.cluster.launcher import launch, rank_command
from ge_builder.cluster.placement import local_table, node_rank_of, place
from ge_builder.error import InvalidValueError
from ge_builder.executor import choice


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "--nproc", "count", type=int, metavar="N", help="Start N ranks on this host.")
@click.option("--rank-table", type=click.Path(path_type=Path), metavar="FILE", help="Start this host's ranks of FILE.")
@click.option("-m", "--module", is_flag=True, help="PROGRAM is a Python module, as in `python -m`.")
@click.option(
    "--backend",
    type=click.Choice([choice.CPU, choice.ASCEND]),
    help=f"Where graphs run.  [default: {choice.VARIABLE}, else by the hardware]",
)
@click.option("--node-rank", type=int, metavar="K", help="This host is the table's server K.  [default: NODE_RANK]")
@click.option("--server-id", metavar="ID", help="This host is the table's server of that id.")
@click.option("--master-addr", metavar="ADDRESS", help="Where hosts reach node 0.  [default: MASTER_ADDR]")
@click.option(
    "--master-port",
    type=int,
    metavar="PORT",
    help="A free port there.  [default: MASTER_PORT, else any on one host and 29500 on several]",
)
@click.option(
    "--wait",
    type=click.FloatRange(0),
    default=120,
    envvar="HCCL_CONNECT_TIMEOUT",
    show_envvar=True,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a table that is still initializing.",
)
@click.option("--log-dir", type=click.Path(file_okay=False), help="Also keep each rank's output in rank_<N>.log here.")
@click.option("--untagged", type=int, metavar="RANK", help="Give stdout to this rank alone, untagged.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a Chrome trace of this host's ranks, and print their shares of compute, transfer and waiting.",
)
@click.option("--dry-run", is_flag=True, help="Show each rank's server, device and command, and start nothing.")
@click.argument("program", nargs=-1, metavar="PROGRAM [ARGS]...")
def command(
    count: int | None,
    rank_table: Path | None,
    module: bool,
    backend: str | None,
    node_rank: int | None,
    server_id: str | None,
    master_addr: str | None,
    master_port: int | None,
    wait: float,
    log_dir: str | None,
    untagged: int | None,
    trace: Path | None,
    dry_run: bool,
    program: tuple[str, ...],
) -> None:
    """Run a Python script, a module or any program, once for each device.

    With neither -n nor --rank-table, one process starts. `import ge` gives ge_builder, except with the ascend back
    end. {rank} and {device_id} in ARGS are filled in. Options go before PROGRAM.
    """
    if count is not None and rank_table is not None:
        raise click.UsageError("pass -n or --rank-table, not both: a table says how many ranks there are")
    if not (program or dry_run):
        raise click.UsageError("name the script, module or program to run")
    words = ["-m", *program] if module else list(program)
    if count is None and rank_table is None and os.environ.get("RANK_TABLE_FILE"):
        _say('starting one process; for the ranks of RANK_TABLE_FILE, pass --rank-table "$RANK_TABLE_FILE"')
    table = local_table(1 if count is None else count) if rank_table is None else RankTable.load(rank_table, wait)
    if dry_run:
        _show(table, node_rank_of(table, node_rank, server_id), words)
        return
    placement = place(table, node_rank=node_rank, server_id=server_id, master_addr=master_addr, master_port=master_port)
    chosen = choice.choose_backend(backend)
    if chosen == choice.CPU and len(table) > 1 and not (backend or choice.requested_backend()):
        _say("no Ascend NPU was found; graphs run on the CPU")
    environment = {choice.VARIABLE: chosen, "PYTHONPATH": _alias.python_path(os.environ, alias=chosen == choice.CPU)}
    with tracing(trace, _say) as recording:
        outcome = launch(words, placement, environment=environment | recording, log_dir=log_dir, untagged=untagged)
    if outcome.summary:
        _say(outcome.summary)
    sys.exit(outcome.status)


def _say(text: str) -> None:
    click.echo(f"ge-builder run: {text}", err=True)


def _command_line(words: list[str], rank_id: int, device_id: int) -> str:
    try:
        return shlex.join(rank_command(words, rank_id, device_id)) if words else ""
    except InvalidValueError as error:
        return f"({error})"


def _show(table: RankTable, node_rank: int | None, words: list[str]) -> None:
    """Logical ids follow this host's visible devices, so they are left out for servers known to be others."""
    require_visible(table, table if node_rank is None else table.ranks_on(table.servers[node_rank]))
    rows = [("rank", "server", "physical id", "logical id", "command")]
    for rank in table:
        logical, line = "-", "(on another host)"
        if node_rank is None or rank.server_id == table.servers[node_rank]:
            device_id = logical_device_id(rank.device_id)
            logical, line = str(device_id), _command_line(words, rank.rank_id, device_id)
        rows.append((str(rank.rank_id), printable(rank.server_id), str(rank.device_id), logical, printable(line)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
