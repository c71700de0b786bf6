"""Validating a table of 16,384 ranks beside one of 1,024, and how soon a hostile file is refused."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks._report import report
from ge_builder.cluster import Rank, RankTable
from ge_builder.error import RankTableError

SMALL, LARGE = 1024, 16384


def table_of(count: int) -> RankTable:
    return RankTable(Rank(k, f"node_{k // 8:04}", k % 8, f"10.0.{k >> 8}.{k & 255}") for k in range(count))


def with_slips(table: RankTable) -> str:
    """A comment, a trailing comma and a masked address on every device."""
    return table.to_json("v1.0").replace('"10.0.', '"10.*.').replace('"\n        }', '", // checked\n        }')


FORMS: dict[str, Callable[[RankTable], str]] = {
    "v1.0": lambda table: table.to_json("v1.0"),
    "legacy-lab": lambda table: table.to_json("legacy-lab"),
    "legacy-cloud": lambda table: table.to_json("legacy-cloud"),
    "v1.0 with faults on every rank": with_slips,
}


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with contextlib.suppress(RankTableError):
            work()
        times.append(time.perf_counter() - start)
    return min(times)


def validating(path: Path, text: str) -> float:
    path.write_text(text, encoding="utf-8")
    return seconds(lambda: RankTable.validate(path))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.json")
        for name, form in FORMS.items():
            small, large = (validating(path, form(table_of(count))) for count in (SMALL, LARGE))
            what = f"{name}, {LARGE} ranks in {large:.2f} s; time a rank over that at {SMALL}"
            report(what, (large / LARGE) / (small / SMALL), at_most=2)

        text = table_of(LARGE).to_json()
        usual = validating(path, text)
        print(f"v1.0 over bare json.loads: {usual / seconds(lambda: json.loads(text)):.0f}x")
        nested = validating(path, "[" * 1_000_000)
        report(f"a million brackets refused in {nested * 1e3:.1f} ms, over that table", nested / usual, at_most=0.1)
        with path.open("wb") as file:
            file.truncate(1 << 32)
        huge = seconds(lambda: RankTable.validate(path))
        report(f"4 GiB refused in {huge * 1e3:.2f} ms, over that table", huge / usual, at_most=0.1)


if __name__ == "__main__":
    main()
