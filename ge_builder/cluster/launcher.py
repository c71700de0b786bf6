"""Start one process for each of this host's ranks, and supervise the job until it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ge_builder.cluster._output import STDERR, STDOUT, Stream
from ge_builder.cluster._summary import RankProcess, signal_name, summarize
from ge_builder.cluster._supervisor import Supervisor
from ge_builder.cluster.devices import logical_device_id, rank_environment, require_visible
from ge_builder.cluster.job_folder import JOB_DIR, UNTAGGED, new_job_folder
from ge_builder.cluster.placement import Placement
from ge_builder.cluster.table import Rank
from ge_builder.error import GeError, InvalidValueError

__all__ = ["Outcome", "launch", "rank_command"]

_OWN_DESCRIPTORS = 8
"""How many files a launch opens besides each rank's two pipes and its log."""


@dataclass(frozen=True)
class Outcome:
    """How a job ended on this host."""

    status: int
    """The exit status: the first failure's, 128 plus the number of a signal, or 0."""
    summary: str
    """What to tell the user; empty if there is nothing."""
    interrupted: bool = False
    """Whether a signal to the launcher itself stopped the job."""


def launch(
    command: Sequence[str],
    placement: Placement,
    *,
    environment: Mapping[str, str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    untagged: int | None = None,
) -> Outcome:
    """Run `command` (see `rank_command`) as each of this host's ranks, and return when every descendant has ended.

    `environment` is added to this process's. Output goes to its descriptors 1 and 2, each line tagged by rank. With
    `untagged`, descriptor 1 gets that rank's stdout as it is, and nothing else. Rank 0 reads stdin.
    """
    table = placement.table
    ranks = table.ranks_on(table.servers[placement.node_rank])
    if untagged is not None:
        table.rank(untagged)
    require_visible(table, ranks)
    commands = {rank.rank_id: rank_command(command, rank.rank_id, logical_device_id(rank.device_id)) for rank in ranks}
    _prepare_standard_streams()
    _allow_descriptors((4 + (log_dir is not None)) * len(ranks) + _OWN_DESCRIPTORS)
    with new_job_folder() as folder, contextlib.ExitStack() as logs:
        table_file = table.path
        if table_file is None or not table_file.is_file():
            table.save(table_file := folder / "rank_table.json")
        (folder / UNTAGGED).write_text("" if untagged is None else f"{untagged}\n", encoding="ascii")
        shared = {**os.environ, **(environment or {}), JOB_DIR: str(folder)}
        environments = _environments(shared, placement, ranks, table_file)
        processes = [_process(rank.rank_id, len(table), log_dir, logs) for rank in ranks]
        for process in processes:
            if process.stdout is not None:  # behind a pipe Python would hold lines back, and lose them when stopped
                environments[process.rank].setdefault("PYTHONUNBUFFERED", "1")
        supervisor = Supervisor(folder, processes)
        supervisor.run(commands, environments)
    return _outcome(supervisor, processes, len(table))


def rank_command(command: Sequence[str], rank_id: int, device_id: int) -> list[str]:
    """What one rank runs, given a Python script, `-m` and a module, or any program, and then their arguments.

    `{rank}` and `{device_id}` are filled in; other braces are left alone.
    """
    words = [word.replace("{rank}", str(rank_id)).replace("{device_id}", str(device_id)) for word in command]
    if not words:
        raise InvalidValueError("there is nothing to run; name a script, a module or a program")
    name = words[0]
    if words == ["-m"]:
        raise InvalidValueError("-m needs the name of a module to run")
    if name == "-m":
        return [sys.executable, *words]
    if (name.endswith((".py", ".pyc", ".pyz")) and os.path.isfile(name)) or os.path.isfile(f"{name}/__main__.py"):
        return [sys.executable, *["--"] * name.startswith("-"), *words]
    if shutil.which(name):
        return words
    if not os.path.isfile(name):
        what = "is a folder with no __main__.py" if os.path.isdir(name) else "is neither a file nor a program on PATH"
        raise InvalidValueError(f"can't run {name!r}: it {what}")
    if os.access(name, os.X_OK):
        return [os.path.join(os.curdir, name), *words[1:]]
    raise InvalidValueError(
        f"can't run {name!r}: it is not a .py file and is not executable; put its interpreter (python, bash) before it"
    )


def _allow_descriptors(count: int) -> None:
    """Make sure that this process may open `count` more files, by raising its soft limit if need be."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + count
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise GeError(f"this launch needs {needed} open files, and a process may have {hard}; raise `ulimit -n`")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _prepare_standard_streams() -> None:
    """Open any standard stream that is closed, as under some daemons, or one of our pipes would get its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(fd, True)
    os.close(fd)
    if sys.stdout is not None:
        sys.stdout.flush()


def _environments(
    shared: Mapping[str, str], placement: Placement, ranks: Sequence[Rank], table_file: Path
) -> dict[int, dict[str, str]]:
    common = {
        **shared,
        "WORLD_SIZE": str(len(placement.table)),
        "LOCAL_WORLD_SIZE": str(len(ranks)),
        "NODE_RANK": str(placement.node_rank),
        "GROUP_RANK": str(placement.node_rank),
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": str(placement.master_port),
    }
    common.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # it would promise a store on the port, and we keep none
    if len(ranks) > 1 and not common.get("OMP_NUM_THREADS"):
        common["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // len(ranks)))
        common.setdefault("OPENBLAS_NUM_THREADS", common["OMP_NUM_THREADS"])
    return {
        rank.rank_id: common
        | rank_environment(placement.table, rank.rank_id, table_file)
        | {"RANK": str(rank.rank_id), "LOCAL_RANK": str(local_rank)}
        for local_rank, rank in enumerate(ranks)
    }


def _process(
    rank: int, world_size: int, log_dir: str | os.PathLike[str] | None, logs: contextlib.ExitStack
) -> RankProcess:
    if world_size == 1 and log_dir is None:
        return RankProcess(rank)
    log = None
    if log_dir is not None:
        Path(log_dir).mkdir(parents=True, exist_ok=True)
        log = logs.enter_context(Path(log_dir, f"rank_{rank}.log").open("wb", buffering=0))  # noqa: SIM115
    stdout, stderr = (Stream(rank, target, tagged=world_size > 1, log=log) for target in (STDOUT, STDERR))
    return RankProcess(rank, stdout, stderr, "" if log is None else str(log.name))


def _outcome(supervisor: Supervisor, processes: list[RankProcess], world_size: int) -> Outcome:
    status, summary = summarize(processes, world_size)
    notes = [summary] if summary else []
    if supervisor.signal is not None:
        status = 128 + supervisor.signal
        notes.append(f"stopped the job on {signal_name(supervisor.signal)}")
    elif isinstance(supervisor.relay.error, BrokenPipeError):
        status = status or 128 + signal.SIGPIPE
    elif (error := supervisor.relay.error) is not None:
        status = status or 1
        notes.append(f"stopped the job, because {error.filename or 'its output'} can't be written: {error.strerror}")
    if supervisor.survivors is None:
        status = status or 1
        notes.append("the process that watched over the ranks died, and they were killed with it")
    elif supervisor.survivors:
        notes.append(f"{supervisor.survivors} of the job's processes did not end, even on SIGKILL")
    if supervisor.relay.is_alive():  # nobody reads our output, so a message would block too
        notes.clear()
    return Outcome(status, "\n".join(notes), interrupted=supervisor.signal is not None)
