"""The option `ge.exec.value_bins`, which says what file each FileConstant's `file_id` stands for."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ge_builder.error import InvalidValueError
from ge_builder.ir import Graph

VALUE_BINS = "ge.exec.value_bins"
_EXAMPLE = '{"value_bins": [{"value_bin_id": "w", "value_bin_file": "w.bin"}]}'


def files_by_id(options: Mapping[str, str]) -> dict[str, str]:
    """As in GE, the first entry of an id counts."""
    if not options.get(VALUE_BINS):
        return {}
    try:
        table = json.loads(options[VALUE_BINS])
        lists = table.values() if isinstance(table, dict) else table
        pairs = [(entry["value_bin_id"], entry["value_bin_file"]) for entries in lists for entry in entries]
        if all(isinstance(text, str) for pair in pairs for text in pair):
            return dict(reversed(pairs))
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise InvalidValueError(f'the option "{VALUE_BINS}" must be JSON such as {_EXAMPLE}')


def resolve_file_ids(graph: Graph, options: Mapping[str, str]) -> None:
    """Give a `file_path` to each node that has none and whose `file_id` the option lists."""
    if files := files_by_id(options):
        for node in graph.all_nodes():
            if isinstance(name := node.attrs.get("file_id"), str) and name in files and not node.attrs.get("file_path"):
                node.attrs["file_path"] = files[name]
