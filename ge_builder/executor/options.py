"""GE's options: which keys we know, and the values of those that the CPU acts on."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from ge_builder._source import warn
from ge_builder.compiler.user_passes import SWITCH_FILE, SWITCHES
from ge_builder.error import GeWarning, InvalidValueError, PortabilityWarning, UnsupportedError
from ge_builder.exchange.layout import GROUP_LIST
from ge_builder.executor.file_ids import VALUE_BINS, files_by_id
from ge_builder.formats import naming

DEVICE_ID, RUN_MODE = "ge.exec.deviceId", "ge.graphRunMode"
RANK_TABLE_FILE, RANK_ID, POD_NAME = "ge.exec.rankTableFile", "ge.exec.rankId", "ge.exec.podName"
_DUMP_LIMITS = (naming.MOST_FILES, naming.MOST_BYTES)
_ACTED_ON = {
    DEVICE_ID,
    RUN_MODE,
    RANK_TABLE_FILE,
    RANK_ID,
    POD_NAME,
    GROUP_LIST,
    VALUE_BINS,
    SWITCHES,
    SWITCH_FILE,
    *_DUMP_LIMITS,
}
_MOOT = {
    "ge.deterministic",
    "ge.exec.deployMode",
    "ge.exec.hcclExecuteTimeOut",
    "ge.exec.hcclFlag",
    "ge.exec.isUseHcom",
    "ge.exec.jobId",
    "ge.exec.rankTable",
    "ge.hcomParallel",
    "ge.socVersion",
}
"""Known keys that change no result on the CPU."""
_TABLE_FREE = {"ge.cmChiefIp", "ge.cmChiefPort", "ge.cmChiefWorkerDevice", "ge.cmWorkerIp", "ge.cmWorkerSize"}
_PRECISION = {"ge.exec.precision_mode": "must_keep_origin_dtype", "ge.exec.precision_mode_v2": "origin"}
"""Keys that the CPU does not follow, each with the one value that matches what it does."""


def vet_options(options: Mapping[str, str]) -> None:
    """Warn of each key that the CPU does not know or follow; raise for a value that it can't use."""
    known = _ACTED_ON | _MOOT | _TABLE_FREE | set(_PRECISION)
    for key, value in options.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            hint = f'; did you mean "{close[0]}"?' if close else ""
            warn(f'the option "{key}" is unknown, and has no effect on the CPU{hint}', GeWarning)
        elif key in _TABLE_FREE:
            raise UnsupportedError(f'"{key}": the CPU has no set-up without a rank table; pass "{RANK_TABLE_FILE}"')
        elif value != _PRECISION.get(key, value):
            warn(
                f'"{key}" is "{value}", but the CPU computes in the dtypes that the graph declares', PortabilityWarning
            )
    files_by_id(options)
    integer_option(options, RUN_MODE, 0, 1)
    integer_option(options, DEVICE_ID, -1, 2**31 - 1)


def dump_limits(options: Mapping[str, str]) -> dict[str, int]:
    return {key: limit for key in _DUMP_LIMITS if (limit := integer_option(options, key, 0, 2**63 - 1)) is not None}


def integer_option(options: Mapping[str, str], key: str, least: int, most: int) -> int | None:
    if key not in options:
        return None
    text = options[key].strip()
    if not (text.removeprefix("-").isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise InvalidValueError(f'the option "{key}" is "{options[key]}"; give a whole number from {least} to {most}')
    return int(text)
