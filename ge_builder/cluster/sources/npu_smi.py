"""Read `npu-smi`. Its column widths change with the driver, so cells are found by their bars and headings."""

from __future__ import annotations

import re
import shutil
from collections import Counter
from dataclasses import dataclass, field

from ge_builder.cluster.sources._common import run_tool
from ge_builder.error import RankTableError

_BUS_ID = re.compile(r"[0-9a-fA-F]{4}:[0-9a-fA-F:.]+|NA")


@dataclass
class Npu:
    """One compute chip. On an A3 or a 300I Duo a card has two, each with its own physical id."""

    device_id: int
    name: str
    health: str
    processes: list[tuple[int, str]] = field(default_factory=list)

    @property
    def is_a5(self) -> bool:
        return bool(re.match(r"(Ascend)?\s*(950|910_95)", self.name))


def is_installed() -> bool:
    return shutil.which("npu-smi") is not None


def query() -> list[Npu]:
    output = run_tool("npu-smi", "info")
    npus = parse_info(output.text)
    if not npus:
        raise RankTableError(f"`npu-smi info` lists no NPU (status {output.status}): {output.last_line}")
    return npus


def lists_an_a5() -> bool:
    try:
        return is_installed() and query()[0].is_a5
    except RankTableError:
        return False


def device_ids() -> list[int]:
    """The physical ids, from `info` or, where its table can't be read, from `info -m`."""
    try:
        return sorted(npu.device_id for npu in query())
    except RankTableError:
        if ids := parse_mapping(run_tool("npu-smi", "info", "-m").text):
            return ids
        raise


def parse_info(text: str) -> list[Npu]:
    """A card's row is followed by one for each chip. An A5 has its name in a column of its own, and no chip numbers."""
    chips: dict[tuple[int, int], Npu] = {}
    card: tuple[int, str, str] | None = None
    in_processes = False
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]
        in_processes = in_processes or "process id" in line.lower()
        if len(cells) > 3 and not in_processes:
            cells[:2] = [f"{cells[0]} {cells[1]}"]
        words = cells[0].split()
        if len(cells) < 2 or (words and not words[0].isdecimal()):
            continue
        if in_processes:
            _add_process(chips, cells)
        elif card is not None and _BUS_ID.fullmatch(cells[1]):
            own_id = len(words) > 1 and words[1].isdecimal()
            chips[card[0], int(words[0]) if words else 0] = Npu(int(words[1]) if own_id else card[0], *card[1:])
        elif words:
            card = int(words[0]), " ".join(words[1:]), cells[1]
    return list(chips.values())


def _add_process(chips: dict[tuple[int, int], Npu], cells: list[str]) -> None:
    if len(cells[0].split()) == 1 and len(cells) == 4:
        cells = [f"{cells[0]} 0", *cells[1:]]
    npu, chip, pid, name = [*" ".join(cells).split(), "", "", "", ""][:4]
    if npu.isdecimal() and chip.isdecimal() and pid.isdecimal() and (int(npu), int(chip)) in chips:
        chips[int(npu), int(chip)].processes.append((int(pid), cells[2] if len(cells) > 3 else name))


def parse_mapping(text: str) -> list[int]:
    rows = [line.split() for line in text.splitlines()]
    rows = [row for row in rows if len(row) >= 4 and all(word.isdecimal() for word in row[:3])]  # an Mcu has no id
    if "phy-id" in text.lower():
        return sorted(int(row[3]) for row in rows if row[3].isdecimal())
    one_chip_each = set(Counter(row[0] for row in rows).values()) == {1}
    return sorted(int(row[0] if one_chip_each else row[2]) for row in rows)
