"""The values that HCCL and CANN's logging accept for each of their environment variables."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ge_builder.cluster.hardware import detect_chips
from ge_builder.cluster.tables.fields import parse_address

_INT32 = 2**31 - 1
_MOST_DIGITS = 10
_ALGORITHMS = (
    "NA",
    "null",
    "ring",
    "pipeline",
    "fullmesh",
    "H-D_R",
    "pairwise",
    "NHR",
    "NHR_V1",
    "NB",
    "AHC",
    "AHC_BROKE",
)
_ALGORITHM_OPERATORS = (
    "allgather allreduce alltoall broadcast gather receive reduce reducescatter scatter send sendrecv"
)
_EXPANSION_MODES = ("HOST", "HOST_TS", "AI_CPU", "AICPU_CacheDisable", "AIV")
_A5_EXPANSION_MODES = ("AICPU_TS", "CCU_MS", "CCU_SCHED")
_OLDER_CHIPS = ("910", "310P", "310")
_DFS_SWITCHES = {
    "cluster_heartbeat": ("on", "off"),
    "stuck_detection": ("on", "off"),
    "task_exception": ("on", "off"),
    "inconsistent_check": ("on", "off", "first"),
}


class Rule(NamedTuple):
    accepts: Callable[[str], object]
    wanted: str
    """The valid values, in words that follow "set it to"."""


def is_within(text: str, least: int, most: int) -> bool:
    return bool(re.fullmatch(f"[0-9]{{1,{_MOST_DIGITS}}}", text)) and least <= int(text) <= most


def _whole(least: int, most: int = _INT32) -> Rule:
    wanted = f"a whole number from {least} to {most}" if most < _INT32 else f"a whole number of {least} or more"
    return Rule(lambda text: is_within(text, least, most), wanted)


def _one_of(*choices: str, any_case: bool = False) -> Rule:
    return Rule(lambda text: (text.lower() if any_case else text) in choices, " or ".join(choices))


def _modules(*names: str) -> Rule:
    def accepts(text: str) -> bool:
        return set(text.lower().removeprefix("^").split(",")) <= {"", *names}

    return Rule(accepts, f"some of {', '.join(names)}, with commas and no spaces")


def _or_empty(rule: Rule) -> Rule:
    return Rule(lambda text: not text or rule.accepts(text), rule.wanted)


def port_ranges(text: str) -> list[range] | None:
    """The ranges in a list such as `60000-60031,60100`, or None if HCCL refuses it. `auto` and no text give none."""
    parts = [] if text == "auto" or not text.strip(" ") else [p.split("-") for p in text.replace(" ", "").split(",")]
    if not all(len(ends) <= 2 and all(is_within(end, 1, 65535) for end in ends) for ends in parts):
        return None
    ranges = sorted((range(int(ends[0]), int(ends[-1]) + 1) for ends in parts), key=lambda ports: ports.start)
    return ranges if all(ranges) and all(a.stop <= b.start for a, b in itertools.pairwise(ranges)) else None


def _pairs(text: str, separator: str) -> dict[str, str] | None:
    """`a:1,b:2` as a dict, or None if a key repeats."""
    pairs = [part.partition(":")[::2] for part in text.split(separator)]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else None


def _is_algorithm_choice(text: str) -> bool:
    """One choice for all operators, or several that each name their operator."""
    if not (text := text.replace(" ", "")):
        return True
    choices = [choice.rpartition("=") for choice in text.split("/")]
    for operator, equals, levels in choices:
        found = _pairs(levels, ";")
        if not found or not all(re.fullmatch("level[0-3]", key) and found[key] in _ALGORITHMS for key in found):
            return False
        if equals and (operator not in _ALGORITHM_OPERATORS.split() or found.get("level0") == "null"):
            return False
    return len(choices) == 1 or all(equals for _, equals, _ in choices)


def _is_retry_choice(text: str) -> bool:
    found = _pairs(text := text.replace(" ", ""), ",")
    return not text or bool(found and found.keys() <= {"L0", "L1", "L2"} and set(found.values()) <= {"0", "1"})


def _is_retry_timing(text: str) -> bool:
    found = re.fullmatch(r"MaxCnt: *(\d+), *HoldTime: *(\d+), *IntervalTime: *(\d+) *", text, re.ASCII)
    return bool(found and is_within(found[1], 1, 10) and all(is_within(found[k], 0, 60000) for k in (2, 3)))


def _dfs_items(text: str) -> dict[str, str]:
    return dict(item.partition(":")[::2] for item in text.replace(" ", "").lower().split(",") if item)


def _is_dfs_config(text: str) -> bool:
    items = _dfs_items(text)
    detection, interval = (
        items.get(key) or "0" for key in ("connection_fault_detection_time", "task_monitor_interval")
    )
    return (is_within(detection, 0, 0) or is_within(detection, 20, 7200)) and is_within(interval, 0, 7_200_000)


def _exec_timeout(chip: str | None) -> Rule:
    least, most = (0.01, 17340) if chip in _OLDER_CHIPS else (0, _INT32)

    def accepts(text: str) -> bool:
        is_number = len(text) <= _MOST_DIGITS and re.fullmatch(r"[0-9]+(\.[0-9]{1,2})?", text)
        return bool(is_number) and least <= float(text) <= most

    return Rule(accepts, f"seconds from {least} to {most}, with at most two decimals")


_SWITCH, _TRUTH = _one_of("0", "1"), _one_of("false", "true", any_case=True)
_ADDRESS = Rule(parse_address, "one IPv4 or IPv6 address")
_PORTS = Rule(lambda text: port_ranges(text) is not None, "auto, or ports such as 60000-60031,60100 that don't overlap")
_RULES = {
    "HCCL_ALGO": Rule(
        _is_algorithm_choice,
        'levels such as "level0:NA;level1:NHR", or one such for each operator as in "allreduce=level0:NA;level1:ring/'
        f'allgather=..."; the algorithms are {", ".join(_ALGORITHMS)}',
    ),
    "HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO": Rule(re.compile(r"[0-9]+(\.[0-9]+)?").fullmatch, "a number from 0 to 1"),
    "HCCL_BUFFSIZE": _whole(1),
    "HCCL_CONNECT_TIMEOUT": _whole(120, 7200),
    "HCCL_DEBUG_CONFIG": _modules("alg", "task", "resource", "aiv_ops_exc"),
    "HCCL_DFS_CONFIG": Rule(
        _is_dfs_config,
        "items in which connection_fault_detection_time is 0 or 20-7200, and task_monitor_interval is 0-7200000",
    ),
    "HCCL_DIAGNOSE_ENABLE": _whole(0, 1),
    "HCCL_ENTRY_LOG_ENABLE": _SWITCH,
    "HCCL_HOST_SOCKET_PORT_RANGE": _PORTS,
    "HCCL_IF_BASE_PORT": _whole(1024, 65520),
    "HCCL_IF_IP": _ADDRESS,
    "HCCL_INTER_HCCS_DISABLE": _TRUTH,
    "HCCL_INTRA_PCIE_ENABLE": _SWITCH,
    "HCCL_INTRA_ROCE_ENABLE": _SWITCH,
    "HCCL_LOGIC_SUPERPOD_ID": Rule(lambda text: len(os.fsencode(text)) < 128, "fewer than 128 characters"),
    "HCCL_MULTI_QP_THRESHOLD": _whole(1, 8192),
    "HCCL_NPU_SOCKET_PORT_RANGE": _PORTS,
    "HCCL_OP_RETRY_ENABLE": Rule(_is_retry_choice, 'levels such as "L1:1,L2:0", each once'),
    "HCCL_OP_RETRY_PARAMS": Rule(
        _is_retry_timing, '"MaxCnt:N,HoldTime:MS,IntervalTime:MS", with N from 1 to 10 and MS from 0 to 60000'
    ),
    "HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT": _TRUTH,
    "HCCL_RDMA_QPS_PER_CONNECTION": _whole(1, 32),
    "HCCL_RDMA_QP_PORT_CONFIG_PATH": Rule(
        lambda text: text and os.path.isfile(os.path.join(text, "MultiQpSrcPort.cfg")),
        "the folder that holds MultiQpSrcPort.cfg",
    ),
    "HCCL_RDMA_RETRY_CNT": _whole(1, 7),
    "HCCL_RDMA_SL": _whole(0, 7),
    "HCCL_RDMA_TC": Rule(lambda text: is_within(text, 0, 255) and int(text) % 4 == 0, "a multiple of 4 from 0 to 252"),
    "HCCL_SOCKET_FAMILY": _one_of("AF_INET", "AF_INET6"),
    "HCCL_SOCKET_IFNAME": Rule(re.compile(r"\^?+=?+[^,]+(,[^,]+)*").fullmatch, "names such as eth,enp or =eth0 or ^lo"),
    "HCCL_WHITELIST_DISABLE": _SWITCH,
    "HCOMM_DEBUG_CONFIG": _modules("task", "data_op"),
    "HCOMM_TA_CTP_UB_TIMEOUT": _whole(0, 31),
    "HCOMM_TA_RTP_UB_TIMEOUT": _whole(0, 31),
    "HCOMM_TA_RTP_UBOE_TIMEOUT": _whole(0, 31),
    "CM_CHIEF_DEVICE": _whole(0, 64),
    "CM_CHIEF_IP": _ADDRESS,
    "CM_CHIEF_PORT": _whole(0, 65520),
    "CM_WORKER_IP": _ADDRESS,
    "CM_WORKER_SIZE": _whole(0, 32768),
    "ASCEND_GLOBAL_LOG_LEVEL": _or_empty(_whole(0, 4)),
    "ASCEND_GLOBAL_EVENT_ENABLE": _or_empty(_SWITCH),
    "ASCEND_SLOG_PRINT_TO_STDOUT": _or_empty(_SWITCH),
    "ASCEND_LOG_PRINT_TO_STDOUT": _or_empty(_SWITCH),
    "DUMP_GE_GRAPH": _or_empty(_whole(0, 3)),
    "DUMP_GRAPH_LEVEL": Rule(lambda text: not text.lstrip("-").isdigit() or is_within(text, 1, 4), "1 to 4, or names"),
    "DUMP_GRAPH_FORMAT": _or_empty(
        Rule(
            lambda text: {part.strip() for part in text.lower().split("|")} <= {"onnx", "ge_proto", "readable"},
            "onnx, ge_proto or readable, joined by |",
        )
    ),
    "MASTER_PORT": _or_empty(_whole(1, 65535)),
}
_RULES_BY_CHIP: dict[str, Callable[[str | None], Rule]] = {
    "HCCL_DETERMINISTIC": lambda chip: _one_of(
        "false", "true", *["strict"] * (chip not in _OLDER_CHIPS), any_case=True
    ),
    "HCCL_EXEC_TIMEOUT": _exec_timeout,
    "HCCL_OP_EXPANSION_MODE": lambda chip: _one_of(*_EXPANSION_MODES, *_A5_EXPANSION_MODES * (chip in (None, "A5"))),
    "HCCL_RDMA_TIMEOUT": lambda chip: _whole(0) if chip == "A5" else _whole(5, 24 if chip in _OLDER_CHIPS else 20),
}
"""The chip is None on a host without one."""


def out_of_range(name: str, wanted: str) -> str:
    text = os.environ[name]
    return f"{name}={text!r} is out of range; set it to {wanted}{'' if text else ', or unset it'}"


def refused_values() -> dict[str, str]:
    """The variables whose values are refused, each with what is wrong. To HCCL an empty value is not an unset one."""
    rules = dict(_RULES)
    if by_chip := [name for name in _RULES_BY_CHIP if name in os.environ]:
        chip = next((chip.name for chip in detect_chips()), None)
        rules |= {name: _RULES_BY_CHIP[name](chip) for name in by_chip}
    return {
        name: out_of_range(name, rule.wanted)
        for name, rule in rules.items()
        if name in os.environ and not rule.accepts(os.environ[name])
    }


def refused_combinations() -> Iterator[str]:
    """What is wrong between variables whose values are each in range."""
    links = {name: os.environ.get(name) for name in ("HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE")}
    if tuple(links.values()) in (("1", "1"), ("0", None), (None, "0")):
        given = " with ".join(f"{name} unset" if value is None else f"{name}={value}" for name, value in links.items())
        yield f"HCCL refuses {given}; set one of them to 1 and the other to 0, or unset both"
    if os.environ.get("HCCL_WHITELIST_DISABLE") == "0" and not os.path.isfile(
        os.environ.get("HCCL_WHITELIST_FILE", "")
    ):
        yield "HCCL_WHITELIST_DISABLE=0 turns the whitelist on, and HCCL_WHITELIST_FILE names no file; name the list"
    if os.environ.get("HCCL_DETERMINISTIC", "").lower() == "strict" and (
        os.environ.get("HCCL_INTER_HCCS_DISABLE", "").lower() == "true"
    ):
        yield "HCCL_DETERMINISTIC=strict is not supported with HCCL_INTER_HCCS_DISABLE=TRUE; change one of them"


def ignored_values() -> Iterator[str]:
    """The settings that HCCL accepts, and then does not follow."""
    if re.search(r"level0:(?!NA\b)", os.environ.get("HCCL_ALGO", "").replace(" ", "")):
        yield "HCCL_ALGO chooses an algorithm within a server, where HCCL supports only level0:NA"
    ratio = os.environ.get(name := "HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO", "")
    if _RULES[name].accepts(ratio) and float(ratio) > 1:
        yield f"{name}={ratio} is above 1, so HCCL takes 0.5"
    for key, value in _dfs_items(os.environ.get("HCCL_DFS_CONFIG", "")).items():
        if key in _DFS_SWITCHES and value not in _DFS_SWITCHES[key]:
            yield f"HCCL ignores {key}:{value} in HCCL_DFS_CONFIG; write {' or '.join(_DFS_SWITCHES[key])}"
        elif key not in (*_DFS_SWITCHES, "connection_fault_detection_time", "task_monitor_interval"):
            yield f"HCCL ignores {key!r} in HCCL_DFS_CONFIG, which is none of its items"
