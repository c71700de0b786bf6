"""`ge-builder precheck`."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ge_builder._text import printable
from ge_builder.cluster import Finding, Rank, RankTable
from ge_builder.cluster.placement import MAX_LOCAL_RANKS, Placement, node_rank_of, place
from ge_builder.cluster.sources.hccn import DEFAULT_CONF
from ge_builder.cluster.tables import reading
from ge_builder.cluster.tables.findings import summary
from ge_builder.error import CommError
from ge_builder.precheck.job import Job, Parallelism

if TYPE_CHECKING:
    from ge_builder.precheck.base import Result

_PATH = click.Path(path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _option(flag: str, *others: str, **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """An option that is spelled with hyphens or with underscores."""
    spellings = dict.fromkeys("--" + flag[2:].replace(old, new) for old, new in ("_-", "-_"))
    return click.option(*spellings, *others, **settings)


def _size(flag: str, name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"Ranks in each {name}-parallel group.  [default: 1]"
    return _option(flag, name, type=click.IntRange(1), default=1, metavar="N", help=text)


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):  # no speed would ever be slow against it
        raise click.BadParameter(f"{value} is not a finite number")
    return value


@click.command()
@click.argument("subject", required=False, type=click.Choice(["env"]), expose_value=False, metavar="[env]")
@_option(
    "--rank-table", type=_PATH, metavar="FILE", help="The job.  [default: RANK_TABLE_FILE, if no counts are given]"
)
@_option("--nproc_per_node", type=click.IntRange(1, MAX_LOCAL_RANKS), metavar="N", help="Ranks on each host.")
@_option("--nnodes", type=click.IntRange(1, 1024), metavar="N", help="Hosts in the job.  [default: 1]")
@_option("--node_rank", type=int, metavar="K", help="Which of them this is.  [default: NODE_RANK]")
@_option("--server-id", metavar="ID", help="Or which of the table's servers.")
@_option("--master_addr", metavar="ADDRESS", help="Where hosts reach node 0.  [default: MASTER_ADDR]")
@_option("--master_port", type=int, metavar="PORT", help="A free port there.  [default: MASTER_PORT, else 29500]")
@_size("--tensor-model-parallel-size", "tensor")
@_size("--pipeline-model-parallel-size", "pipeline")
@_size("--context-parallel-size", "context")
@_size("--expert-model-parallel-size", "expert")
@_option("--check-type", default="all", show_default=True, metavar='"A|B"', help="The checks to run.")
@_option("--output", type=_PATH, default="output", show_default=True, metavar="FOLDER", help="For `io` and the report.")
@_option("--no-shared-storage", is_flag=True, help="The hosts don't share that folder.")
@_option("--requirements", type=_FILE, help="A pip requirements file for `python_lib`.")
@_option("--hccn-conf", type=_FILE, help=f"For `npu`.  [default: {DEFAULT_CONF}]")
@_option(
    "--slow-ratio",
    type=click.FloatRange(1, min_open=True),
    callback=_finite,
    default=1.5,
    show_default=True,
    metavar="X",
    help="A rank X times slower than the median is slow, and so is a link 2X times slower than those like it.",
)
@_option(
    "--min-bandwidth",
    type=float,
    callback=_finite,
    default=25,
    show_default=True,
    metavar="MB/S",
    help="Any link below is slow.",
)
@_option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    callback=_finite,
    metavar="SECONDS",
    help="The longest wait for the table, a host or an NPU.  [default: HCCL_CONNECT_TIMEOUT, else 120]",
)
def command(**options: Any) -> None:
    """Find what would stop or slow a job, before it starts. Run it once on each host.

    The checks are env_variable, python_lib, cpu, npu, communication and io. The exit status is 1 if one fails.
    """
    from ge_builder.precheck.run import run

    checks = _checks(options["check_type"])
    timeout = options["timeout"] or _connect_timeout()
    table, faults = _table(options["rank_table"], options["nproc_per_node"], options["nnodes"], timeout)
    placed, port_fault = _place(table, options), None
    if isinstance(placed, CommError) and len(table.servers) == 1 and "env_variable" in checks:
        placed, port_fault = Placement(table, 0, "127.0.0.1", 0), str(placed)
    job = Job(
        table,
        node_rank_of(table, options["node_rank"], options["server_id"]) or 0,
        checks,
        output=options["output"].absolute(),
        hccn_conf=options["hccn_conf"] or DEFAULT_CONF,
        timeout=timeout,
        slow_ratio=options["slow_ratio"],
        min_bandwidth=options["min_bandwidth"],
        parallelism=Parallelism(*(options[key] for key in ("tensor", "pipeline", "context", "expert"))),
        shared_storage=not options["no_shared_storage"],
        requirements=options["requirements"],
        table_faults=faults,
        port_fault=port_fault,
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch files are removed
    with _progress() as progress:
        results = run(job, placed, progress)
    _finish(job, results)


def _checks(text: str) -> tuple[str, ...]:
    from ge_builder.precheck.checks import CHECKS

    names = set(re.findall(r"[^|,\s]+", text.lower().replace("-", "_")))
    if not names or names - {"all", *CHECKS}:
        problem = f"{text!r} is not a list of checks; join any of all, {', '.join(CHECKS)} with |"
        raise click.BadParameter(problem, param_hint="--check-type")
    return tuple(name for name in CHECKS if names & {name, "all"})


def _place(table: RankTable, options: dict[str, Any]) -> Placement | CommError:
    """The error, if the master port is busy. A bad MASTER_PORT stops only a job of several hosts, which needs it."""
    from ge_builder.precheck.checks.env_variable import bad_values
    from ge_builder.precheck.run import without

    where = {key: options[key] for key in ("node_rank", "server_id", "master_addr", "master_port")}
    with without(*bad_values() if len(table.servers) == 1 else ()):
        try:
            return place(table, **where)
        except CommError as busy_port:
            return busy_port


def _connect_timeout() -> float:
    text = os.environ.get("HCCL_CONNECT_TIMEOUT", "")
    return float(text) if re.fullmatch(r"[1-9][0-9]{0,3}(\.[0-9]+)?", text) else 120.0


def _table(
    path: Path | None, per_node: int | None, nodes: int | None, wait: float
) -> tuple[RankTable, tuple[Finding, ...]]:
    if path is None and per_node is None and nodes is None and os.environ.get("RANK_TABLE_FILE"):
        path = Path(os.environ["RANK_TABLE_FILE"])
    if path is None:
        per_node = per_node or 1
        ids = range(per_node * (nodes or 1))
        return RankTable(Rank(rank, f"node_{rank // per_node}", rank % per_node) for rank in ids), ()
    found = reading.read(path, wait)
    table = RankTable._from_reading(found)
    counts = {len(table.ranks_on(server)) for server in table.servers}
    if nodes not in (None, len(table.servers)) or (per_node is not None and counts != {per_node}):
        raise click.UsageError(
            f"{found.path} has {len(table)} ranks on {len(table.servers)} server(s), which --nnodes or "
            "--nproc_per_node contradicts; a table needs neither"
        )
    if found.errors:
        click.echo(f"warning: HCCL would refuse {found.path}:{summary(found.errors, 3)}", err=True)
    return table, tuple(found.errors)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: click.echo(f"precheck: {step}", err=True)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as display:
        task = display.add_task("", total=None)
        yield lambda step: display.update(task, description=step)


def _finish(job: Job, results: dict[str, Result]) -> None:
    from rich.console import Console

    from ge_builder.precheck import report

    console = Console()
    if not console.is_terminal:  # in a log, a finding stays on one line for grep
        console.width = 10_000
    with console.capture() as captured:
        console.print(report.table(job, results))
    try:
        path = report.write(job, results)  # first, since whoever reads the table may have gone
    except OSError as error:
        raise click.ClickException(f"can't write the report in {job.output}: {error.strerror}") from error
    finally:
        click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
    status = report.overall(results)
    click.echo(f"\nprecheck: {status}; the report is {printable(str(path))}")
    raise click.exceptions.Exit(1 if status == "failed" else 0)
