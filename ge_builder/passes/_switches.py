"""GE's two options that turn passes on and off."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from ge_builder.compiler.user_passes import SWITCH_FILE, SWITCHES
from ge_builder.error import InvalidValueError


def switches(options: Mapping[str, str]) -> dict[str, bool]:
    """By a pass's name, or "ALL" for the others, whether it is on. The list in the option wins over the file."""
    states = _from_file(options[SWITCH_FILE]) if options.get(SWITCH_FILE) else {}
    for entry in filter(str.strip, options.get(SWITCHES, "").split(";")):
        name, _, state = (part.strip() for part in entry.partition(":"))
        if state not in ("on", "off"):
            raise InvalidValueError(f'the option "{SWITCHES}" holds "{entry}"; write it as "MyPass:off;Other:on"')
        states[name] = state == "on"
    return states


def _from_file(path: str) -> dict[str, bool]:
    try:
        listed = json.loads(Path(path).read_bytes()).get("Switch", {}).get("GraphFusion", {})
        return {name: state == "on" for name, state in listed.items()}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidValueError(
            f'can\'t use {path}, of the option "{SWITCH_FILE}": {error}; '
            'it is JSON such as {"Switch": {"GraphFusion": {"MyPass": "off"}}}'
        ) from None
