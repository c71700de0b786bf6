"""`ge-builder rank-table`: show, validate, generate, merge and convert rank tables."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ge_builder._files import write_atomically
from ge_builder._text import printable
from ge_builder.cli._messages import print_warning
from ge_builder.cluster import Finding, RankTable, combine, rank_environment
from ge_builder.cluster import generate as generation
from ge_builder.cluster.sources import hccn
from ge_builder.cluster.tables import reading
from ge_builder.cluster.tables.findings import Severity
from ge_builder.cluster.tables.writing import DIALECTS
from ge_builder.cluster.text import Text

_MOST_WARNINGS = 20
_COLUMNS = ("rank_id", "server_id", "device_id", "device_ip", "pod_name", "super_pod_id", "net_instance_id")
_PATH = click.Path(path_type=Path)
_SECONDS = click.FloatRange(0, 86400)

_file = click.argument("file", type=_PATH, envvar="RANK_TABLE_FILE")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_wait = click.option("--wait", type=_SECONDS, default=0, metavar="SECONDS", help="Wait for an `initializing` table.")


def _writes_a_table(required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    to = click.option("--to", "dialect", type=click.Choice(DIALECTS), required=required, help="The dialect to write.")
    sort = click.option("--sort", is_flag=True, help="Number the ranks by server id as text, then by device id.")
    output = click.option("-o", "--output", type=_PATH, help="The file to write, instead of standard output.")
    return lambda function: to(sort(output(function)))


@click.group()
def command() -> None:
    """Show, validate, generate, merge and convert rank tables."""


@command.command()
@_file
@_as_json
@_wait
def show(file: Path, as_json: bool, wait: float) -> None:
    """List the ranks of a table in any dialect."""
    found = reading.read(file, wait)
    if as_json and found.dialect and not found.entries:
        click.echo(json.dumps({"dialect": found.dialect, "ranks": []}))
    found.stop_at(Severity.UNREADABLE)
    _warn_of(found.findings)
    rows = [{column: getattr(entry, column) for column in _COLUMNS} for entry in found.entries]
    if as_json:
        click.echo(json.dumps({"dialect": found.dialect, "ranks": rows}))
        return
    servers = {entry.server_id for entry in found.entries} - {None}
    where = f" on {_count(len(servers), 'server')}" if servers else ""
    click.echo(f"{found.dialect}: {_count(len(rows), 'rank')}{where}")
    click.echo(_columns(rows))


@command.command()
@_file
@_as_json
def validate(file: Path, as_json: bool) -> None:
    """Say whether HCCL will accept a table, and list every fault. The exit status is 0 or 1."""
    found = reading.read(file)
    errors = len(found.errors)
    if as_json:
        findings = [{"level": _level(f), "place": f.place, "problem": f.problem, "fix": f.fix} for f in found.findings]
        click.echo(json.dumps({"dialect": found.dialect, "valid": not errors, "findings": findings}))
    else:
        lines = [f"{_level(f)}: {f}" for f in sorted(found.findings, key=lambda finding: not finding.is_error)]
        verdict = "HCCL would refuse it" if errors else "valid"
        counts = f"{_count(errors, 'error')}, {_count(len(lines) - errors, 'warning')}"
        click.echo("\n".join([*lines, f"{found.path}: {verdict} ({found.dialect or 'unknown dialect'}; {counts})"]))
    raise click.exceptions.Exit(1 if errors else 0)


@command.command()
@click.option("--devices", metavar="IDS", help="Physical ids, such as 4,5 or 0-7.  [default: all that are found]")
@click.option("--server-id", help="This server's id.  [default: the host name]")
@click.option("--hccn-tool", is_flag=False, flag_value="", metavar="[PROGRAM]", help="Take addresses from hccn_tool.")
@click.option(
    "--hccn-conf", type=_PATH, is_flag=False, flag_value=hccn.DEFAULT_CONF, metavar="[FILE]", help="Or from hccn.conf."
)
@click.option("--npu-info", type=_PATH, metavar="FOLDER", help="Take every server from its npu_N.info files.")
@click.option("--workers", type=click.IntRange(1, 65536), metavar="N", help="Wait for N of those files.")
@click.option("--timeout", type=_SECONDS, default=600, show_default=True, metavar="SECONDS", help="How long to wait.")
@_writes_a_table(required=False)
def generate(
    devices: str | None,
    server_id: str | None,
    hccn_tool: str | None,
    hccn_conf: Path | None,
    npu_info: Path | None,
    workers: int | None,
    timeout: float,
    **writing: Any,
) -> None:
    """Make a table for this server, or for a platform's workers.

    With no source named, addresses come from hccn_tool and then /etc/hccn.conf, if this machine has them.
    """
    if npu_info is not None:
        if any(option is not None for option in (devices, server_id, hccn_tool, hccn_conf)):
            raise click.UsageError("--npu-info gives the servers, devices and addresses; name no other source")
        _write(generation.for_workers(npu_info, workers, timeout), **writing)
        return
    if workers is not None:
        raise click.UsageError("--workers counts the files of --npu-info FOLDER")
    tool = None
    if hccn_tool is not None:
        tool = hccn.HccnTool(hccn_tool) if hccn_tool else hccn.HccnTool.find()
        if tool is None:
            raise click.ClickException("hccn_tool is not on PATH or in the driver's folder; pass --hccn-tool PROGRAM")
    ids = None if devices is None else generation.parse_device_list(devices)
    _write(generation.for_this_server(ids, server_id=server_id, conf=hccn_conf, tool=tool), **writing)


@command.command()
@click.argument("files", type=_PATH, nargs=-1, required=True)
@_writes_a_table(required=False)
def merge(files: tuple[Path, ...], **writing: Any) -> None:
    """Join tables into one, numbering the ranks in the order of FILES."""
    _write(combine.merge(files), **writing)


@command.command()
@_file
@_writes_a_table(required=True)
def convert(file: Path, **writing: Any) -> None:
    """Write a table as strict JSON in another dialect. Every device keeps its rank."""
    table = RankTable.load(file, warn=False)
    if table.dialect == "legacy-cloud":
        click.echo("note: the ranks are in HCCL's order: by server_id as text, then by device_id", err=True)
    elif table.dialect == "v2.0":
        print_warning("an A5 reads only version 2.0; each layer-0 net_instance_id becomes a server id")
    _write(table, **writing)


@command.command()
@_file
@click.option("--rank", type=int, required=True, metavar="N", help="The rank whose variables to print.")
@_wait
def env(file: Path, rank: int, wait: float) -> None:
    """Print one rank's variables as `export` lines, for a shell to `eval`."""
    for name, value in rank_environment(RankTable.load(file, wait), rank).items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))


def _write(table: RankTable, dialect: str | None, sort: bool, output: Path | None) -> None:
    text = (combine.in_cloud_order(table) if sort else table).to_json(dialect)
    if output is None or str(output) == "-":
        click.echo(text.encode(), nl=False)
    else:
        write_atomically(output, text)
        size = f"{_count(len(table), 'rank')} on {_count(len(table.servers), 'server')}"
        click.echo(f"wrote {output}: {size}", err=True)
    _warn_of(reading.read_content(Text(text, "utf-8"), output or Path()).findings)


def _warn_of(findings: Sequence[Finding]) -> None:
    for finding in findings[:_MOST_WARNINGS]:
        print_warning(f"HCCL would refuse {finding}" if finding.is_error else str(finding))
    if len(findings) > _MOST_WARNINGS:
        print_warning(f"and {len(findings) - _MOST_WARNINGS} more, which `ge-builder rank-table validate` lists")


def _level(finding: Finding) -> str:
    return "error" if finding.is_error else "warning"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _columns(rows: list[dict[str, Any]]) -> str:
    """Plain columns: rich takes seconds over a table of thousands of ranks."""
    columns = []
    for name in _COLUMNS:
        if any(row[name] is not None for row in rows):
            cells = [name, *("-" if row[name] is None else printable(str(row[name])) for row in rows)]
            width = min(max(map(len, cells)), 64)
            columns.append([cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
