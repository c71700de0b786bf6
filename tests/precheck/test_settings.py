"""HCCL's variables, with the values that its parser and its manual accept and refuse."""

import socket
from pathlib import Path

import pytest

from ge_builder.cluster import RankTable, rank_environment
from ge_builder.cluster.sources import npu_smi
from ge_builder.error import RankTableError
from ge_builder.precheck import settings
from tests.precheck.test_checks import found, job_of, look
from tests.support.boards import machine_with
from tests.support.driver import program, saved, v1_document
from tests.support.processes import cli

VALUES = {
    "HCCL_ALGO": (
        ["", "level0:NA; level1:H-D_R", "allreduce=level0:NA;level1:ring/allgather=level1:NB"],
        [
            "ring",
            "level1:Ring",
            "level1:NB;level1:NB",
            "level1:NB;",
            "level1:NB/level2:NB",
            "level1:NB/reduce=level1:NB",
        ],
    ),
    "HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO": (["0", "0.625"], ["half", "-1"]),
    "HCCL_BUFFSIZE": (["1"], ["", "200M", " 200"]),
    "HCCL_DEBUG_CONFIG": (["", "^task,ALG"], ["alg, task", "all"]),
    "HCCL_DETERMINISTIC": (["TRUE", "Strict"], ["on"]),
    "HCCL_DFS_CONFIG": (
        ["connection_fault_detection_time:0, cluster_heartbeat:OFF", "task_monitor_interval:7200000"],
        ["connection_fault_detection_time:19", "stuck_detection:on,task_monitor_interval:7200001"],
    ),
    "HCCL_DIAGNOSE_ENABLE": (["1"], ["2", "true"]),
    "HCCL_ENTRY_LOG_ENABLE": (["0"], ["01"]),
    "HCCL_EXEC_TIMEOUT": (["600.5", "0.05", "2147483647"], ["0.005", "2147483648", "1e3", "5."]),
    "HCCL_HOST_SOCKET_PORT_RANGE": (["", "60000-60031, 60100"], ["AUTO", "0", "60000,", "1-2-3"]),
    "HCCL_INTRA_PCIE_ENABLE": (["1"], ["2"]),
    "HCCL_LOGIC_SUPERPOD_ID": (["p" * 127], ["p" * 128]),
    "HCCL_MULTI_QP_THRESHOLD": (["8192"], ["0", "8193"]),
    "HCCL_OP_EXPANSION_MODE": (["AIV", "HOST_TS", "AICPU_CacheDisable"], ["aiv", "AICPU", ""]),
    "HCCL_OP_RETRY_ENABLE": (["L0:0, L1:1,L2:1"], ["1", "L1:2", "L1:1,L1:0", "L3:1", "L1:1,"]),
    "HCCL_OP_RETRY_PARAMS": (
        ["MaxCnt:10, HoldTime:0, IntervalTime:60000"],
        ["MaxCnt:3", "MaxCnt:11,HoldTime:0,IntervalTime:0", "HoldTime:0,MaxCnt:1,IntervalTime:0"],
    ),
    "HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT": (["true"], ["1"]),
    "HCCL_RDMA_QPS_PER_CONNECTION": (["32"], ["0", "33"]),
    "HCCL_RDMA_QP_PORT_CONFIG_PATH": (["."], ["absent", "MultiQpSrcPort.cfg"]),
    "HCCL_RDMA_RETRY_CNT": (["7"], ["0", "8"]),
    "HCCL_RDMA_SL": (["0"], ["8"]),
    "HCCL_RDMA_TC": (["132", "252"], ["133", "256"]),
    "HCCL_RDMA_TIMEOUT": (["5", "20"], ["4", "21"]),
    "HCCL_SOCKET_FAMILY": (["AF_INET6"], ["af_inet", "IPv4"]),
    "HCCL_SOCKET_IFNAME": (["^=eth0,enp0"], ["eth,", "^", "="]),
    "HCCL_WHITELIST_DISABLE": (["1"], ["2"]),
    "HCOMM_DEBUG_CONFIG": (["^data_op"], ["alg"]),
    "HCOMM_TA_RTP_UB_TIMEOUT": (["31"], ["32"]),
    "CM_CHIEF_PORT": (["65520"], ["65521"]),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_variable_is_refused_exactly_where_hccl_refuses_it(monkeypatch, name):
    Path("MultiQpSrcPort.cfg").touch()
    monkeypatch.setattr(settings, "detect_chips", list)
    for values, refused in zip(VALUES[name], ([], [name]), strict=True):
        for value in values:
            monkeypatch.setenv(name, value)
            assert list(settings.refused_values()) == refused, value


@pytest.mark.parametrize(
    ("name", "value", "accepting", "refusing"),
    [
        ("HCCL_RDMA_TIMEOUT", "24", "d801", "d802"),
        ("HCCL_EXEC_TIMEOUT", "0", "d802", "d801"),
        ("HCCL_OP_EXPANSION_MODE", "CCU_MS", "d806", "d803"),
        ("HCCL_DETERMINISTIC", "strict", "d803", "d500"),
    ],
)
def test_some_limits_depend_on_the_chip(monkeypatch, name, value, accepting, refusing):
    monkeypatch.setenv(name, value)
    for chip, refused in ((accepting, []), (refusing, [name])):
        monkeypatch.setenv("PATH", machine_with(chip))
        assert list(settings.refused_values()) == refused


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        ("INTRA_PCIE_ENABLE=1 INTRA_ROCE_ENABLE=1", "failed"),
        ("INTRA_PCIE_ENABLE=0", "failed"),
        ("INTRA_ROCE_ENABLE=0", "failed"),
        ("INTRA_PCIE_ENABLE=0 INTRA_ROCE_ENABLE=0", None),
        ("INTRA_ROCE_ENABLE=1", None),
        ("WHITELIST_DISABLE=0", "failed"),
        ("WHITELIST_DISABLE=0 WHITELIST_FILE=table.json", None),
        ("DETERMINISTIC=strict INTER_HCCS_DISABLE=TRUE", "failed"),
        ("ALGO=level0:fullmesh", "warning"),
        ("DFS_CONFIG=cluster_heartbeat:no", "warning"),
        ("ALG_MULTIPLE_DIMENSION_SPLIT_RATIO=1.5", "warning"),
    ],
)
def test_combinations_fail_and_what_hccl_ignores_warns(monkeypatch, variables, status):
    job = job_of()
    for name, value in (pair.split("=") for pair in f"HOST_SOCKET_PORT_RANGE=auto {variables}".split()):
        monkeypatch.setenv(f"HCCL_{name}", value)
    assert [note.status for note in look("env_variable", job)[1]] == [status] * bool(status)


def test_a_port_range_needs_a_free_port_for_each_rank(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        monkeypatch.setenv("HCCL_HOST_SOCKET_PORT_RANGE", str(holder.getsockname()[1]))
        assert "has no free port" in str(*found("env_variable", job_of()))
    (note,) = look("env_variable", job_of())[1]
    assert note.status == "warning" and "1 free port for this host's 2 ranks" in note.message


def test_hidden_devices_are_all_named_with_their_ranks_and_file(monkeypatch):
    path = saved(v1_document({"a": dict.fromkeys((2, 4, 5, 7))}))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,5")
    words = "devices 4, 7 are hidden by ASCEND_RT_VISIBLE_DEVICES=0,1,2,5, and table.json gives them to ranks 1, 3"
    assert words in str(*found("env_variable", job_of(RankTable.load(path))))
    assert words in cli("run", "--rank-table", path, "-m", "this", status=1).stderr
    with pytest.raises(RankTableError, match=r"device 7 is hidden .* table\.json gives it to rank 3"):
        rank_environment(RankTable.load(path), 3)


A5_INFO = """
| NPU ID | Name        | Health       | Power(W)    Temp(C)          Hugepages-Usage(page) |
|        |             | Bus-Id       | NPU Util(%) Memory-Usage(MB) HBM-Usage(MB)         |
+========+=============+==============+====================================================+
| 2      | Ascend950DT | OK           | 180.2       47               0 / 0                 |
|        |             | 0000:81:00.0 | 0           0 / 0            4000 / 98304          |
| 3      | Ascend950DT | Critical     | 181.0       48               0 / 0                 |
|        |             | NA           | 0           0 / 0            4000 / 98304          |
| NPU ID               | Process id   | Process name | Process memory(MB)                  |
| 2                    | 77           | my job       | 512                                 |
| No running processes found in NPU 3                                                      |
"""


def test_an_a5_is_read_from_npu_smi_and_told_that_it_needs_a_2_0_table(monkeypatch):
    assert npu_smi.parse_info(A5_INFO) == [
        npu_smi.Npu(2, "Ascend950DT", "OK", [(77, "my job")]),
        npu_smi.Npu(3, "Ascend950DT", "Critical"),
    ]
    program("npu-smi", f"echo '{A5_INFO}'")
    monkeypatch.setenv("PATH", path := machine_with())
    failures = " ".join(found("npu", job_of(RankTable.load(saved(v1_document({"a": {2: None, 3: None}}))))))
    assert all(words in failures for words in ("needs a version 2.0 table", "process 77 (my job)", "health Critical"))
    assert "needs a version 2.0 table" in cli("rank-table", "generate", PATH=path).stderr
