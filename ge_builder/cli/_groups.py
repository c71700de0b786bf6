"""The `--groups` option of the commands that take several ranks' graphs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path


def read_groups(given: str | None, paths: Sequence[Path] = ()) -> dict[str, list[int]] | None:
    """The groups that were given, or else those of the first groups.json in the folders among `paths`."""
    from ge_builder.exchange.layout import parse_group_list

    if given is None:
        given = next((str(x) for path in paths if (x := path / "groups.json").is_file()), None)
    if given is None:
        return None
    if given.lstrip().startswith(("[", "{")):
        return parse_group_list(given, "--groups")
    return parse_group_list(Path(given).read_text(encoding="utf-8-sig", errors="replace"), given)
