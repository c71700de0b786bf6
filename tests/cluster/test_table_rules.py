"""Each of HCCL's rules, broken alone in a table that is otherwise valid."""

import json
import re

import pytest

from ge_builder.cluster import RankTable
from tests.support.driver import saved, v1_document
from tests.support.environment import shared

GONE = object()
SERVERS = {"a": {0: "192.0.2.1", 1: "192.0.2.2"}, "b": {0: "192.0.2.3", 1: "192.0.2.4"}}
DEVICE = "server_list[1].device[1]"
GROUP = "group_list[0]"
LEVEL = "rank_list[0].level_list[0]"
ADDRESS, SECOND = (f"{LEVEL}.rank_addr_list[{index}]" for index in range(2))


def v1():
    document = v1_document(SERVERS)
    document["server_list"][0]["host_ip"] = "198.51.100.1"
    return document


def v12():
    document = v1_document(SERVERS, "1.2")
    for device in (device for server in document["server_list"] for device in server["device"]):
        device |= {"super_device_id": device["rank_id"], "host_port": f"2000{device['device_id']}"}
    document["server_list"][1]["device"][1] |= {"backup_device_ip": "192.0.2.3", "backup_device_port": "16667"}
    return document | {"super_pod_list": [{"super_pod_id": "0", "server_list": [{"server_id": s} for s in "ab"]}]}


def v2():
    address = {"addr_type": "EID", "addr": "0f" * 16, "ports": ["0/4"]}
    level = {"net_layer": 0, "net_instance_id": "r0", "net_type": "TOPO_FILE_DESC", "rank_addr_list": [address]}
    rank = {"rank_id": 0, "device_id": 0, "local_id": 0, "level_list": [level]}
    return {"version": "2.0", "rank_count": 1, "rank_list": [rank]}


def v2_pair():
    document = v2()
    (first,) = document["rank_list"]
    first["level_list"][0]["rank_addr_list"].append({"addr_type": "IPV4", "addr": "192.0.2.1", "ports": ["0/5"]})
    second = json.loads(json.dumps(first)) | {"rank_id": 1, "device_id": 1, "local_id": 1}
    return document | {"rank_count": 2, "rank_list": [first, second]}


def lab():
    return json.loads(RankTable.load(saved(v1())).to_json("legacy-lab"))


def cloud():
    return json.loads(RankTable.load(saved(v1())).to_json("legacy-cloud"))


def changed(document, place, value):
    *parents, key = (int(word) if word.isdigit() else word for word in re.findall(r"\w+", place))
    holder = document
    for parent in parents:
        holder = holder[parent]
    if value is GONE:
        del holder[key]
    else:
        holder[key] = value
    return document


def errors(document, name="table.json"):
    return [finding for finding in RankTable.validate(saved(document, name)) if finding.is_error]


@pytest.mark.parametrize("make", [v1, v12, v2, v2_pair, lab, cloud])
def test_the_unbroken_tables_have_no_finding(make):
    assert RankTable.validate(saved(make())) == []


@pytest.mark.parametrize(
    ("make", "place", "value"),
    [
        (v1, "status", GONE),
        (v1, "version", "1.1"),
        (v1, "version", 1.0),
        (v1, "server_count", "3"),
        (v1, "server_list[1].server_id", "a"),
        (v1, "server_list[1].server_id", "x" * 65),
        (v1, "server_list[1].server_id", ""),
        (v1, "server_list[1].host_ip", "reserve"),
        (v1, "server_list[1].host_ip", "2001:db8::1"),
        (v1, "server_list[1].device", []),
        (v1, f"{DEVICE}.rank_id", 3),
        (v1, f"{DEVICE}.rank_id", "4"),
        (v1, f"{DEVICE}.rank_id", "0"),
        (v1, f"{DEVICE}.rank_id", "0x3"),
        (v1, f"{DEVICE}.device_id", "0"),
        (v1, f"{DEVICE}.device_id", GONE),
        (v1, f"{DEVICE}.device_ip", GONE),
        (v1, f"{DEVICE}.device_ip", ""),
        (v1, f"{DEVICE}.device_ip", "x.x.x.x"),
        (v1, f"{DEVICE}.device_ip", "192.0.2.1"),
        (v1, f"{DEVICE}.device_ip", "2001:db8::1"),
        (v1, f"{DEVICE}.device_port", "65536"),
        (v12, f"{DEVICE}.super_device_id", GONE),
        (v12, f"{DEVICE}.super_device_id", "0"),
        (v12, f"{DEVICE}.host_port", "20000"),
        (v12, f"{DEVICE}.backup_device_port", "16666"),
        (v12, "super_pod_list[0].super_pod_id", ""),
        (v12, "super_pod_list[0].server_list[1].server_id", "c"),
        (v12, "super_pod_list[0].server_list[1].server_id", "a"),
        (v2, "rank_count", 2),
        (v2, "rank_list[0].rank_id", "0"),
        (v2, "rank_list[0].local_id", 65),
        (v2, f"{LEVEL}.net_layer", 1),
        (v2, f"{LEVEL}.net_type", "CLOS"),
        (v2, f"{LEVEL}.rank_addr_list[0].addr", "192.0.2.1"),
        (v2, f"{LEVEL}.rank_addr_list[0].ports", [4]),
        (v1, "server_list[1].host_ip", ""),
        (v1, "server_list[1].server_id", "机" * 22),
        (v1, f"{DEVICE}.device_id", "32"),
        (v1, f"{DEVICE}.device_ip", "192.0.2.8,192.0.2.9"),
        (v1, f"{DEVICE}.device_port", ""),
        (v1, f"{DEVICE}.device_vnic_port", "65536"),
        (v1, f"{DEVICE}.net_position", 1),
        (v12, f"{DEVICE}.backup_device_ip", "192.0.2.4"),
        (v12, "super_pod_list[0].super_pod_id", "p" * 128),
        (v2, "detour", True),
        (v2, f"{LEVEL}.net_instance_id", ""),
        (v2, f"{LEVEL}.net_attr", 0),
        (v2, f"{ADDRESS}.addr", ""),
        (v2, f"{ADDRESS}.ports", []),
        (v2, f"{ADDRESS}.ports", [""]),
        (v2, f"{ADDRESS}.ports", ["p" * 33]),
        (v2, f"{ADDRESS}.plane_id", "p" * 1025),
        (v2, f"{ADDRESS}.backup_addr", ["192.0.2.9"]),
        (v2, "rank_list[0].control_plane", "192.0.2.9"),
        (v2_pair, "rank_list[1].local_id", 0),
        (v2_pair, "rank_list[1].level_list[0].rank_addr_list", []),
        (v2_pair, f"{SECOND}.ports", ["0/4"]),
        (v2_pair, f"{SECOND}.backup_addr", ["2001:db8::1"]),
        (cloud, f"{GROUP}.instance_list[1].pod_name", "p" * 128),
        (lab, "version", "1.0"),
        (lab, "group_count", "2"),
        (lab, f"{GROUP}.instance_list[1].devices[0].device_ip", "192.0.2.8,192.0.2.9"),
        (lab, "para_plane_nic_location", "host"),
        (lab, f"{GROUP}.group_name", GONE),
        (lab, f"{GROUP}.device_num", "8"),
        (lab, f"{GROUP}.server_num", "1"),
        (lab, f"{GROUP}.instance_list[1].rank_id", "0"),
        (lab, f"{GROUP}.instance_list[1].devices[0].device_ip", GONE),
        (cloud, f"{GROUP}.device_count", "3"),
        (cloud, f"{GROUP}.instance_count", "1"),
        (cloud, f"{GROUP}.instance_list[1].pod_name", "worker-0"),
        (cloud, f"{GROUP}.instance_list[1].devices[1].device_id", "8"),
    ],
)
def test_a_broken_rule_is_named_at_its_place(make, place, value):
    found = errors(changed(make(), place, value))
    assert place in [finding.place for finding in found], found


@pytest.mark.parametrize(
    ("make", "place", "value"),
    [
        (v1, "server_count", GONE),
        (v1, "anything", [{"else": 1}]),
        (v1, f"{DEVICE}.device_ip", "192.0.2.8,"),
        (v1, f"{DEVICE}.device_id", "31"),
        (v2, "detour", "true"),
        (v2, f"{ADDRESS}.ports", ["0/4"] * 17),
        (v2_pair, f"{SECOND}.backup_addr", ["192.0.2.9"]),
        (v2_pair, "rank_list[1].control_plane", {"addr_type": "IPV4", "addr": "192.0.2.9", "listen_port": 8000}),
        (v12, f"{DEVICE}.device_ip", GONE),
        (lab, f"{GROUP}.instance_list[1].devices[0].device_ip", ""),
    ],
)
def test_what_hccl_allows_is_no_error(make, place, value):
    assert errors(changed(make(), place, value)) == []


def test_every_fault_is_found_at_once():
    faults = {"server_count": "5", "server_list[0].device[0].rank_id": "7", f"{DEVICE}.device_ip": "-.-.-.-"}
    document = v1()
    for place, value in faults.items():
        changed(document, place, value)
    assert {finding.place for finding in errors(document, "table.txt")} == {*faults, "file name"}


def test_what_is_merely_unsupported_warns():
    document = v1_document({"a": {0: "192.0.2.1", 1: "192.0.2.2"}, "127.0.0.1": {0: "192.0.2.3"}})
    changed(changed(document, "server_list[0].device[1].rank_id", "2"), "server_list[1].device[0].rank_id", "1")
    findings = RankTable.validate(saved(document))
    assert not any(finding.is_error for finding in findings)
    for words in ("loopback", "unequal", "not contiguous"):
        assert words in " ".join(map(str, findings))


def test_two_variables_make_addresses_necessary(monkeypatch):
    monkeypatch.setenv("HCCL_INTER_HCCS_DISABLE", "TRUE")
    assert "HCCL_INTER_HCCS_DISABLE" in str(*errors(changed(v12(), f"{DEVICE}.device_ip", GONE)))
    monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", "1")
    assert "HCCL_INTRA_ROCE_ENABLE" in str(*errors(v1_document({"a": {0: "192.0.2.1", 1: None}})))


def test_the_only_instance_of_a_cloud_table_may_have_any_address():
    document = json.loads(RankTable.local([0]).to_json("legacy-cloud"))
    assert errors(changed(document, f"{GROUP}.instance_list[0].devices[0].device_ip", "x.x.x.x")) == []


def test_one_fault_among_16384_ranks():
    servers = {f"s{s}": {d: f"10.{s >> 8}.{s & 255}.{d + 1}" for d in range(8)} for s in range(2048)}
    servers["s2047"][7] = "10.0.0.1"
    assert [finding.place for finding in errors(v1_document(servers))] == ["server_list[2047].device[7].device_ip"]


def test_a_spare_npu_stands_in_for_one_that_is_gone():
    def places(*ranks):
        document = v2_pair()
        for rank, more in zip(document["rank_list"], ranks, strict=True):
            rank |= more
        return [finding.place for finding in errors(document)]

    spare = {"local_id": 64, "replaced_local_id": 1}
    assert places({}, spare) == []
    assert places({}, {"local_id": 64}) == places({"local_id": 1}, spare) == ["rank_list[1].replaced_local_id"]
    assert set(places(spare, spare)) == {"rank_list[1].local_id"}


def test_every_device_may_have_two_addresses_but_no_space_between_them():
    assert errors(v1_document({"a": {0: "192.0.2.1,192.0.2.2", 1: "192.0.2.3,192.0.2.4"}})) == []
    assert "stray spaces" in str(*errors(v1_document({"a": {0: "192.0.2.1, 192.0.2.2"}})))


def test_the_hosts_network_cards_need_every_host_ip():
    by_position = changed(v1(), f"{DEVICE}.net_position", "host")
    by_absence = changed(
        changed(v12(), "server_list[0].host_ip", "198.51.100.1"), "server_list[0].device[0].device_ip", GONE
    )
    for document in (by_position, by_absence):
        assert [finding.place for finding in errors(document)] == ["server_list[1].host_ip"]


def test_a_table_that_only_hccl_refuses_still_loads():
    paths = sorted(shared("cases/cluster/tables").glob("*.json"))
    assert len(paths) >= 6
    for path in paths:
        with pytest.warns(UserWarning, match="HCCL would refuse it"):
            assert len(RankTable.load(path)) in (2, 4)
