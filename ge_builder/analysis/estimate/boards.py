"""Boards as data: the built-in ones of `boards.toml`, and a user's own in a file or a mapping."""

from __future__ import annotations

import difflib
import functools
import itertools
import json
import math
import numbers
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ge_builder.cluster.text import read_text, trim
from ge_builder.error import ArgumentTypeError, InvalidValueError, RankTableError

GIB, MIB = 1 << 30, 1 << 20
LEVELS = ("card", "server", "pod", "network")
"""What a link joins the ranks of, from the inside out."""
_FIGURES = {
    "memory_gib": ("memory_bytes", GIB),
    "reserved_gib": ("reserved_bytes", GIB),
    "hccl_buffer_mib": ("hccl_buffer_bytes", MIB),
    "l2_mib": ("l2_bytes", MIB),
    "memory_gb_per_s": ("memory_bandwidth", 1e9),
    "l2_gb_per_s": ("l2_bandwidth", 1e9),
    "fp16_tflops": ("fp16_rate", 1e12),
    "fp32_tflops": ("fp32_rate", 1e12),
    "int8_tops": ("int8_rate", 1e12),
    "vector_tops": ("vector_rate", 1e12),
}
_MAY_BE_ZERO = {"reserved_gib", "hccl_buffer_mib", "l2_mib", "latency_us"}
_LINK_KEYS = ("name", "ranks", "gb_per_s", "latency_us", "mesh")
_LARGEST_FIGURE = 1e7


class Link(NamedTuple):
    """One kind of link. Its bandwidth is one way: for each pair in a mesh, and else for each rank."""

    level: str
    name: str
    ranks: int
    """The most ranks that it joins; 0 for any number."""
    bandwidth: float
    latency: float
    mesh: bool


@dataclass(frozen=True)
class Board:
    """One rank's chip and its links, in bytes, operations and seconds."""

    name: str
    source: str
    memory_bytes: int
    reserved_bytes: int
    hccl_buffer_bytes: int
    l2_bytes: int
    memory_bandwidth: float
    l2_bandwidth: float
    fp16_rate: float
    fp32_rate: float
    int8_rate: float
    vector_rate: float
    links: tuple[Link, ...]
    """From the inside out."""

    @property
    def usable_bytes(self) -> int:
        return self.memory_bytes - self.reserved_bytes

    def product_rate(self, bits: int) -> float:
        """Operations a second in products of elements of this width."""
        return self.fp32_rate if bits > 16 else self.fp16_rate if bits > 8 else self.int8_rate * 8 / bits


@functools.cache
def built_in() -> Mapping[str, Any]:
    return dict(sorted(tomllib.loads(resources.files(__package__).joinpath("boards.toml").read_text("utf-8")).items()))


def board_of(given: Any) -> Board:
    """The board of a name, of a TOML or JSON file, or of a mapping with such a file's keys."""
    if isinstance(given, Board):
        return given
    if isinstance(given, Mapping):
        return _Reader("board").board(given, "your board")
    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"board must be a name, a file or a mapping, not {type(given).__name__}")
    if isinstance(given, str) and (name := _known_name(given)):
        return _Reader(name).board(built_in()[name], name)
    if not os.path.exists(given):
        raise InvalidValueError(f"{_no_board(os.fspath(given))}, or give the path of a board file")
    return _Reader(os.fspath(given)).board(_document(given), Path(given).stem)


def _known_name(text: str) -> str | None:
    """The name in the table, for such spellings as "Ascend910B3" and "910b3"."""
    spelt = trim(text).upper().removeprefix("ASCEND").strip(" _-")
    return spelt if spelt in built_in() else None


def _no_board(text: str) -> str:
    is_first = text.upper().removeprefix("ASCEND").strip() == "910B"
    hint = " (a plain 910B is the older chip; `npu-smi info` shows the full name)" * is_first
    return f"there is no board {text!r}{hint}; use one of {', '.join(built_in())}"


def _document(path: str | os.PathLike[str]) -> Any:
    try:
        text = trim(read_text(path, MIB).content).replace("\xa0", " ")
    except RankTableError as error:
        raise InvalidValueError(str(error)) from None
    is_json = text.startswith("{") or Path(path).suffix.lower() == ".json"
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise InvalidValueError(f"{path}: is not valid {kind}: {error}; docs/estimates.md shows a board file") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if repeated := [key for key, value in pairs if value != table[key] and value is not table[key]]:
        raise ValueError(f"the key {repeated[0]!r} stands twice")
    return table


class _Reader:
    """Checks the keys and figures of one board. `place` starts each message."""

    def __init__(self, place: str) -> None:
        self._place = place

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidValueError(f"{self._place}: {problem}")

    def board(self, written: Any, name: str) -> Board:
        table = self._completed(written)
        if missing := [key for key in (*_FIGURES, "links") if not table.get(key, {}) and table.get(key) != 0]:
            self._refuse(f'it lacks {", ".join(missing)}; add them, or start from a board with like = "910B3"')
        figures: dict[str, Any] = {}
        for key, (field, unit) in _FIGURES.items():
            figure = self._figure(table, key) * unit
            figures[field] = round(figure) if field.endswith("_bytes") else figure
        if figures["reserved_bytes"] >= figures["memory_bytes"]:
            self._refuse(f"reserved_gib = {table['reserved_gib']} leaves nothing of memory_gib = {table['memory_gib']}")
        links = tuple(self._link(level, table["links"][level]) for level in LEVELS if level in table["links"])
        if not {"server", "network"} <= table["links"].keys():
            self._refuse("links needs both server and network")
        for inner, outer in itertools.pairwise(links[:-1]):
            if outer.ranks % inner.ranks:
                self._refuse(f"links.{outer.level}.ranks must be a multiple of links.{inner.level}.ranks")
        source = written.get("source", f"a {written['like']} with changes" if "like" in written else "")
        return Board(trim(str(written.get("name") or "")) or name, str(source or ""), **figures, links=links)

    def _completed(self, written: Any) -> dict[str, Any]:
        """`written`, over the board that it is like."""
        table = self._table(written, "the board", ("name", "like", "source", *_FIGURES, "links"))
        base: dict[str, Any] = {"links": {}}
        if "like" in table:
            if (name := _known_name(str(table["like"]))) is None:
                self._refuse(f"like: {_no_board(str(table['like']))}")
            base = self._completed(built_in()[name])
        own = self._table(table.get("links", {}), "links", LEVELS)
        links = {
            level: base["links"].get(level, {}) | self._table(link, f"links.{level}", _LINK_KEYS)
            for level, link in own.items()
        }
        return base | table | {"links": base["links"] | links}

    def _table(self, written: Any, what: str, keys: Collection[str]) -> dict[str, Any]:
        if not isinstance(written, Mapping):
            self._refuse(f"{what} must be a table of keys and values, not {written!r:.60}")
        for key in written:
            if key not in keys:
                close = difflib.get_close_matches(str(key).lower(), keys, 1)
                fix = f"did you mean {close[0]}?" if close else f"it takes {', '.join(keys)}"
                self._refuse(f"{what} has no key {key!r:.60}; {fix}")
        return dict(written)

    def _figure(self, table: Mapping[str, Any], key: str, prefix: str = "") -> float:
        if key not in table:
            self._refuse(f"it lacks {prefix}{key}")
        value = table[key]
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            self._refuse(f"{prefix}{key} is {value!r:.60}; write a plain number, with no quotes and no unit")
        figure: Any = value  # an int may be too large for a float
        if not (0 if key in _MAY_BE_ZERO else math.ulp(0)) <= figure <= _LARGEST_FIGURE:
            lowest = "0 or more" if key in _MAY_BE_ZERO else "above 0"
            self._refuse(f"{prefix}{key} is {value!r:.60}; it must be {lowest}, and in the unit that its name gives")
        return float(value)

    def _link(self, level: str, table: Mapping[str, Any]) -> Link:
        prefix, mesh = f"links.{level}.", table.get("mesh", False)
        ranks = 0.0 if level == "network" else self._figure(table, "ranks", prefix)
        if not ranks.is_integer() or (level == "network" and "ranks" in table):
            self._refuse(f"{prefix}ranks must be a whole number, and the network takes none")
        if not isinstance(mesh, bool):
            self._refuse(f"{prefix}mesh is {mesh!r:.60}; write true or false")
        bandwidth, latency = self._figure(table, "gb_per_s", prefix), self._figure(table, "latency_us", prefix)
        return Link(level, str(table.get("name") or level), int(ranks), bandwidth * 1e9, latency / 1e6, mesh)
