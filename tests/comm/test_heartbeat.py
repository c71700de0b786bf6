"""Heartbeats in one process, around a real store on loopback."""

import itertools
import json
import threading
from types import SimpleNamespace

import pytest
from torch.distributed import PrefixStore, TCPStore

from benchmarks._network import free_port
from ge_builder.cluster import Rank, RankTable
from ge_builder.comm.hosts import addresses, heartbeat, roster
from ge_builder.comm.rendezvous.state import RankState
from ge_builder.comm.timeouts import Timeout
from ge_builder.error import CommError
from tests.support.jobs import wait_until


class Hosts:
    def __init__(self, monkeypatch):
        self._monkeypatch, self._port, self.heartbeats = monkeypatch, free_port(), []
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(heartbeat, "atexit", SimpleNamespace(register=lambda *_: None))
        self.new_store()

    def new_store(self):
        self.store = None
        self.store = TCPStore("127.0.0.1", self._port, None, True, wait_for_workers=False)

    def start(self, servers, rank):
        """A rank of a job that has one on each of `servers`, as a new process would join."""
        table = RankTable(Rank(rank, server, 0) for rank, server in enumerate(servers))
        rendezvous = SimpleNamespace(
            state=RankState.of_this_process(table, rank), local_ranks={rank}, states=dict, exit_statuses=dict
        )
        self._monkeypatch.setattr(heartbeat, "_generations", itertools.count())
        self.heartbeats.append(heartbeat.Heartbeat(table, rendezvous, Timeout("HCCL_CONNECT_TIMEOUT", 120)))
        return self.heartbeats[-1]

    def job(self, servers):
        ranks = [self.start(servers, rank) for rank in range(len(servers))]
        wait_until(lambda: {len(rank.states()) for rank in ranks} == {len(servers) - 1})
        return ranks


@pytest.fixture
def hosts(monkeypatch):
    hosts = Hosts(monkeypatch)
    yield hosts
    for one in hosts.heartbeats:
        one.stop(failed=False)


@pytest.mark.parametrize("servers", ["ab", "xyz"], ids=["the same table", "another table"])
def test_a_later_job_leaves_a_running_one_alone_and_waits_for_its_port(hosts, servers):
    first, second = hosts.job("ab")
    late = hosts.start(servers, 1)
    wait_until(lambda: "holds that port" in str(late.remarks([0])))
    second.post(RankState(**vars(second._rendezvous.state) | {"left": "exited"}))
    wait_until(lambda: first.states()[1].left)
    first.check([1])
    assert late.states() == {}

    first.stop(failed=False), second.stop(failed=False)
    hosts.new_store()
    master = hosts.start(servers, 0)
    wait_until(lambda: 0 in late.states() and 1 in master.states())
    late.check([0])


def test_node_0_leaves_loopback_for_the_address_at_which_the_others_reach_it(hosts, monkeypatch):
    monkeypatch.setattr(addresses, "_is_own", lambda text: text == "192.0.2.1")
    master = hosts.start("abc", 0)
    table, store = master._table, PrefixStore(master.prefix, hosts.store)
    for rank, reached_at in {1: "198.51.100.9", 2: "192.0.2.1"}.items():  # the first is a proxy's
        state = RankState.of_this_process(table, rank)
        store.set(roster.key_of(state), json.dumps([0, vars(state), [], []]))
        store.append("roster", roster.entry(state, 3, reached_at))
    wait_until(lambda: len(master.states()) == 2)
    assert master.address == "192.0.2.1"


def test_two_hosts_that_claim_one_node_are_told_the_option(hosts):
    one, _ = hosts.start("ab", 1), hosts.start("ab", 1)
    with pytest.raises(CommError, match=r"(?s)two processes claim rank 1.*--node-rank"):
        wait_until(lambda: one.check([0]))


def test_a_host_that_is_cut_off_from_the_master_does_not_blame_a_third(hosts):
    _, cut_off, _ = hosts.job("abc")
    mended = threading.Event()
    cut_off._send = lambda *_: mended.wait(60)
    try:
        remarks = wait_until(lambda: cut_off.states() and "host a" in str(found := cut_off.remarks([0, 2])) and found)
    finally:
        mended.set()
    assert "host c" not in str(remarks)
