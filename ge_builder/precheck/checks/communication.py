"""`communication`: bandwidth between pairs of ranks and in each parallel group, over the hosts' own transport."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ge_builder.cluster import RankTable
from ge_builder.precheck.base import Check, Facts, Note, Result, named
from ge_builder.precheck.job import Job
from ge_builder.precheck.speed import FIRST_ROUNDS, MOST_ROUNDS, laggards, upper_quartile

if TYPE_CHECKING:
    from ge_builder.comm import Communicator
    from ge_builder.precheck.peers import Peers

Pair = tuple[int, int]
_SIZES = (1 << 16, 1 << 19, 1 << 22)
_LONG_ENOUGH = 0.1
"""Seconds. A link that takes this long for one size is spared the next."""
_GROUP_BYTES = 1 << 20
_MOST_NEIGHBOURS = 4
_LINK_NOISE = 2
"""Links vary more than matmuls do, so a slow one has to lag by this many times `--slow-ratio`."""


def schedule(table: RankTable) -> list[list[Pair]]:
    """Steps of pairs that are measured at once. No host is in two pairs of a step.

    Within a host each rank meets its neighbours; between neighbouring hosts the ranks at the same position meet.
    """
    hosts = [[rank.rank_id for rank in table.ranks_on(server)] for server in table.servers]
    within = [[(ranks[a], ranks[b]) for a, b in _neighbours(len(ranks))] for ranks in hosts]
    steps = [[pair for pair in step if pair] for step in itertools.zip_longest(*within)]
    rounds: list[dict[int, Pair]] = []
    for a, b in _neighbours(len(hosts)):
        pairing = next((m for m in rounds if a not in m and b not in m), None)
        if pairing is None:
            rounds.append(pairing := {})
        pairing[a] = pairing[b] = (a, b)
    for pairing in rounds:
        across = [zip(hosts[a], hosts[b], strict=False) for a, b in sorted(set(pairing.values()))]
        steps += [[pair for pair in step if pair] for step in itertools.zip_longest(*across)]
    return steps


def _neighbours(count: int) -> list[Pair]:
    """The pairs to measure: all of them among up to 9, and beyond that those that are close on a ring."""
    pairs = ((a, (a + gap) % count) for a in range(count) for gap in range(1, _MOST_NEIGHBOURS + 1))
    return sorted({(min(a, b), max(a, b)) for a, b in pairs if a != b})


class Communication(Check):
    name = "communication"

    def needs_ranks(self, job: Job, facts: Facts) -> bool:
        return len(job.table) > 1

    def on_ranks(self, job: Job, hosts: Mapping[int, Facts], peers: Peers) -> Any:
        return {"links": _measure_links(job, peers), "groups": _measure_groups(job, peers)}

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        if len(job.table) == 1:
            return Result("the job has one rank", skipped=True)
        speeds = {tuple(link["ranks"]): link["rounds"] for link in measured["links"]}
        notes = list(_slow_link_notes(job, speeds))
        for item in (*measured["links"], *measured["groups"]):
            if not item["correct"]:
                notes.append(Note("failed", f"data was damaged between {named('rank', item['ranks'])}", item["ranks"]))
        notes += _slow_group_notes(job, measured["groups"])
        if job.parallelism.fault(len(job.table)):
            notes.append(Note("warning", "no group was measured: the parallel sizes don't divide the world"))
        medians = [statistics.median(rounds) for rounds in speeds.values()]
        summary = f"links: {len(speeds)}, at {min(medians):,.0f}-{max(medians):,.0f} MB/s"
        if groups := measured["groups"]:
            medians = [statistics.median(group["rounds"]) for group in groups]
            summary += f"; groups: {len(groups)}, at {min(medians):,.0f}-{max(medians):,.0f} MB/s"
        return Result(summary, notes, {key: [_row(item) for item in items] for key, items in measured.items()})


def _row(item: Facts) -> Facts:
    row = {key: value for key, value in item.items() if key in ("kind", "ranks")}
    return row | {"mb_per_s": statistics.median(item["rounds"])}


def _measure_links(job: Job, peers: Peers) -> list[Facts]:
    payload = np.random.default_rng(0).integers(0, 256, _SIZES[-1], dtype=np.uint8)
    buffer = payload.copy()
    steps = schedule(job.table)
    mine: dict[int, Facts] = {}
    for round_number in itertools.count(1):
        for step in steps:
            peers.world.barrier()
            for leader, other in step:
                if peers.rank == leader:
                    link = mine.setdefault(other, {"ranks": [leader, other], "rounds": [], "correct": True})
                    _lead(peers.world, link, payload, buffer)
                elif peers.rank == other:
                    _echo(peers.world, leader, buffer)
        if round_number >= FIRST_ROUNDS:
            links = [link for found in peers.share(list(mine.values())) for link in found]
            speeds = {tuple(link["ranks"]): link["rounds"] for link in links}
            if round_number >= MOST_ROUNDS or not _slow_links(job, speeds):
                break
    return links


def _lead(world: Communicator, link: Facts, payload: Any, buffer: Any) -> None:
    other = link["ranks"][1]
    for size in _SIZES:
        buffer[:size] = 0
        world.send(np.array([size], np.int64), other)
        start = time.perf_counter()
        world.send(payload[:size], other)
        world.receive(size, np.uint8, other, out=buffer[:size])
        seconds = time.perf_counter() - start
        link["correct"] &= np.array_equal(buffer[:size], payload[:size])
        if seconds > _LONG_ENOUGH:
            break
    world.send(np.zeros(1, np.int64), other)
    link["rounds"].append(2 * size / seconds / 1e6)  # the last size: a throttled link lets a small burst through


def _echo(world: Communicator, leader: int, buffer: Any) -> None:
    while size := int(world.receive(1, np.int64, leader)[0]):
        world.send(world.receive(size, np.uint8, leader, out=buffer[:size]), leader)


def _measure_groups(job: Job, peers: Peers) -> list[Facts]:
    size = len(job.table)
    mine = []
    for kind, groups in ({} if job.parallelism.fault(size) else job.parallelism.groups(size)).items():
        ranks = next(group for group in groups if peers.rank in group)
        group = peers.world.group(f"{kind}_{ranks[0]}", ranks)
        data = np.full(_GROUP_BYTES // 4, peers.rank, np.int32)
        correct = bool((group.all_reduce(data) == sum(ranks)).all())
        rounds = []
        for _ in range(MOST_ROUNDS):
            peers.world.barrier()
            start = time.perf_counter()
            group.all_reduce(data)
            rounds.append(data.nbytes / (time.perf_counter() - start) / 1e6)
        mine.append({"kind": kind, "ranks": ranks, "rounds": rounds, "correct": correct})

    merged: dict[tuple[str, int], Facts] = {}
    for item in itertools.chain.from_iterable(peers.share(mine)):
        first = merged.setdefault((item["kind"], item["ranks"][0]), item)
        first["rounds"] = list(map(min, first["rounds"], item["rounds"]))
        first["correct"] &= item["correct"]
    return [merged[key] for key in sorted(merged)]


def _servers(job: Job, ranks: Sequence[int]) -> list[str]:
    return list(dict.fromkeys(job.table.ranks[rank].server_id for rank in ranks))


def _lagging(job: Job, speeds: Mapping[tuple[int, ...], Sequence[float]]) -> dict[tuple[int, ...], float]:
    """The slow links, among those that span as many hosts. The bar is a quartile, as one slow host slows many."""
    classes: dict[int, dict[tuple[int, ...], Sequence[float]]] = defaultdict(dict)
    for ranks, rounds in speeds.items():
        classes[len(_servers(job, ranks))][ranks] = rounds
    found = (laggards(members, job.slow_ratio * _LINK_NOISE, upper_quartile) for members in classes.values())
    return {ranks: usual for slow in found for ranks, usual in slow.items()}


def _slow_links(job: Job, speeds: Mapping[tuple[int, ...], Sequence[float]]) -> dict[tuple[int, ...], str]:
    floor = f"below --min-bandwidth {job.min_bandwidth:g}"
    slow = {pair: floor for pair, rounds in speeds.items() if max(rounds) < job.min_bandwidth}
    return slow | {pair: f"against {usual:,.0f} on links like it" for pair, usual in _lagging(job, speeds).items()}


def _slow_link_notes(job: Job, speeds: Mapping[tuple[int, ...], Sequence[float]]) -> Iterator[Note]:
    slow = _slow_links(job, speeds)
    if len(slow) > 1:
        ranks = set.intersection(*map(set, slow))
        servers = set.intersection(*(set(_servers(job, pair)) for pair in slow))
        if len(ranks) == 1:
            yield Note("failed", f"every slow link ends at {named('rank', ranks)}", list(ranks))
        elif len(servers) == 1 and len(job.table.servers) > 1:
            yield Note("failed", f"every slow link ends on server {servers.pop()}")
    for pair, reason in sorted(slow.items()):
        hosts = _servers(job, pair)
        where = f" ({' to '.join(hosts)})" if len(hosts) > 1 else ""
        link = f"the link between rank {pair[0]} and rank {pair[1]}{where}"
        yield Note("failed", f"{link} is slow: {statistics.median(speeds[pair]):,.1f} MB/s, {reason}", pair)


def _slow_group_notes(job: Job, groups: list[Facts]) -> Iterator[Note]:
    for kind, alike in itertools.groupby(groups, lambda group: group["kind"]):
        speeds = {tuple(group["ranks"]): group["rounds"] for group in alike}
        for ranks, usual in _lagging(job, speeds).items():
            figures = f"{statistics.median(speeds[ranks]):,.1f} MB/s, against {usual:,.0f} in groups like it"
            yield Note("warning", f"the {kind} group of {named('rank', ranks)} is slow: {figures}", ranks)
