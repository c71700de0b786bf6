"""`python_lib`: installed versions, against the other hosts' and against a requirements file."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from ge_builder.cluster.tables.findings import quote
from ge_builder.cluster.text import read_text, trim
from ge_builder.error import GeError
from ge_builder.precheck.base import Check, Facts, Note, Result, disagreement
from ge_builder.precheck.job import Job

_MAX_BYTES = 1 << 20
_MAX_FILES = 32
_ABSENT = "not installed"
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[=\s]*(.+)")
_NO_VERSION = re.compile(r"-e|--editable|[\w+]+://|[./~]|\S+\.(whl|zip|tar\.gz)$")


class PythonLib(Check):
    name = "python_lib"

    def on_host(self, job: Job, notes: list[Note]) -> Facts:
        installed = {"python": platform.python_version()}
        for distribution in importlib.metadata.distributions():
            try:
                metadata = distribution.metadata
            except (OSError, UnicodeDecodeError) as error:
                notes.append(Note("warning", f"a package in {distribution.locate_file('')} was left out: {error}"))
                continue
            if metadata and "Name" in metadata and "Version" in metadata:
                installed.setdefault(canonicalize_name(metadata["Name"]), metadata["Version"])
        for line in importlib.metadata.requires("ge-builder") or () if "ge-builder" in installed else ():
            if _applies(need := Requirement(line)):
                notes += _unmet(need, "ge-builder", installed)
        if job.requirements is not None:
            try:
                notes += _check_file(job.requirements, installed, set(), optional=False)
            except GeError as error:
                notes.append(Note("failed", str(error)))
        return installed

    def judge(self, job: Job, hosts: Mapping[int, Facts], measured: Any) -> Result:
        notes, partial = [], []
        names = sorted({name for installed in hosts.values() for name in installed})
        for name in names:
            versions = {node: installed.get(name, _ABSENT) for node, installed in hosts.items()}
            if len(set(versions.values()) - {_ABSENT}) > 1:
                notes.append(Note("failed", f"{name} differs between hosts: {disagreement(versions)}"))
            elif split := disagreement(versions):
                partial.append(Note("warning", f"{name} is not on every host: {split}"))
        against = ["ge-builder's needs", *["the other hosts'"] * (len(hosts) > 1)]
        against += [job.requirements.name] if job.requirements else []
        rows = [{"node_rank": node, "versions": installed} for node, installed in hosts.items()]
        return Result(f"{len(names)} versions against {' and '.join(against)}", notes + partial, {"hosts": rows})


def _check_file(path: Path, installed: Facts, seen: set[tuple[Path, bool]], optional: bool) -> Iterator[Note]:
    """Check the packages of a pip requirements file. Those of a constraints file are `optional`."""
    if (path.resolve(), optional) in seen:
        return
    seen.add((path.resolve(), optional))
    if len(seen) > _MAX_FILES:
        raise GeError(f"{path}: the requirements include more than the limit of {_MAX_FILES} files")
    for number, line in _logical_lines(read_text(path, _MAX_BYTES).content):
        place = f"{path.name}, line {number},"
        if include := _INCLUDE.fullmatch(line):
            constraints = optional or include[1] in ("-c", "--constraint")
            yield from _check_file(path.parent / include[2].strip("\"'"), installed, seen, constraints)
        elif _NO_VERSION.match(line):
            yield Note("warning", f"{place} names no version, so {quote(line)} was not checked")
        elif not line.startswith("-"):
            try:
                requirement = Requirement(line.partition(" --")[0])
                applies = _applies(requirement)
            except (ValueError, KeyError):  # a marker may parse, and still have no meaning
                yield Note("failed", f"{place} is not a requirement: {quote(line)}; write one such as numpy==2.1.0")
                continue
            if applies and (not optional or canonicalize_name(requirement.name) in installed):
                yield from _unmet(requirement, place, installed)


def _logical_lines(content: str) -> Iterator[tuple[int, str]]:
    pending: list[str] = []
    for number, raw in enumerate([*content.split("\n"), ""], 1):
        line = trim(re.split(r"(?:^|\s)#", raw, maxsplit=1)[0])
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := " ".join(" ".join(pending).split()):
                yield number - len(pending) + 1, joined
            pending = []


def _applies(requirement: Requirement) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": ""})


def _unmet(requirement: Requirement, asker: str, installed: Facts) -> Iterator[Note]:
    version = installed.get(canonicalize_name(requirement.name))
    try:
        met = version is not None and requirement.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        met = not requirement.specifier
    if not met:
        wanted = f"{requirement.name}{requirement.specifier}"
        yield Note("failed", f"{requirement.name} is {version or _ABSENT}, but {asker} asks for {wanted}")
