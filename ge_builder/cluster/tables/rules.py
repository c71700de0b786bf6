"""The rules that hold in more than one dialect. Each takes one pass over the devices."""

from __future__ import annotations

from collections import Counter, defaultdict

from ge_builder.cluster.tables.entry import Entry
from ge_builder.cluster.tables.fields import Address, Fields, Unique, parse_address
from ge_builder.cluster.tables.findings import Findings, Severity, quote, spans
from ge_builder.cluster.text import trim

MAX_RANKS = 65536
_MOST_DEVICES = 32
MAX_SERVER_ID = 64
MAX_NAME = 127
"""Of a super pod, a group or a pod."""


def read_server_id(server: Fields) -> str | None:
    return server.name("server_id", Severity.UNREADABLE, range(1, MAX_SERVER_ID + 1))


def address_text(device: Fields) -> str | None:
    value = device.values.get("device_ip")
    return (trim(value) or None) if isinstance(value, str) else None


def check_rank_ids(entries: list[Entry], findings: Findings, allow_gaps: bool) -> None:
    count = len(entries)
    if count > MAX_RANKS:
        findings.give_up("file", f"{count} ranks are more than the limit of {MAX_RANKS}", "split the job")
    seen = Unique(findings, "give each device its own rank", Severity.UNREADABLE)
    for entry in entries:
        seen.add(entry.rank_id, entry.rank_place)
    if allow_gaps:
        return
    absent = spans(set(range(count)) - {entry.rank_id or 0 for entry in entries if entry.rank_id is not None})
    for entry in entries:
        if entry.rank_id is not None and entry.rank_id >= count:
            problem = f"{entry.rank_id} is out of range: {count} devices take ranks 0-{count - 1}, with no gaps"
            findings.give_up(entry.rank_place, problem, f"renumber it (missing: {absent})")


def check_servers(entries: list[Entry], findings: Findings) -> None:
    servers: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.server_id is not None:
            servers[entry.server_id].append(entry)
    reported = {finding.place for finding in findings}
    for server_id, members in servers.items():
        _check_devices(server_id, [e for e in members if f"{e.place}.device_id" not in reported], findings)
        address = parse_address(server_id)
        if len(servers) > 1 and (server_id == "localhost" or (address is not None and address.is_loopback)):
            problem = "is a loopback address in a table of several servers"
            findings.warn(f"server_id {quote(server_id)}", problem, "use the address that the others know it by")
    counts = Counter(len(members) for members in servers.values())
    if len(counts) > 1:
        problem = f"have unequal device counts ({', '.join(map(str, sorted(counts)))})"
        findings.warn("servers", problem, "an A2 or A3 only runs slower, and other chips refuse it: even them out")
    contiguous(entries, "server_id", "server", findings)
    _check_addresses(entries, len(servers) > 1, findings)


def contiguous(entries: list[Entry], attribute: str, noun: str, findings: Findings) -> None:
    ranks: dict[str, set[int]] = defaultdict(set)
    for entry in entries:
        if (owner := getattr(entry, attribute)) is not None and entry.rank_id is not None:
            ranks[owner].add(entry.rank_id)
    if len(ranks) == 1:
        return
    for owner, ids in ranks.items():
        if max(ids) - min(ids) >= len(ids):
            problem = f"its ranks ({spans(ids)}) are not contiguous, which HCCL does not support"
            findings.warn(f"{noun} {quote(owner)}", problem, f"number the ranks {noun} by {noun}")


def one_family(addresses: list[tuple[str, Address]], findings: Findings) -> None:
    families = Counter(address.version for _, address in addresses)
    if len(families) > 1:
        usual = families.most_common(1)[0][0]
        for place, address in addresses:
            if address.version != usual:
                findings.refuse(place, f"{address} is IPv{address.version} among IPv{usual}", "use one IP family")


def _check_devices(server_id: str, members: list[Entry], findings: Findings) -> None:
    seen: set[int] = set()
    repeats: dict[int, str] = {}
    for entry in members:
        place, device_id = f"{entry.place}.device_id", entry.device_id
        if device_id is None:
            continue
        if device_id in seen:
            repeats.setdefault(device_id, place)
        elif device_id >= _MOST_DEVICES:
            problem = f"{device_id} is out of range: HCCL takes 0-15, and 0-31 on an Ascend 310P"
            findings.refuse(place, problem, "use the N of /dev/davinciN")
        seen.add(device_id)
    if repeats:
        problem = f"server {quote(server_id)} has device {spans(repeats)} twice"
        fix = "list each device once, or give different servers different ids"
        findings.refuse(next(iter(repeats.values())), problem, fix, Severity.UNUSABLE)


def _check_addresses(entries: list[Entry], several_servers: bool, findings: Findings) -> None:
    addresses = [(f"{entry.place}.device_ip", address) for entry in entries for address in entry.addresses]
    seen = Unique(findings, "each device has its own address")
    for place, address in addresses:
        seen.add(address, place)
        if address.is_unspecified or address.is_loopback:
            findings.warn(place, f"{address} can't be an NPU's address", "write the real one, or none on one server")
    if several_servers:
        one_family(addresses, findings)
