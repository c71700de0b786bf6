"""Reading: real files, files as people save them, limits, and the table's own interface."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ge_builder.cluster import Rank, RankTable, logical_device_id, rank_environment, text, visible_devices
from ge_builder.cluster.tables import reading
from ge_builder.error import InvalidValueError, PortabilityWarning, RankTableError
from tests.support.driver import saved, v1_document
from tests.support.environment import ROOT, shared

CLEAN = json.dumps(v1_document({"主机//a#": {4: "192.0.2.4", 5: "192.0.2.5"}}), indent=2, ensure_ascii=False)
RANKS = (Rank(0, "主机//a#", 4, "192.0.2.4"), Rank(1, "主机//a#", 5, "192.0.2.5"))


def written(content):
    Path("table.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "table.json"


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_the_shipped_tables(count):
    path = ROOT / f"rank_table/a2/rank_table_{count}p.json"
    assert RankTable.validate(path) == []
    assert [(rank.rank_id, rank.device_id) for rank in RankTable.load(path)] == [(k, k) for k in range(count)]


@pytest.mark.parametrize(
    "content",
    [CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), CLEAN.encode("utf-8-sig"), f"\n  {CLEAN} \n\n"],
    ids=["crlf", "cr", "bom", "padding"],
)
def test_what_hccl_accepts_too_loads_in_silence(content):
    assert RankTable.load(written(content)).ranks == RANKS


SLIPS = {
    "line comment": (CLEAN.replace('"completed",', '"completed", // 状态, "x"'), "line 3: JSON has no comments"),
    "block comment": (CLEAN.replace("{", "/* a\n, ] */{", 1), "comments"),
    "hash comment": ("# it's mine\n" + CLEAN, "comments"),
    "trailing comma": (CLEAN.replace('.5"', '.5", // last'), "trailing comma"),
    "utf-16": (CLEAN.encode("utf-16"), "UTF-16"),
    "utf-16 without a mark": (CLEAN.encode("utf-16-be"), "UTF-16"),
    "gbk": (CLEAN.encode("gbk"), "only UTF-8"),
    "numbers": (CLEAN.replace('"4"', "4").replace('"rank_id": "1"', '"rank_id": 1.0'), 'write "4"'),
    "spaces in values": (CLEAN.replace('"4"', '" 4 "').replace('.5"', '.5 "'), "stray spaces"),
    "spaces in keys": (CLEAN.replace('"rank_id"', '"Rank_ID "'), 'write "rank_id"'),
    "plural key": (CLEAN.replace('"device"', '"devices"'), 'write "device"'),
    "single quotes": (CLEAN.replace('"', "'"), "double quotes"),
    "curly quotes": (CLEAN.replace('"4"', "“4”"), "double quotes"),
    "wide punctuation": (CLEAN.replace('"1.0",', '"1.0"，'), "full-width"),
    "web indentation": (CLEAN.replace("  ", "\xa0 "), "plain spaces"),
    "code fence": (f"```json\n{CLEAN}\n```\n", "code fence"),
    "wrong version": (CLEAN.replace('"1.0"', '"2.0"'), 'write "version": "1.0"'),
    "no version": (CLEAN.replace('"version": "1.0",', ""), "version: is missing"),
    "wrong count": (CLEAN.replace('"server_count": "1"', '"server_count": "2"'), "says 2"),
    "capital status": (CLEAN.replace("completed", "Completed"), 'write "completed"'),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_plain_slip_is_forgiven_with_a_warning(slip):
    content, message = SLIPS[slip]
    with pytest.warns(PortabilityWarning, match=message):
        table = RankTable.load(written(content))
    assert table.ranks == RANKS
    assert table.fingerprint == RankTable(RANKS).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("[1]", "JSON object"),
        ('{"name": "x"}', "no rank table"),
        (CLEAN[:150], "cut short"),
        (CLEAN.replace('"completed",', '"completed"'), "line 4, column 3"),
        (CLEAN.replace('"rank_id": "1"', '"rank_id": "0"'), "duplicate"),
        (CLEAN.replace('"rank_id": "1"', '"rank_id": "2"'), r"missing: 1"),
        (CLEAN.replace('"rank_id": "1"', '"rank_id": true'), "not a whole number"),
        (CLEAN.replace('"5"', '"4"'), "duplicate"),
        (CLEAN.replace('"5"', "5.5"), "not a whole number"),
        (CLEAN.replace('"5"', '"-5"'), "not a whole number"),
        (CLEAN.replace('"5"', "NaN"), r"device\[1\].device_id"),
        (CLEAN.replace('"5"', "9" * 5000), "too large"),
        (CLEAN.replace('"5"', '"5", "device_id": "6"'), "stands twice"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (CLEAN.encode("utf-16")[:-1], "damaged"),
        ("[" * 100_000, "nested deeper"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "text",
)
def test_what_is_ambiguous_is_refused(content, message):
    with pytest.raises(RankTableError, match=message):
        RankTable.load(written(content))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("unit", ['"\\', "/*", "'", "“", ", "])
def test_unclosed_text_does_not_make_the_scan_quadratic(unit):
    with pytest.raises(RankTableError, match="not JSON"):
        RankTable.load(written("{" + unit * 100_000))


def test_files_without_an_end_are_refused(monkeypatch):
    with open("huge.json", "wb") as file:
        file.truncate(1 << 34)
    for path in ("huge.json", "/dev/zero"):
        with pytest.raises(RankTableError, match="limit of 64 MiB"):
            RankTable.load(path)
    os.mkfifo("pipe.json")
    monkeypatch.setattr(text, "_PIPE_SECONDS", 0.2)
    with pytest.raises(RankTableError, match="did not end"):
        RankTable.load("pipe.json")


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, child in children for place in ((*path, key), *places(child, (*path, key)))]


@pytest.mark.parametrize("name", ["v2_2p", "legacy_lab_2p", "mindie_2x8", "v1_16p_masked_ips_clusters"])
@given(data=st.data())
def test_no_value_in_any_place_crashes_the_reader_or_the_writers(name, data):
    document = json.loads(shared(f"fixtures/rank_tables/{name}.json").read_text())
    *parents, key = data.draw(st.sampled_from(places(document)))
    holder = document
    for parent in parents:
        holder = holder[parent]
    holder[key] = data.draw(st.sampled_from([None, True, -1, 1.5, "", "\ud800", "x", [], {}, [[]], [{}], {"a": []}]))
    path = saved(document)
    refused = any(finding.is_error for finding in RankTable.validate(path))
    try:
        table = RankTable.load(path, warn=False)
    except RankTableError:
        assert refused
        return
    table.save("again.json")
    assert RankTable.load("again.json", warn=False).fingerprint == table.fingerprint


def test_a_modelarts_folder_is_waited_for_through_a_half_written_file():
    file = saved({"status": "initializing"}, "jobstart_hccl.json")

    def platform():
        for content in (CLEAN[:50], CLEAN):
            time.sleep(0.3)
            file.write_text(content, encoding="utf-8")

    writer = threading.Thread(target=platform)
    writer.start()
    table = RankTable.load(".", wait=60)
    writer.join()
    assert (table.ranks, table.path) == (RANKS, file)


def test_the_wait_has_a_deadline():
    path = saved({"status": "initializing"})
    with pytest.raises(RankTableError, match="pending"):
        RankTable.load(path)
    with pytest.raises(RankTableError, match=r"initializing\) after 0.2 s"):
        RankTable.load(path, wait=0.2)


def test_cloud_ranks_follow_the_server_id_as_text_then_the_device_as_a_number():
    instances = [
        {"pod_name": f"pod-{k}", "server_id": server, "devices": [{"device_id": d, "device_ip": ""} for d in "71"]}
        for k, server in enumerate(["10.0.0.9", "10.0.0.10"])
    ]
    group = {"group_name": "", "device_count": "4", "instance_count": "2", "instance_list": instances}
    table = RankTable.load(saved({"status": "completed", "group_count": "1", "group_list": [group]}))
    assert [(rank.pod_name, rank.device_id) for rank in table] == [
        ("pod-1", 1),
        ("pod-1", 7),
        ("pod-0", 1),
        ("pod-0", 7),
    ]
    assert table.servers == ("10.0.0.10", "10.0.0.9")
    assert [rank.rank_id for rank in table.ranks_on("10.0.0.9")] == [2, 3]


def test_a_lab_table_without_deploy_mode_keeps_its_stated_ranks():
    document = json.loads(RankTable.local([1, 0]).to_json("legacy-lab"))
    del document["deploy_mode"]
    with pytest.warns(PortabilityWarning, match="deploy_mode"):
        assert [rank.device_id for rank in RankTable.load(saved(document))] == [1, 0]


def test_a_version_2_pod_is_split_into_servers_where_device_ids_start_again():
    document = json.loads(shared("fixtures/rank_tables/v2_2p.json").read_text())
    assert RankTable.load(saved(document)).servers == ("az0-rack0",)
    document["rank_list"][1]["device_id"] = 0
    assert RankTable.load(saved(document)).servers == ("az0-rack0", "az0-rack0-1")


@pytest.mark.parametrize(("name", "cause"), [("v1_16p_same_server_id", "twice"), ("v2_4p_string_count", "device_id")])
def test_a_table_that_can_be_listed_may_still_not_be_run(name, cause):
    path = shared(f"fixtures/rank_tables/{name}.json")
    assert reading.read(path).entries
    with pytest.raises(RankTableError, match=cause):
        RankTable.load(path)


def test_the_fingerprint_tells_jobs_apart():
    tables = [RankTable.local([0, 1]), RankTable.local([1, 0]), RankTable.local([0, 1], "other")]
    assert len({table.fingerprint for table in tables}) == 3


@pytest.mark.parametrize(("devices", "message"), [([], "at least one"), ([1, 1], "twice"), ([-1], "0 or more")])
def test_a_local_table_checks_its_devices(devices, message):
    with pytest.raises(RankTableError, match=message):
        RankTable.local(devices)


def test_visible_devices_are_counted_from_zero():
    environ = {"ASCEND_RT_VISIBLE_DEVICES": "4,5,10"}
    assert [logical_device_id(device, environ) for device in (4, 5, 10)] == [0, 1, 2]
    assert logical_device_id(4, {}) == 4
    assert rank_environment(RankTable.local([4, 10]), 1, "t.json", environ) == {
        "RANK_TABLE_FILE": os.path.abspath("t.json"),
        "RANK_SIZE": "2",
        "RANK_ID": "1",
        "DEVICE_ID": "2",
        "ASCEND_DEVICE_ID": "2",
    }
    with pytest.raises(RankTableError, match="device 0 is hidden"):
        logical_device_id(0, environ)


@pytest.mark.parametrize(("value", "fix"), [("1,0", "0,1"), ("1, 2", "1,2"), ("1,1", "1"), ("0-3", "ids such as")])
def test_a_list_that_cann_would_misread_is_refused(value, fix):
    with pytest.raises(InvalidValueError, match=f"write {fix}"):
        visible_devices({"ASCEND_RT_VISIBLE_DEVICES": value})
