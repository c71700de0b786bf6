"""How the ranks of a process group become a job of `comm`, whoever started them."""

from __future__ import annotations

import atexit
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ge_builder.cluster import Rank, RankTable
from ge_builder.comm.joining import join_for_framework, known_job
from ge_builder.comm.timeouts import Timeout, connect_timeout
from ge_builder.error import CommTimeout, UnsupportedError
from ge_builder.exchange.wording import name_ranks
from ge_builder.torch_backend._process_group import NAME, ProcessGroup
from ge_builder.torch_backend._work import QUEUE


def new_process_group(request: Any, options: object) -> ProcessGroup:
    """What torch calls for the default group and for each `new_group`, on its members."""
    is_default = not request.global_ranks_in_group
    rank, size = (request.group_rank, request.group_size) if is_default else (dist.get_rank(), dist.get_world_size())
    ranks = request.global_ranks_in_group or range(size)
    timeout = None
    if not os.environ.get("HCCL_EXEC_TIMEOUT", "").strip() or request.timeout != dist.default_pg_timeout:
        timeout = Timeout("the process group's timeout", request.timeout.total_seconds())
    job = known_job()
    if job is not None and (len(job[0]), job[1]) != (size, rank):
        job = None
    if size == 1:
        job = RankTable.local([0]), 0
    elif is_default or (job is None and len(ranks) == size):
        job = _meet(request.store, rank, size, job, timeout)
    elif job is None:
        raise UnsupportedError(
            f'a group of the back end "{NAME}" that leaves out some ranks needs one of all ranks before it: '
            f'call init_process_group("{NAME}") or new_group(backend="{NAME}") first'
        )
    world = join_for_framework(*job)
    atexit.unregister(QUEUE.finish_at_exit)
    atexit.register(QUEUE.finish_at_exit)  # last, so that it runs before the rank leaves its job
    name = "default_pg" if is_default else f"pg {request.group_id}"
    return ProcessGroup(world, world.group(name, ranks), request.store, timeout)


def _meet(
    store: Any, rank: int, size: int, job: tuple[RankTable, int] | None, timeout: Timeout | None
) -> tuple[RankTable, int]:
    """`job` if all ranks have it, or else a new table that puts together the ranks which can share memory."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"{attempt}/{store.add(f'{attempt}/meetings of {rank}', 1)}"  # a store may outlive its process group
    keys = [f"{prefix}/{peer}" for peer in range(size)]
    store.set(keys[rank], json.dumps([job and job[0].fingerprint, socket.gethostname(), _host(), secrets.token_hex(4)]))
    _await(store, keys, timeout)
    fingerprints, names, hosts, tokens = zip(*(json.loads(store.get(key)) for key in keys), strict=True)
    store.set(f"{keys[rank]}/read", "")
    if rank == 0:  # the store may end with this process
        _await(store, [f"{key}/read" for key in keys], timeout)
    if job is not None and len(set(fingerprints)) == 1:
        return job
    # Rank 0's token keeps this job apart from others of the same size on the same hosts.
    first = {host: peer for peer, host in reversed(list(enumerate(hosts)))}
    members = [Rank(peer, f"{names[first[host]]}-{first[host]}-{tokens[0]}", peer) for peer, host in enumerate(hosts)]
    return (RankTable(members) if len(first) == 1 else _table_of_hosts(members, store)), rank


def _await(store: Any, keys: list[str], timeout: Timeout | None) -> None:
    limit = min(connect_timeout(), timeout or connect_timeout(), key=lambda candidate: candidate.seconds)
    start = time.monotonic()
    while not store.check(keys):
        if (waited := time.monotonic() - start) > limit.seconds:
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
            if missing:
                raise CommTimeout(f'{name_ranks(missing)} did not join the process group "{NAME}" ({limit})')
        time.sleep(min(0.001 + waited / 10, 0.1))


def _host() -> str:
    """Equal for processes of one kernel and one network that see the same folder for their rendezvous."""
    from ge_builder.comm.rendezvous.folders import private_root

    root, boot = private_root().stat(), Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {os.readlink('/proc/self/ns/net')} {root.st_dev} {root.st_ino}"


def _table_of_hosts(members: list[Rank], store: Any) -> RankTable:
    from ge_builder.comm.hosts import addresses, gloo

    while isinstance(store, gloo.distributed.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, gloo.distributed.TCPStore):
        return RankTable(members)  # the hosts meet at MASTER_ADDR
    table = addresses.TableAtStore(members)
    table.master = addresses.Master(store.host, store.port)
    gloo.keep(store)
    return table
