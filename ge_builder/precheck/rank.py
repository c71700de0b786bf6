"""The program of each rank. A host's first rank keeps a file up to date, from which the command reads the results."""

from __future__ import annotations

import json
import pickle
import re
import sys
from pathlib import Path
from typing import Any

from ge_builder import comm
from ge_builder._files import write_atomically
from ge_builder._source import NO_SOURCE
from ge_builder.error import CommTimeout, GeError, PeerLost
from ge_builder.precheck.base import Facts, disagreement
from ge_builder.precheck.checks import CHECKS
from ge_builder.precheck.job import Job
from ge_builder.precheck.peers import Peers
from ge_builder.precheck.run import CAUSE, CONSEQUENCE, ORDERS, STATE


def _run(job: Job, view: Facts, folder: Path) -> None:
    peers = Peers(comm.world())
    leads = peers.rank == job.local_ranks[0].rank_id
    said = peers.share({"node": job.node_rank, "settings": job.agreed_settings(), "view": view} if leads else None)
    hosts = {host["node"]: host for host in said if host is not None}
    for setting in job.agreed_settings():
        if split := disagreement({node: host["settings"].get(setting) for node, host in hosts.items()}):
            raise GeError(f"the hosts disagree on {setting}: {split}; run the same command on each")

    state: dict[str, Any] = {"views": [hosts[node]["view"] for node in sorted(hosts)], "measured": {}}
    for name in (*job.checks, None):
        if leads:
            write_atomically(folder / STATE, json.dumps(state))
        if name is not None:
            facts = {node: host["view"][name]["facts"] for node, host in hosts.items()}
            state["measured"][name] = CHECKS[name].on_ranks(job, facts, peers)
    peers.world.barrier()


def _in_our_terms(error: GeError, job: Job, have_met: bool) -> str:
    """The calls, the timeouts and a table made from the counts are the precheck's own, and not the user's."""
    if job.table.path is None and "different rank tables" in str(error):
        mine = f"--nnodes {len(job.table.servers)} --nproc_per_node {len(job.local_ranks)}"
        return f"the hosts were told of different jobs, this one of {mine}; give each the same counts or the same table"
    message = re.sub(f"( at| +) {NO_SOURCE}", "", str(error))
    message = re.sub(r"\(HCCL_\w+_TIMEOUT is [^)]*\)", f"(--timeout is {job.timeout:g} s)", message)
    if isinstance(error, CommTimeout) and len(job.table.servers) > 1 and not have_met:
        message += "\nstart the precheck on every host, each with its own --node_rank and the same master"
    return message


def main(folder: Path) -> int:
    job, view = pickle.loads((folder / ORDERS).read_bytes())
    try:
        _run(job, view, folder)
    except GeError as error:
        message = _in_our_terms(error, job, have_met=(folder / STATE).exists())
        file = folder / (CONSEQUENCE if isinstance(error, PeerLost) else CAUSE)
        if not file.exists():
            write_atomically(file, message.encode(errors="replace"))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
