"""Which of a job's ranks belong to this host, and the address at which the hosts rendezvous."""

from __future__ import annotations

import errno
import os
import socket
from dataclasses import dataclass

from ge_builder._text import first_few
from ge_builder.cluster.devices import VISIBLE_DEVICES, visible_devices
from ge_builder.cluster.table import RankTable
from ge_builder.error import CommError, InvalidValueError

__all__ = ["MAX_LOCAL_RANKS", "Placement", "free_port", "local_table", "node_rank_of", "number_in", "place"]

MAX_LOCAL_RANKS = 64
DEFAULT_MASTER_PORT = 29500
"""torchrun's, for a job of several hosts."""
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    """This host's part in a job. Node 0 is the server of rank 0, which is the master."""

    table: RankTable
    node_rank: int
    master_addr: str
    master_port: int


def local_table(count: int) -> RankTable:
    """A table of this host's first `count` visible devices."""
    if not 1 <= count <= MAX_LOCAL_RANKS:
        raise InvalidValueError(f"a host runs from 1 to {MAX_LOCAL_RANKS} ranks, not {count}")
    visible = visible_devices()
    if visible is not None and len(visible) < count:
        raise InvalidValueError(
            f"{count} ranks need {count} devices, but {VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]} "
            f"shows {len(visible)}; list more devices there, or start fewer ranks"
        )
    return RankTable.local(range(count) if visible is None else visible[:count])


def node_rank_of(table: RankTable, node_rank: int | None = None, server_id: str | None = None) -> int | None:
    """This host's position in `table.servers`, from the arguments or NODE_RANK; None if nothing says."""
    servers = table.servers
    if server_id is not None:
        table.ranks_on(server_id)
        if node_rank not in (None, servers.index(server_id)):
            raise InvalidValueError(
                f"server {server_id!r} is node {servers.index(server_id)} of the table, not {node_rank}; "
                "pass only one of --node-rank and --server-id"
            )
        return servers.index(server_id)
    if node_rank is None:
        return 0 if len(servers) == 1 else number_in("NODE_RANK", 0, len(servers) - 1)
    if not 0 <= node_rank < len(servers):
        have = f"its nodes are 0-{len(servers) - 1}" if len(servers) > 1 else "pass a --rank-table of several servers"
        raise InvalidValueError(f"the job has {len(servers)} server(s), so there is no node {node_rank}; {have}")
    return node_rank


def place(
    table: RankTable,
    *,
    node_rank: int | None = None,
    server_id: str | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
) -> Placement:
    """Settle this host's part. With several servers, NODE_RANK and MASTER_ADDR stand in for missing arguments.

    The port is MASTER_PORT if not given; else a free one on one host, and 29500 on several. No address is taken from
    the table.
    """
    node_rank = node_rank_of(table, node_rank, server_id)
    several = len(table.servers) > 1
    master_addr = (master_addr or (os.environ.get("MASTER_ADDR", "") if several else _LOOPBACK)).strip()
    if node_rank is None or not master_addr:
        raise InvalidValueError(_what_to_pass(table, node_rank, master_addr))
    master_addr = _host(master_addr)
    if (count := len(table.ranks_on(table.servers[node_rank]))) > MAX_LOCAL_RANKS:
        raise InvalidValueError(f"the table puts {count} ranks on this host, which runs at most {MAX_LOCAL_RANKS}")
    if master_port is None:
        master_port = number_in("MASTER_PORT", 1, 65535) or (DEFAULT_MASTER_PORT if several else None)
    elif not 1 <= master_port <= 65535:
        raise InvalidValueError(f"the master port is {master_port}; give a number from 1 to 65535")
    if master_port is None or node_rank == 0:
        master_port = free_port(master_port or 0)
    return Placement(table, node_rank, master_addr, master_port)


def _what_to_pass(table: RankTable, node_rank: int | None, master_addr: str) -> str:
    servers = table.servers
    lines = [f"the rank table has {len(servers)} servers. Run this command on each of them, with"]
    if node_rank is None:
        known = first_few((f"{k} is {name!r}" for k, name in enumerate(servers)), 8)
        lines.append(f"  --node-rank K (or NODE_RANK) or --server-id ID, to say which one it is: {known}")
    if not master_addr:
        lines.append(
            f"  --master-addr ADDRESS (or MASTER_ADDR): where the others reach node 0, {servers[0]!r}; "
            f"--master-port (or MASTER_PORT) is {DEFAULT_MASTER_PORT} unless given"
        )
    return "\n".join(lines)


def _host(address: str) -> str:
    host = address[1:-1] if address.startswith("[") and address.endswith("]") else address
    if host.count(":") == 1 or any(character in host for character in " /[]"):
        raise InvalidValueError(
            f"the master address {address!r} must be a bare host name or IP address; the port goes in --master-port"
        )
    return host


def number_in(variable: str, least: int, most: int) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise InvalidValueError(f"{variable} is {text!r}; set it to a number from {least} to {most}, or unset it")
    return int(text)


def free_port(port: int) -> int:
    """`port` if rank 0 could listen on it, or any such port for 0. Nothing listens here."""
    dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as probe:
        if dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))  # an ended job's port lingers for a minute
        try:
            probe.bind(("", port))
        except OSError as error:
            cause = "is already in use" if error.errno == errno.EADDRINUSE else f"can't be used ({error.strerror})"
            raise CommError(
                f"the master port {port} {cause} on this host; end the job that holds it, or give every host "
                "another with --master-port or MASTER_PORT"
            ) from None
        return int(probe.getsockname()[1])
