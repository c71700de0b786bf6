"""The whole command, with real ranks. Thresholds are wide, and faults gross, so that a busy machine changes nothing."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks._network import free_port
from tests.support.boards import WITH_CANN, machine_with
from tests.support.driver import saved, server_with, v1_document
from tests.support.environment import ROOT
from tests.support.jobs import wait_until
from tests.support.processes import cli, environment, script

WIDE = ("--slow-ratio", 8, "--min-bandwidth", 0)


def report(path="output/precheck_report.json"):
    return {check["name"]: check for check in json.loads(Path(path).read_text())["checks"]}


def statuses(checks):
    return {name: check["status"] for name, check in checks.items()}


def hooked(code, path=str(ROOT)):
    """A PYTHONPATH under which every Python process first runs `code`."""
    Path("hook").mkdir()
    script(code, "hook/sitecustomize.py")
    return os.pathsep.join([os.path.abspath("hook"), path])


def test_a_bad_variable_is_named_and_the_other_checks_still_run():
    sizes = ("--nproc_per_node", 4, "--tensor-model-parallel-size", 2)
    faults = {"ASCEND_RT_VISIBLE_DEVICES": "1,0", "HCCL_EXEC_TIMEOUT": "soon", "MASTER_PORT": "any"}
    done = cli("precheck", *sizes, *WIDE, status=1, PATH=machine_with(), **faults)
    checks = report()
    assert statuses(checks) == {
        "env_variable": "failed",
        "python_lib": "passed",
        "cpu": "passed",
        "npu": "skipped",
        "communication": "passed",
        "io": "passed",
    }
    assert all(name in done.stdout for name in (*checks, *faults)) and "on this host" in done.stderr
    measured = checks["communication"]["measurements"]
    assert len(measured["links"]) == 6 and all(link["mb_per_s"] > 0 for link in measured["links"])
    groups = [(group["kind"], group["ranks"]) for group in measured["groups"]]
    assert groups == [("data", [0, 2]), ("data", [1, 3]), ("tensor", [0, 1]), ("tensor", [2, 3])]
    assert os.listdir("output") == ["precheck_report.json"]


def test_with_no_npu_that_check_is_skipped_and_nothing_passes():
    folder = os.fsdecode("a/结果".encode("gbk"))
    cli("precheck", "--check-type", "npu", "--output", folder, PATH=machine_with(), PYTHONIOENCODING="utf-8")
    document = json.loads(Path(folder, "precheck_report.json").read_text())
    assert (document["version"], document["status"]) == (1, "skipped")


@pytest.mark.parametrize(("ranks", "slowed"), [(2, 0), (3, 2)])
def test_a_rank_slowed_on_purpose_is_the_one_named(ranks, slowed):
    path = hooked(f"""
        import os
        if os.environ.get("RANK_ID") == "{slowed}":
            import time, numpy
            real = numpy.matmul
            numpy.matmul = lambda a, b: [real(a, b) for _ in range(30)][-1]
        """)
    done = cli("precheck", "--nproc_per_node", ranks, "--check-type", "cpu", *WIDE, status=1, PYTHONPATH=path)
    assert [finding["ranks"] for finding in report()["cpu"]["findings"]] == [[slowed]]
    assert f"rank {slowed} is slow" in done.stdout


def test_a_link_slowed_on_purpose_is_the_one_named():
    path = hooked("""
        import os
        if os.environ.get("RANK_ID") == "1":
            import time
            from ge_builder.comm import Communicator
            real = Communicator.send
            def send(self, x, dest):
                time.sleep(0.15 if dest == 2 and x.size > 1 else 0)
                real(self, x, dest)
            Communicator.send = send
        """)
    cli("precheck", "--nproc_per_node", 3, "--check-type", "communication", *WIDE, status=1, PYTHONPATH=path)
    assert [finding["ranks"] for finding in report()["communication"]["findings"]] == [[1, 2]]


def test_the_matmul_goes_through_cann_and_a_crash_there_is_one_ranks_fault():
    addresses = {0: "192.0.2.4", 1: "192.0.2.5"}
    path = hooked(
        """
        import os, sys
        if os.environ.get("GE_BUILDER_BACKEND") == "ascend" and os.environ["DEVICE_ID"] == "1":
            print("aicore exception", flush=True)
            os._exit(9)
        """,
        WITH_CANN,
    )
    Path("hccn.conf").touch()
    arguments = (
        "--rank-table",
        saved(v1_document({"a": addresses})),
        "--hccn-conf",
        "hccn.conf",
        "--check-type",
        "npu",
    )
    cli("precheck", *arguments, status=1, PATH=server_with({0: "OK", 1: "OK"}, addresses), PYTHONPATH=path)
    npu = report()["npu"]
    assert [(f["ranks"], "aicore exception" in f["message"]) for f in npu["findings"]] == [([1], True)]
    assert [(row["rank_id"], row["gflops"] > 0) for row in npu["measurements"]["ranks"]] == [(0, True)]


def on_two_hosts(*each):
    common = ("--nnodes", 2, "--nproc_per_node", 1, "--master_addr", "127.0.0.1", "--master_port", free_port(), *WIDE)
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(cli, "precheck", *common, "--node_rank", node, *arguments, status=1, **variables)
            for node, (arguments, variables) in enumerate(each)
        ]
    return [run.result() for run in runs]


def test_two_hosts_reach_the_same_verdict():
    metadata = Path("site/click-0.1.dist-info/METADATA")
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Name: click\nVersion: 99.1\n")
    other = {"HCCL_BUFFSIZE": 400, "PYTHONPATH": os.pathsep.join([os.path.abspath("site"), str(ROOT)])}
    checks = ("--check-type", "env_variable|python_lib|communication|io")
    for done in on_two_hosts((checks, {}), ((*checks, "--output", "own"), other)):
        assert "HCCL_BUFFSIZE differs between hosts" in done.stdout
        assert "99.1 on node 1" in done.stdout
        assert "node 1 is not shared" in done.stdout
    assert report() == report("own/precheck_report_node1.json")
    assert statuses(report())["communication"] == "passed"


def test_hosts_that_were_asked_for_different_checks_say_so():
    for done in on_two_hosts((("--check-type", "cpu"), {}), (("--check-type", "communication"), {})):
        assert "the hosts disagree on --check-type" in done.stdout


def test_when_the_hosts_can_not_meet_this_ones_faults_are_still_reported():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        job = ("--nnodes", 2, "--node_rank", 0, "--master_addr", "127.0.0.1", "--master_port", holder.getsockname()[1])
        done = cli("precheck", *job, "--check-type", "env_variable|cpu", status=1, HCCL_BUFFSIZE=0)
    assert statuses(report()) == {"env_variable": "failed", "cpu": "skipped", "launch": "failed"}
    assert "already in use" in done.stdout


def test_a_host_that_never_comes_is_named():
    job = ("--nnodes", 2, "--node_rank", 0, "--master_addr", "127.0.0.1", "--master_port", free_port())
    cli("precheck", *job, "--check-type", "cpu", "--timeout", 1, status=1)
    (finding,) = report()["launch"]["findings"]
    assert "rank 1" in finding["message"] and "on every host" in finding["message"]
    assert "--timeout is 1 s" in finding["message"]


def test_a_busy_master_port_on_one_host_is_a_finding_and_the_report_outlives_a_closed_pipe():
    command = [sys.executable, "-m", "ge_builder", "precheck", "--check-type", "env_variable"]
    reader, writer = os.pipe()
    os.close(reader)
    with socket.create_server(("127.0.0.1", 0)) as holder, open(writer) as closed:
        subprocess.run(command, env=environment(MASTER_PORT=holder.getsockname()[1]), stdout=closed, timeout=60)
    assert "already in use" in report()["env_variable"]["findings"][0]["message"]


def test_an_output_folder_that_can_not_be_made_fails_io():
    Path("file").touch()
    done = cli("precheck", "--check-type", "io", "--output", "file/out", status=1)
    assert "can't write and read in" in done.stdout and "can't write the report" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("--check-type", "cpu|gpu"), 2, "python_lib"),
        (("--slow-ratio", "nan"), 2, "finite"),
        (("--nnodes", 2, "--node_rank", 1), 1, "--master-addr"),
        (("--rank-table", ROOT / "rank_table/a2/rank_table_2p.json", "--nproc_per_node", 4), 2, "contradicts"),
    ],
)
def test_a_wrong_command_says_what_to_pass(arguments, status, words):
    assert words in cli("precheck", *arguments, status=status).stderr


def test_msprofs_word_env_is_accepted():
    cli("precheck", "env", "--check-type", "npu", PATH=machine_with())
    assert statuses(report()) == {"npu": "skipped"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_the_ranks_run_ends_the_precheck_with_no_report(number):
    code = f"""
    import os, signal, time
    if "RANK_ID" in os.environ:
        open("started", "w").close()
        time.sleep(60)
    else:
        signal.signal({int(number)}, signal.SIG_DFL)  # the tests may run under nohup
    """
    command = [sys.executable, "-m", "ge_builder", "precheck", "--check-type", "cpu", "--nproc_per_node", "2"]
    with subprocess.Popen(command, env=environment(PYTHONPATH=hooked(code)), stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(Path("started").exists)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
    assert not Path("output/precheck_report.json").exists()
