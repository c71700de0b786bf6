import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from ge_builder.cli import _group
from ge_builder.cluster.sources import hccn
from tests.support.driver import hccn_tool, saved, server_with, v1_document
from tests.support.environment import shared
from tests.support.processes import execute

DIALECTS = ["v1.0", "v1.2", "legacy-lab", "legacy-cloud"]


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(hccn, "DEFAULT_CONF", Path("etc-hccn.conf"))
    monkeypatch.setattr(hccn, "_DRIVER_TOOLS", "absent")


def rank_table(*arguments, status=0, **variables):
    result = CliRunner().invoke(_group, ["rank-table", *map(str, arguments)], env=variables, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def shown(path, *keys):
    ranks = json.loads(rank_table("show", "--json", path).stdout)["ranks"]
    return [[rank[key] for key in keys or ("rank_id", "server_id", "device_id")] for rank in ranks]


def fixture(name):
    return shared(f"fixtures/rank_tables/{name}")


def expectations():
    return json.loads(fixture("expected.json").read_text())


def test_every_real_file_gives_what_is_expected():
    assert set(expectations()) == {path.name for path in fixture("").glob("*.json")} - {"expected.json"}
    for name, expected in expectations().items():
        result = rank_table("show", "--json", fixture(name), status=0 if expected["ranks"] else 1)
        assert json.loads(result.stdout)["dialect"] == expected["dialect"], name
        if expected["ranks"]:
            assert shown(fixture(name)) == expected["ranks"], name
            assert ("HCCL would refuse" in result.stderr) != expected["valid"], name
        else:
            assert expected["dialect"] in result.stderr.replace(name, "")
        rank_table("validate", fixture(name), status=0 if expected["valid"] else 1)


def test_show_prints_columns_and_keeps_control_characters_off_the_terminal():
    lines = rank_table("show", saved(v1_document({"a\x1b[2J": {4: None}}))).stdout.splitlines()
    assert [line.split() for line in lines[1:]] == [["rank_id", "server_id", "device_id"], ["0", "a\\x1b[2J", "4"]]


def test_validate_gives_the_place_and_the_fix():
    path = saved(v1_document({"a": {0: "x.x.x.x"}}) | {"server_count": 1})
    assert rank_table("validate", path, status=1).stdout.splitlines()[0] == (
        'error: server_count: is the number 1, not a string; write "1"'
    )
    answer = json.loads(rank_table("validate", "--json", path, status=1).stdout)
    assert [f["place"] for f in answer["findings"]] == ["server_count", "server_list[0].device[0].device_ip"]
    assert "absent.json" in rank_table("validate", "absent.json", status=1).stderr


def test_generate_from_a_list_writes_no_placeholder():
    document = json.loads(rank_table("generate", "--devices", "10,1-2", "--server-id", "a").stdout)
    assert document == v1_document({"a": {1: None, 2: None, 10: None}})


@pytest.mark.parametrize(
    ("devices", "message"), [("4,4", "twice"), ("a", "can't read"), ("3-1", "can't"), ("", "can't")]
)
def test_generate_refuses_a_bad_list(devices, message):
    assert message in rank_table("generate", "--devices", devices, "-o", "out.json", status=1).stderr
    assert not Path("out.json").exists()


def test_generate_asks_the_driver_and_falls_back_on_its_file():
    path = server_with({2: "OK", 10: "OK", 11: "OK", 12: "OK"}, {2: "192.0.2.2", 10: "192.0.2.10"})
    hccn.DEFAULT_CONF.write_text("address_10=192.0.2.99\naddress_11=192.0.2.11\n")
    result = rank_table("generate", "--server-id", "a", PATH=path)
    assert json.loads(result.stdout) == v1_document(
        {"a": {2: "192.0.2.2", 10: "192.0.2.10", 11: "192.0.2.11", 12: None}}
    )
    assert "192.0.2.99" in result.stderr and "no address for device 12" in result.stderr


def test_generate_from_one_named_source():
    Path("hccn.conf").write_text("address_10=192.0.2.10\naddress_2=192.0.2.2\n")
    rank_table("generate", "--hccn-conf", "hccn.conf", "-o", "conf.json")
    rank_table(
        "generate", "--hccn-tool", hccn_tool({2: "192.0.2.2", 10: "192.0.2.10"}), "--devices", "2,10", "-o", "t.json"
    )
    for name in ("conf.json", "t.json"):
        assert shown(name, "device_id", "device_ip") == [[2, "192.0.2.2"], [10, "192.0.2.10"]]


def test_generate_from_workers_in_their_order():
    for worker in range(11):
        Path(f"npu_{worker}.info").write_text(
            f"ip=1:192.0.2.{worker + 50},0:192.0.2.{worker + 1}\nhost=10.0.0.{worker}"
        )
    arguments = ["generate", "--npu-info", ".", "--workers", 11, "-o", "out.json"]
    rank_table(*arguments, "--to", "legacy-lab")
    assert shown("out.json") == [[rank, f"10.0.0.{rank // 2}", rank % 2] for rank in range(22)]
    assert "--sort" in rank_table(*arguments, "--to", "legacy-cloud", status=1).stderr
    rank_table(*arguments, "--to", "legacy-cloud", "--sort", DLWS_JOB_ID="job")
    assert shown("out.json", "server_id", "pod_name")[4] == ["10.0.0.10", "job-worker-10"]
    rank_table("validate", "out.json")


def test_several_servers_need_every_address():
    Path("npu_0.info").write_text("ip=0:192.0.2.1,1:\nhost=a")
    rank_table("generate", "--npu-info", ".")
    Path("npu_1.info").write_text("ip=2:x.x.x.x,3:0.0.0.0\nhost=b")
    error = rank_table("generate", "--npu-info", ".", "-o", "out.json", status=1).stderr
    assert "server a: device 1\n" in error and "server b: device 2, 3\n" in error
    assert not Path("out.json").exists()


def test_merge_renumbers_and_keeps_a_server_together():
    late = v1_document({"a": {0: "192.0.2.2"}}) | {"owner": "me"}
    late["server_list"][0]["device"][0]["rank_id"] = "8"
    files = [saved(v1_document({"b": {4: "192.0.2.1"}}), "1.json"), saved(late, "2.json")]
    rank_table("merge", *files, saved(v1_document({"b": {5: "192.0.2.3"}})), "-o", "out.json")
    expected = v1_document({"b": {4: "192.0.2.1", 5: "192.0.2.3"}, "a": {0: "192.0.2.2"}}) | {"owner": "me"}
    assert json.loads(Path("out.json").read_text()) == expected


@pytest.mark.parametrize("other", [{"a": {0: "192.0.2.2"}}, {"b": {1: "192.0.2.1"}}])
def test_merge_refuses_a_device_that_appears_twice(other):
    files = saved(v1_document({"a": {0: "192.0.2.1"}}), "1.json"), saved(v1_document(other))
    assert "appears twice" in rank_table("merge", *files, status=1).stderr


def test_merge_joins_super_pods():
    for number, server in enumerate("ab"):
        document = v1_document({server: {0: None}}, "1.2")
        document["server_list"][0]["device"][0]["super_device_id"] = str(number)
        saved(document | {"super_pod_list": [{"super_pod_id": "7", "server_list": [{"server_id": server}]}]}, server)
    rank_table("merge", "a", "b", "-o", "out.json")
    rank_table("validate", "out.json")
    assert shown("out.json", "server_id", "super_pod_id") == [["a", "7"], ["b", "7"]]


def test_merge_keeps_version_2():
    original = json.loads(fixture("v2_2p.json").read_text())
    halves = [saved(original | {"rank_list": [rank]}, f"{k}.json") for k, rank in enumerate(original["rank_list"])]
    assert json.loads(rank_table("merge", *halves).stdout) == original
    assert "A5" in rank_table("merge", halves[0], fixture("v1_8p.json"), status=1).stderr


@pytest.mark.parametrize("dialect", DIALECTS)
def test_convert_keeps_the_ranks_of_real_files_and_gives_valid_tables(dialect):
    for name, expected in expectations().items():
        if expected["dialect"] != "v2.0" and (expected["valid"] or "comments" in name):
            rank_table("convert", fixture(name), "--to", dialect, "-o", "out.json")
            assert shown("out.json") == expected["ranks"], name
            assert shown("out.json", "device_ip") == shown(fixture(name), "device_ip"), name
            verdict = json.loads(rank_table("validate", "--json", "out.json").stdout)
            assert verdict["dialect"] in (dialect, "mindie"), name


@pytest.mark.parametrize("dialect", DIALECTS)
def test_unknown_keys_survive_a_round_trip(dialect):
    source = fixture("v1_16p_masked_ips_clusters.json")
    assert "not an IP address" in rank_table("convert", source, "--to", dialect, "-o", "out.json").stderr
    back = json.loads(rank_table("convert", "out.json", "--to", "v1.0").stdout)
    for server in back["server_list"]:
        server.pop("pod_name", None)
    assert back == json.loads(source.read_text())


@pytest.mark.parametrize(
    ("devices", "dialect", "reason"),
    [
        ((1, 0), "legacy-cloud", "from rank 1 to rank 0"),
        ((8,), "legacy-cloud", "0-7"),
        ((0, 1, 2), "legacy-lab", "3 dev"),
    ],
)
def test_convert_says_why_it_can_not(devices, dialect, reason):
    path = saved(v1_document({"a": dict.fromkeys(devices)}))
    before = path.read_bytes()
    assert reason in rank_table("convert", path, "--to", dialect, "-o", path, status=1).stderr
    assert path.read_bytes() == before


def test_env_is_safe_to_eval():
    path = saved(v1_document({"a": {4: None, 5: None}}), "it's $(touch x) `here`.json")
    script = 'eval "$(ge-builder rank-table env "$1" --rank 1)"; printenv RANK_TABLE_FILE RANK_ID RANK_SIZE DEVICE_ID'
    done = execute("bash", "-c", script, "bash", path, ASCEND_RT_VISIBLE_DEVICES="3,4,5")
    assert done.stdout.splitlines() == [os.path.abspath(path), "1", "2", "2"]
    assert "no rank 2" in rank_table("env", path, "--rank", 2, status=1).stderr
    assert "no rank -1" in rank_table("env", path, "--rank", -1, status=1).stderr
