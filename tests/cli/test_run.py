"""What `ge-builder run` starts, and with which variables."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks._network import free_port
from ge_builder.cluster import Rank, RankTable
from ge_builder.cluster.launcher import launch, rank_command
from ge_builder.cluster.placement import local_table, place
from ge_builder.error import GeError
from tests.support.boards import WITH_CANN, machine_with
from tests.support.jobs import launched
from tests.support.processes import cli, execute, script

REPORT = """
    import json, os, stat, sys
    folder = os.environ["GE_BUILDER_JOB_DIR"]
    seen = dict(os.environ, argv=sys.argv, path0=sys.path[0], mode=stat.S_IMODE(os.stat(folder).st_mode))
    seen["table"] = open(os.environ["RANK_TABLE_FILE"]).read()
    json.dump(seen, open(f"seen_{os.environ['RANK_ID']}.json", "w"))
"""


def seen_by_ranks(*options, arguments=(), **variables):
    cli("run", *options, script(REPORT), *arguments, **variables)
    return [json.loads(path.read_text()) for path in sorted(Path().glob("seen_*.json"))]


def values(seen, names):
    return [" ".join(rank[name] for name in names.split()) for rank in seen]


def two_hosts():
    """Interleaved, so that neither a local rank nor a device id can be mistaken for a rank."""
    places = [("b", 4, "192.0.2.1"), ("a", 2, "192.0.2.2"), ("b", 5, "192.0.2.3"), ("a", 3, "192.0.2.4")]
    RankTable(Rank(rank_id, *where) for rank_id, where in enumerate(places)).save("hosts.json")
    return "hosts.json"


def test_each_rank_gets_its_variables_and_arguments(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    arguments = ["out_{rank}_{device_id}", '{"rank": {0}}', "-n", "5", "--", "-h", "a b; $c", "图"]
    seen = seen_by_ranks("-n", 2, arguments=arguments, RANK_ID=7, MASTER_ADDR="stale.invalid", NODE_RANK=3)
    assert values(seen, "RANK_ID RANK LOCAL_RANK DEVICE_ID ASCEND_DEVICE_ID") == ["0 0 0 0 0", "1 1 1 1 1"]
    assert values(seen, "RANK_SIZE WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR") == ["2 2 2 0 127.0.0.1"] * 2
    assert seen[0]["MASTER_PORT"] == seen[1]["MASTER_PORT"]
    assert seen[1]["argv"] == [os.path.abspath("script.py"), "out_1_1", *arguments[1:]]
    assert seen[1]["path0"] == os.getcwd()
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert values(seen, "OMP_NUM_THREADS OPENBLAS_NUM_THREADS") == [f"{share} {share}"] * 2
    (server,) = json.loads(seen[0]["table"])["server_list"]
    assert [(device["rank_id"], device["device_id"]) for device in server["device"]] == [("0", "0"), ("1", "1")]


def test_the_jobs_folder_is_private_short_and_removed():
    long = Path("t" * 120).resolve()
    long.mkdir()
    (seen,) = seen_by_ranks(TMPDIR=long, RANK_TABLE_FILE="ignored.json")
    assert (seen["RANK_SIZE"], seen["mode"]) == ("1", 0o700)
    assert len(seen["GE_BUILDER_JOB_DIR"]) < 50
    assert not os.path.exists(seen["GE_BUILDER_JOB_DIR"])


def test_device_ids_are_logical_and_the_users_settings_stand():
    RankTable.local([5, 7]).save("table.json")
    settings = {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6,7", "OMP_NUM_THREADS": 3, "MASTER_PORT": (port := free_port())}
    seen = seen_by_ranks("--rank-table", "table.json", arguments=["{device_id}"], **settings)
    assert values(seen, "DEVICE_ID OMP_NUM_THREADS MASTER_PORT") == [f"1 3 {port}", f"3 3 {port}"]
    assert (seen[1]["argv"][1], seen[1]["RANK_TABLE_FILE"]) == ("3", os.path.abspath("table.json"))


def test_a_count_takes_the_first_visible_devices(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6,7")
    assert [rank.device_id for rank in local_table(2)] == [4, 6]
    with pytest.raises(GeError, match="4 ranks need 4 devices"):
        local_table(4)


def test_a_hidden_device_is_refused_before_anything_starts():
    RankTable.local([4, 1]).save("table.json")
    done = cli("run", "--rank-table", "table.json", "touch", "ran", status=1, ASCEND_RT_VISIBLE_DEVICES="4,5")
    assert "device 1 is hidden" in done.stderr
    assert not Path("ran").exists()


def test_a_dry_run_shows_the_ranks_and_starts_nothing():
    options = ["--rank-table", two_hosts(), "--server-id", "b", "--dry-run"]
    done = cli("run", *options, "touch", "ran_{rank}", ASCEND_RT_VISIBLE_DEVICES="4,5")
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        "rank server physical id logical id command",
        "0 b 4 0 touch ran_0",
        "1 a 2 - (on another host)",
        "2 b 5 1 touch ran_2",
        "3 a 3 - (on another host)",
    ]
    assert not list(Path().glob("ran*"))
    assert "(can't run 'absent.py'" in cli("run", "--dry-run", "absent.py").stdout
    assert r"\u65e5" in cli("run", "--dry-run", "echo", "日", PYTHONIOENCODING="latin-1").stdout


def test_a_module_runs_with_its_own_options():
    script("import sys; print(__name__, sys.argv[1:])", "tool.py")
    assert cli("run", "-m", "tool", "-n", "3", "-m").stdout == "__main__ ['-n', '3', '-m']\n"


def test_what_counts_as_a_script_or_a_program():
    Path("app").mkdir()
    for name in ("train_1.py", "app/__main__.py", "start", "notes.sh"):
        Path(name).touch()
    Path("start").chmod(0o755)
    assert rank_command(["train_{rank}.py", "x"], 1, 0) == [sys.executable, "train_1.py", "x"]
    assert rank_command(["app"], 0, 0) == [sys.executable, "app"]
    assert rank_command(["start"], 0, 0) == ["./start"]
    assert rank_command(["sh", "notes.sh"], 0, 0) == ["sh", "notes.sh"]
    for name, cause in [("notes.sh", "not executable"), ("trian.py", "neither a file nor"), (".", "no __main__")]:
        with pytest.raises(GeError, match=cause):
            rank_command([name], 0, 0)


def test_a_program_that_cannot_start_fails_the_job():
    Path("broken").write_text("#!/no/such/interpreter\n")
    Path("broken").chmod(0o755)
    assert "can't start ./broken" in cli("run", "-n", 2, "./broken", status=127).stderr


def test_a_closed_stdin_reads_as_empty():
    assert execute("bash", "-c", "ge-builder run -n 2 wc -c <&-").stdout.count("] 0\n") == 2


def test_only_rank_0_reads_stdin_and_inherited_descriptors_stay_open():
    command = 'echo typed | ge-builder run -n 2 cat && ge-builder run cat <(echo "substituted")'
    assert execute("bash", "-c", command).stdout == "[rank 0] typed\nsubstituted\n"


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["-n", 0], 1, "from 1 to 64 ranks, not 0"),
        (["-n", 2, "--rank-table", "t.json"], 2, "not both"),
        (["--rank-table", "absent.json"], 1, "absent.json"),
        (["-n", 2, "--untagged", 2], 1, "no rank 2"),
    ],
)
def test_bad_options_are_named(options, status, message):
    done = cli("run", *options, "true", status=status)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_pending_table_is_waited_for_with_a_deadline():
    Path("table.json").write_text('{"status": "initializing"}')
    assert "after 0.1 s" in cli("run", "--rank-table", "table.json", "--wait", 0.1, "true", status=1).stderr
    with launched("--rank-table", "table.json", "echo", "{device_id}") as job:
        assert b"still initializing" in job.stderr.readline()
        RankTable.local([6]).save("table.json")
        assert job.communicate(timeout=60)[0] == b"6\n"


def test_a_host_starts_only_its_own_ranks():
    seen = seen_by_ranks("--rank-table", two_hosts(), NODE_RANK=1, MASTER_ADDR="127.0.0.2")
    assert values(seen, "RANK LOCAL_RANK DEVICE_ID") == ["1 0 2", "3 1 3"]
    assert values(seen, "WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR MASTER_PORT")[0] == "4 2 1 127.0.0.2 29500"


def test_options_stand_before_the_variables(monkeypatch):
    for name, value in {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.2", "MASTER_PORT": "1234"}.items():
        monkeypatch.setenv(name, value)
    placement = place(RankTable.load(two_hosts()), server_id="a", master_addr="[::1]", master_port=4321)
    assert (placement.node_rank, placement.master_addr, placement.master_port) == (1, "::1", 4321)


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({}, {}, r"(?s)2 servers.*--node-rank K .*0 is 'b', 1 is 'a'.*--master-addr"),
        ({"node_rank": 1}, {}, r"with\n  --master-addr ADDRESS \(or MASTER_ADDR\)"),
        ({"node_rank": 2}, {}, "no node 2; its nodes are 0-1"),
        ({"server_id": "c"}, {}, 'no server "c"'),
        ({"server_id": "a", "node_rank": 0}, {}, "is node 1 of the table, not 0"),
        ({}, {"NODE_RANK": "one"}, "NODE_RANK is 'one'"),
        ({"node_rank": 1, "master_addr": "127.0.0.1:29500"}, {}, "the port goes in --master-port"),
        ({"node_rank": 1, "master_addr": "127.0.0.1"}, {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
    ],
)
def test_a_host_that_cannot_tell_its_part_says_what_to_pass(monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(GeError, match=message):
        place(RankTable.load(two_hosts()), **options)


def test_a_busy_port_is_named_on_the_master_alone():
    table = RankTable.load(two_hosts())
    with socket.create_server(("127.0.0.1", 0)) as holder:
        master = {"master_addr": "127.0.0.1", "master_port": holder.getsockname()[1]}
        with pytest.raises(GeError, match=f"port {master['master_port']} is already in use"):
            place(table, node_rank=0, **master)
        assert place(table, node_rank=1, **master).master_port == master["master_port"]


def test_a_torch_distributed_script_runs_unchanged_on_two_hosts():
    program = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.tensor([10.0 ** dist.get_rank()])
        dist.all_reduce(x)
        print(x.item())
        dist.destroy_process_group()
    """)
    RankTable([Rank(0, "a", 0, "192.0.2.1"), Rank(1, "b", 0, "192.0.2.2")]).save("hosts.json")
    options = ["--rank-table", "hosts.json", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    with launched(*options, "--node-rank", 1, program, variables=loopback, stderr=subprocess.DEVNULL) as second:
        assert cli("run", *options, "--node-rank", 0, program, **loopback).stdout == "[rank 0] 11.0\n"
        assert second.communicate(timeout=60)[0] == b"[rank 1] 11.0\n"


def test_python_can_launch_a_job(capfd):
    descriptors = set(os.listdir("/proc/self/fd"))
    outcome = launch(["sh", "-c", "echo $WORD; exit {rank}"], place(local_table(2)), environment={"WORD": "hello"})
    assert (outcome.status, outcome.summary.splitlines()[0]) == (1, "rank 1 failed first: it exited with status 1")
    assert sorted(capfd.readouterr().out.splitlines()) == ["[rank 0] hello", "[rank 1] hello"]
    assert set(os.listdir("/proc/self/fd")) <= descriptors


def test_the_back_end_follows_the_machine():
    def run(*options, chips, status=0, **variables):
        command = ["run", *options, "printenv", "GE_BUILDER_BACKEND"]
        return cli(*command, status=status, PATH=machine_with(*chips), GE_BUILDER_BACKEND="", **variables)

    assert "no Ascend NPU was found; graphs run on the CPU" in run("-n", 2, chips=[]).stderr
    assert run(chips=["d802"], PYTHONPATH=WITH_CANN).stdout == "ascend\n"
    assert "set_env.sh" in run(chips=["d802"], status=1).stderr
    assert run("--backend", "cpu", chips=["d806"]).stdout == "cpu\n"


def test_m_without_a_module_says_so():
    assert "-m needs the name of a module" in cli("run", "--", "-m", status=1).stderr
