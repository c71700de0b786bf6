"""Take typed values out of one JSON object, forgiving what is plain and recording every fault with its place."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Hashable
from typing import Any

from ge_builder.cluster.tables.findings import Findings, Severity, quote
from ge_builder.cluster.text import trim

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_WHOLE_NUMBER = re.compile(r"\+?(\d{1,10})(?:\.0+)?")
_SYNONYMS = {"device": "devices", "devices": "device"}


def parse_address(text: str) -> Address | None:
    try:
        return None if "%" in text else ipaddress.ip_address(text)
    except ValueError:
        return None


def _bare(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


class Fields:
    """One object of a table. `missing` is the severity of an absent or unreadable value, or None if it is optional."""

    def __init__(self, values: dict[str, Any], place: str, findings: Findings) -> None:
        self.values = values
        self.place = place
        self.findings = findings
        self._loose_keys: dict[str, str] | None = None

    def at(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def has(self, key: str) -> bool:
        return self._spelling(key) is not None

    def rest(self, *taken: str) -> dict[str, Any]:
        """The other keys, with the values that were read in their mended form."""
        return {key: value for key, value in self.values.items() if key not in taken}

    def get(self, key: str, missing: Severity | None = None) -> Any:
        spelling = self._spelling(key)
        if spelling is None:
            if missing is not None:
                self.findings.refuse(self.at(key), "is missing", f'add "{key}"', missing)
            return None
        if spelling != key:
            severity = Severity.WARNING if missing is None else Severity.REFUSED
            self.findings.refuse(self.at(key), f"is spelled {quote(spelling)}", f'write "{key}"', severity)
            self.values[key] = self.values.pop(spelling)
        if self.values[key] is None:
            fix = "remove the key" if missing is None else "give it a value"
            self.findings.refuse(self.at(key), "is null", fix, missing or Severity.REFUSED)
            return self.values.pop(key)
        return self.values[key]

    def text(self, key: str, missing: Severity | None = None, *, free: bool = False) -> str | None:
        """A string. In `free` text, such as a name, HCCL takes spaces as part of it."""
        value = self.get(key, missing)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            self.findings.refuse(self.at(key), f"is {quote(value)}", "write a string", missing or Severity.REFUSED)
            return None
        text = self.values[key] = trim(str(value))
        if not isinstance(value, str):
            self.findings.refuse(self.at(key), f"is the number {quote(value)}, not a string", f"write {quote(text)}")
        elif text != value:
            severity = Severity.WARNING if free else Severity.REFUSED
            self.findings.refuse(self.at(key), f"{quote(value)} has stray spaces", f"write {quote(text)}", severity)
        return text

    def name(self, key: str, missing: Severity | None, lengths: range) -> str | None:
        """Free text of a limited length, which HCCL counts in bytes."""
        text = self.text(key, missing, free=True)
        if text is not None and (size := len(text.encode(errors="replace"))) not in lengths:
            problem = f"has {size} {'characters' if text.isascii() else 'bytes'}" if text else "is empty"
            self.findings.refuse(self.at(key), problem, f"use {lengths[0]}-{lengths[-1]} characters")
        return text

    def number(
        self, key: str, missing: Severity | None = None, within: range | None = None, *, quoted: bool = True
    ) -> int | None:
        """A whole number, which the dialect writes as a string if `quoted`."""
        value = self.get(key, missing)
        if value is None:
            return None
        if value == "" and missing is None:
            self.findings.refuse(self.at(key), "is empty", "write a number, or remove the key")
            return None
        match = _WHOLE_NUMBER.fullmatch(trim(str(value)))
        if match is None:
            problem = f"{quote(value)} is not a whole number of 0 or more"
            self.findings.refuse(self.at(key), problem, "write decimal digits", missing or Severity.REFUSED)
            return None
        number = int(match[1])
        fix = f'write "{number}"' if quoted else f"write {number}"
        if quoted and not isinstance(value, str):
            self.findings.refuse(self.at(key), f"is the number {quote(value)}, not a string", fix)
        elif not quoted and not isinstance(value, int):
            self.findings.refuse(self.at(key), f"is {quote(value)}, not a JSON integer", fix)
        elif quoted and not (value.isascii() and value.isdigit()):
            self.findings.refuse(self.at(key), f"{quote(value)} has stray spaces or signs", fix)
        if within is not None and number not in within:
            self.findings.refuse(self.at(key), f"{number} is out of range", f"use {within[0]}-{within[-1]}")
        self.values[key] = str(number)
        return number

    def count(self, key: str, actual: int, what: str, missing: Severity | None, *, quoted: bool = True) -> None:
        stated = self.number(key, missing, quoted=quoted)
        if stated is not None and stated != actual:
            problem = f"says {stated}, but there are {actual} {what}"
            self.findings.refuse(self.at(key), problem, f"set it to {actual}, or mend the list")

    def port(self, key: str, *, quoted: bool = True) -> int | None:
        port = self.number(key, within=range(1, 65536), quoted=quoted)
        if port is not None and 0 < port < 1024:
            self.findings.warn(self.at(key), f"{port} is a reserved port", "use 1024-65535")
        return port

    def addresses(self, key: str, missing: Severity | None = None, *, several: bool = True) -> list[Address]:
        """The addresses that parse. Where `several` may stand, an empty string means none."""
        text = self.text(key, missing)
        if text == "" and not several:
            self.findings.refuse(self.at(key), "is empty", "write an IP address, or remove the key")
        if not text:
            return []
        parts = text.removesuffix(",").split(",") if several else [text]
        parsed = [parse_address(part.strip()) for part in parts]
        if None not in parsed and any(part != part.strip() for part in parts):
            self.values[key] = ",".join(part.strip() for part in parts)
            self.findings.refuse(self.at(key), f"{quote(text)} has stray spaces", f"write {quote(self.values[key])}")
        if None in parsed:
            source = "`hccn_tool -i DEVICE -ip -g` prints it" if "device" in key else "or remove the key"
            self.findings.refuse(self.at(key), f"{quote(text)} is not an IP address", f"write the real one ({source})")
        return [address for address in parsed if address is not None]

    def objects(
        self, key: str, missing: Severity | None = Severity.UNREADABLE, *, may_be_empty: bool = False
    ) -> list[Fields]:
        value = self.get(key, missing)
        severity = missing or Severity.REFUSED
        if value is None:
            return []
        if isinstance(value, dict):  # PowerShell writes a list of one so
            self.findings.refuse(self.at(key), "is one object, not a list", "put it in [ ]")
            value = self.values[key] = [value]
        if not isinstance(value, list):
            self.findings.refuse(self.at(key), f"is {quote(value)}", "write a list of objects", severity)
            return []
        if not value and not may_be_empty:
            self.findings.refuse(self.at(key), "is empty", "list at least one entry", severity)
        children = []
        for index, item in enumerate(value):
            place = f"{self.at(key)}[{index}]"
            if isinstance(item, dict):
                children.append(Fields(item, place, self.findings))
            else:
                self.findings.refuse(place, f"is {quote(item)}", "write an object", severity)
        return children

    def _spelling(self, key: str) -> str | None:
        if key in self.values:
            return key
        if self._loose_keys is None:
            self._loose_keys = {_bare(name): name for name in self.values}
        return self._loose_keys.get(_bare(key)) or self._loose_keys.get(_SYNONYMS.get(key, ""))


class Unique:
    """Reports each value that was seen before, with the place of the first."""

    def __init__(self, findings: Findings, fix: str, severity: Severity = Severity.REFUSED) -> None:
        self._findings, self._fix, self._severity = findings, fix, severity
        self._places: dict[Hashable, str] = {}

    def add(self, value: Hashable, place: str) -> None:
        if value is not None and (first := self._places.setdefault(value, place)) != place:
            shown = value if isinstance(value, int) else quote(str(value))
            self._findings.refuse(place, f"{shown} is a duplicate of {first}", self._fix, self._severity)
