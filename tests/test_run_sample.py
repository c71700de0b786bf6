"""`run_sample.sh`, in a copy of the checkout so that `build/` is the test's own."""

import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from ge_builder.cluster import RankTable
from tests.support.boards import WITH_CANN, machine_with
from tests.support.environment import ROOT, require
from tests.support.jobs import state_of, wait_until
from tests.support.processes import environment, execute

SUCCESS = "[Success] sample 执行成功"
SAMPLE = "samples/hcom_tp/make_pfa_hcom_graph.py"


@pytest.fixture
def clone():
    root = Path("a clone 图").resolve()
    shutil.copytree(ROOT, root, ignore=shutil.ignore_patterns(".*", "build", "dist", "tests", "docs", "ge_onnx_*"))
    return root


def run_sample(root, *options, **variables):
    return execute(shutil.which("bash"), root / "run_sample.sh", *options, **{"GE_BUILDER_BACKEND": ""} | variables)


def named_dump(done):
    last = done.stdout.splitlines()[-1]
    assert last.startswith(SUCCESS)
    return Path(last.partition("Netron: ")[2])


@pytest.mark.timeout(900)
def test_a_fresh_clone_needs_only_python_and_bash(clone):
    reachable = execute(sys.executable, "-m", "pip", "download", "--no-deps", "--retries", 0, "click", status=None)
    require(reachable.returncode == 0, "pip can't reach a package index")
    venv.create("bare", symlinks=True)
    bare = {"PATH": os.path.abspath("bare/bin"), "PYTHONPATH": "", "LC_ALL": "C", "timeout": 700}
    first = run_sample(clone, "-t", "sample_and_run_python", **bare)
    assert "installing ge_builder" in first.stdout
    assert "installing CMake" in first.stdout
    assert "no Ascend NPU found; the sample runs on the CPU" in first.stdout
    assert first.stdout.count("of 2: the largest error") == 2
    assert "Warning: " not in first.stderr
    assert named_dump(first) == Path("ge_onnx_00000000_graph_0_make_pfa_hcom_graph.pbtxt")
    assert "HcomAllReduce" in named_dump(first).read_text()
    assert "def HcomAllReduce(" in "".join(path.read_text() for path in (clone / "build/sample").rglob("*.py"))
    assert "installing" not in run_sample(clone, **bare, PIP_NO_INDEX=1).stdout


def test_an_install_that_was_cut_short_is_not_built_upon(clone):
    venv.create("bare", symlinks=True)
    python = clone / "build/venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\ncase "$*" in *--version) ;; *) exit 1;; esac')  # its pip starts, and then fails
    python.chmod(0o755)
    bare = {"PATH": os.path.abspath("bare/bin"), "PYTHONPATH": ""}
    assert "pip could not install" in run_sample(clone, status=1, **bare).stderr
    (clone / "venv.py").write_text("raise SystemExit(1)")
    assert "python3-venv" in run_sample(clone, status=1, **bare | {"PYTHONPATH": clone}).stderr
    assert not python.exists()


def test_an_a2_runs_through_cann_on_the_tables_devices(clone):
    RankTable.local([4, 5]).save("edited.json")
    board = {"PATH": machine_with("d802", "d802"), "PYTHONPATH": WITH_CANN, "ASCEND_GLOBAL_LOG_LEVEL": 1}
    done = run_sample(
        clone, "--rank-table=edited.json", RANK_TABLE_FILE="absent.json", DUMP_GRAPH_PATH="dumps", **board
    )
    assert "2 x Ascend A2 (d802); the sample runs on the NPU through CANN" in done.stdout
    assert done.stderr.count("to CANN with id 1") == 2
    assert named_dump(done).parent.name.endswith("deviceid_4")


def test_the_cpu_can_be_chosen_on_any_machine(clone):
    table = ROOT / "rank_table/a2/rank_table_1p.json"
    done = run_sample(clone, "--backend", "cpu", PATH=machine_with("d806"), RANK_TABLE_FILE=table)
    assert "rank 0 of 1" in done.stdout
    assert named_dump(done).is_file()


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [("d802", [], "set_env.sh"), ("d806", ["--backend", "ascend"], "A5 (d806)"), ("d801", [], "910 (d801)")],
)
def test_a_board_that_cannot_run_it_is_an_error(chip, options, message):
    done = run_sample(ROOT, *options, status=1, PATH=machine_with(chip))
    assert done.stderr.startswith("[Error]")
    assert message in done.stderr
    assert "--backend cpu" in done.stderr


@pytest.mark.parametrize("options", [["--fast"], ["extra"], ["-t"], ["-t", "other"], ["--backend", "gpu"]])
def test_misuse_exits_2(options):
    done = run_sample(ROOT, *options, status=2)
    assert (done.stdout, options[-1] in done.stderr.splitlines()[0]) == ("", True)


def test_help_needs_no_python():
    assert "--rank-table FILE" in run_sample(ROOT, "-h", PATH="").stdout
    assert "Python 3.11 or newer is not on PATH" in run_sample(ROOT, status=1, PATH="").stderr


def test_a_missing_table_is_named():
    assert "absent.json does not exist" in run_sample(ROOT, "--rank-table", "absent.json", status=1).stderr


def test_a_failing_rank_fails_the_script(clone):
    (clone / SAMPLE).write_text("import os, sys; sys.exit(6 * int(os.environ['RANK_ID']))")
    assert SUCCESS not in run_sample(clone, "--backend", "cpu", status=6).stdout


def test_ending_the_script_ends_the_ranks(clone):
    (clone / SAMPLE).write_text("import os, time; open(f'pid.{os.getpid()}', 'w'); time.sleep(300)")
    with subprocess.Popen(["bash", clone / "run_sample.sh"], env=environment(), stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(list(Path().glob("pid.*"))) == 2, 120)
        finally:
            process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert [path for path in Path().glob("pid.*") if state_of(path.suffix[1:])] == []
