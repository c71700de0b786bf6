"""The `--groups` option of the commands that take several ranks' graphs."""

from __future__ import annotations

from pathlib import Path


def read_groups(given: str | None) -> dict[str, list[int]] | None:
    from ge_builder.exchange.layout import parse_group_list

    if given is None:
        return None
    if given.lstrip().startswith(("[", "{")):
        return parse_group_list(given, "--groups")
    return parse_group_list(Path(given).read_text(encoding="utf-8-sig", errors="replace"), given)
