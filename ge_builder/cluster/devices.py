"""Physical and logical device ids, and the variables that tell a process which rank it is.

A table holds physical ids. GE takes logical ones, which count the visible devices from 0.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from ge_builder.cluster.table import Rank, RankTable
from ge_builder.error import InvalidValueError, RankTableError

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"


def visible_devices(environ: Mapping[str, str] | None = None) -> tuple[int, ...] | None:
    """The physical ids in ASCEND_RT_VISIBLE_DEVICES, or None if it is unset or empty and so hides nothing.

    A list that CANN would silently cut short, such as `1, 2` or `1,0`, is refused.
    """
    text = (os.environ if environ is None else environ).get(VISIBLE_DEVICES, "")
    if not text:
        return None
    meant = sorted({int(digits) for digits in re.findall("[0-9]{1,9}", text)})
    if not re.fullmatch("[0-9]{1,9}(,[0-9]{1,9})*,?", text):
        problem = "CANN silently stops reading it at the first space or bad id"
    elif [int(part) for part in text.rstrip(",").split(",")] != meant:
        problem = "CANN takes only ascending ids, each once"
    else:
        return tuple(meant)
    example = ",".join(map(str, meant)) if meant and not re.search(r"[^0-9,\s]", text) else "ids such as 0,1,2,3"
    raise InvalidValueError(f"{VISIBLE_DEVICES}={text!r}: {problem}; write {example}")


def logical_device_id(device_id: int, environ: Mapping[str, str] | None = None) -> int:
    """The id by which a process with this environment opens the physical device `device_id`."""
    visible = visible_devices(environ)
    if visible is None:
        return device_id
    if device_id not in visible:
        raise RankTableError(
            f"device {device_id} is hidden by {VISIBLE_DEVICES}={','.join(map(str, visible))}; a rank table holds "
            "physical ids, so add the device to that variable or use a table of the visible devices"
        )
    return visible.index(device_id)


def require_visible(table: RankTable, ranks: Iterable[Rank], environ: Mapping[str, str] | None = None) -> None:
    """Raise one error for all of these ranks whose devices the environment hides."""
    visible = visible_devices(environ)
    if visible is not None and (hidden := [rank for rank in ranks if rank.device_id not in visible]):
        plural = "s" * (len(hidden) > 1)
        devices, numbers = (", ".join(str(getattr(rank, key)) for rank in hidden) for key in ("device_id", "rank_id"))
        raise RankTableError(
            f"device{plural} {devices} {'are' if plural else 'is'} hidden by {VISIBLE_DEVICES}="
            f"{','.join(map(str, visible))}, and {table._name} gives {'them' if plural else 'it'} to rank{plural} "
            f"{numbers}; a rank table holds physical ids, so add the device{plural} to that variable or use a table "
            "of the visible devices"
        )


def rank_environment(
    table: RankTable,
    rank_id: int,
    table_file: str | os.PathLike[str] | None = None,
    environ: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """The variables of one rank. `table_file` defaults to the file that the table was read from."""
    path = table_file or table.path
    if path is None:
        raise InvalidValueError("this table was not read from a file: save it, and pass its path as table_file")
    require_visible(table, [table.rank(rank_id)], environ)
    device = str(logical_device_id(table.rank(rank_id).device_id, environ))
    return {
        "RANK_TABLE_FILE": os.path.abspath(path),
        "RANK_SIZE": str(len(table)),
        "RANK_ID": str(rank_id),
        "DEVICE_ID": device,
        "ASCEND_DEVICE_ID": device,
    }
