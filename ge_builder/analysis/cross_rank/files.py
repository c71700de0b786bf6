"""Sort graph files into sets of one per rank."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ge_builder import formats
from ge_builder._text import first_few
from ge_builder.error import FormatError, InvalidValueError
from ge_builder.ir import Graph

_PARTITION = re.compile("partition[0-9]+_rank[0-9]+")
"""GE's name for a piece of a graph that it has cut up. This "rank" is the piece's place in the order."""
_RANK = re.compile(rf"{_PARTITION.pattern}|[_-]?(?<![A-Za-z])rank[_-]?([0-9]{{1,6}})(?![0-9])", re.IGNORECASE)
_TORCHAIR_DUMP = re.compile(r"(dynamo_[a-z]+)_.*_pid_[0-9]+(?:_ts_[0-9]+)?")
_PROCESS_FOLDER = re.compile(r"(?:pid_[0-9]+_deviceid|[0-9]+)_([0-9]+)")
_DUMP = re.compile(r"ge_(?:onnx|proto)_[0-9]+_(?:graph_([0-9]+)_)?(.*)")
_GRAPH_FIELD = re.compile(
    rb"^(?:\xef\xbb\xbf)?(?:graph \{\s+(?:name:|node \{|op \{|input:)|op \{\s+name:)", re.MULTILINE
)
_BEST_STAGES = ("AfterInfershape", "PreRunBegin")
"""These still hold the graph as it was written; the first also has the shapes of operators that we don't know."""


class Loaded(NamedTuple):
    path: Path
    graph: Graph


Files: TypeAlias = list[Loaded | None]


@dataclass
class FileSet:
    """One graph's file for each rank; None for a rank that has none."""

    name: str
    files: Files
    by_position: bool = False
    """Whether only the order of the arguments told the ranks."""


@dataclass
class Selection:
    sets: list[FileSet]
    unreadable: list[str] = field(default_factory=list)
    """Why each of the other files that were found could not be loaded."""


def select_files(paths: Sequence[Path], leave_out: Path | None = None) -> Selection:
    """Sort the paths into sets. Folders are searched; files are one per rank, by their names or else as given.

    `leave_out` is a file that the folders may hold and that is no rank's.
    """
    if any(path.is_dir() for path in paths):
        return _search(paths, leave_out)
    labels = [_named_rank(path.parts[-2:]) or 0 for path in paths]
    if is_named := sorted(labels) == list(range(len(paths))):
        paths = [path for _, path in sorted(zip(labels, paths, strict=True))]
    elif 1 < len(set(labels)) < len(paths) == len(set(paths)):  # a pattern that matched several files of each rank
        return _search(paths)
    graphs = {path: formats.load(path) for path in paths}
    return Selection([_set_of([Loaded(path, graphs[path]) for path in paths], by_position=not is_named)])


def _set_of(files: Sequence[Loaded | None], by_position: bool = False) -> FileSet:
    names = list(dict.fromkeys(file.graph.name for file in files if file))
    return FileSet(first_few(names, 3), list(files), by_position)


def _search(paths: Sequence[Path], leave_out: Path | None = None) -> Selection:
    found = [(position, root, path) for position, root in enumerate(paths) for path in _files_in(root)]
    by_rank = _by_rank([x for x in found if leave_out is None or not x[2].samefile(leave_out)])
    selection = Selection([])
    by_name: dict[str, list[list[Loaded]]] = defaultdict(lambda: [[] for _ in by_rank])
    for rank, own in enumerate(by_rank):
        for path in _worth_loading(own):
            try:
                graph = formats.load(path)
            except FormatError as error:
                selection.unreadable.append(str(error))
                continue
            by_name[_without_rank(graph.name)][rank].append(Loaded(path, graph))
    if not by_name:
        where = ", ".join(map(str, paths))
        raise InvalidValueError(
            "\n".join([f"no .air, ge_proto or ge_onnx file to check in {where}", *selection.unreadable])
        )
    chosen = [_one_stage(ranks) for _, files in sorted(by_name.items()) for ranks in _graphs_in(files)]
    whole, partial = [files for files in chosen if None not in files], [files for files in chosen if None in files]
    selection.sets = [_set_of(files) for files in (_joined(partial, whole) or chosen)]
    return selection


def _joined(partial: Sequence[Files], whole: Sequence[Files]) -> list[Files]:
    """Join the `partial` sets where the ranks only gave one graph different names, as pipeline stages do.

    Returns all the sets, or none if they can't be joined. Where each rank has several, their files' names pair them.
    """
    columns = [[file for file in column if file] for column in zip(*partial, strict=True)]
    if all(len(column) == 1 for column in columns):
        return [*whole, [column[0] for column in columns]] if columns else []
    by_name = [{_parse(file.path): file for file in column} for column in columns]
    distinct = sum(map(len, by_name)) == sum(map(len, columns))
    if distinct and all(own.keys() == by_name[0].keys() for own in by_name):
        return [*whole, *([own[name] for own in by_name] for name in sorted(by_name[0]))]
    return []


def _files_in(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and (path := Path(folder, name)).is_file() and _holds_a_graph(path):
                yield path


def _holds_a_graph(path: Path) -> bool:
    """A dump that was renamed is told from logs and notes by its first lines."""
    if path.suffix.lower() not in (".txt", ".pbtxt"):
        return path.suffix.lower() == ".air"
    if _is_named_as_dump(path):
        return True
    try:
        with path.open("rb") as file:
            return bool(_GRAPH_FIELD.search(file.read(4096)))
    except OSError:
        return False


def _named_rank(parts: Sequence[str]) -> int | None:
    """The rank in a file's name, or else in that of the nearest folder."""
    return next((int(number) for part in reversed(parts) for number in reversed(_RANK.findall(part)) if number), None)


def _without_rank(name: str) -> str:
    return _RANK.sub(lambda found: "" if found[1] else found[0], name)


def _is_named_as_dump(path: Path) -> bool:
    return path.name.startswith(("ge_proto", "ge_onnx")) or bool(_TORCHAIR_DUMP.fullmatch(path.stem))


def _by_rank(found: Sequence[tuple[int, Path, Path]]) -> list[list[Path]]:
    """Each rank's files, by the ranks in their names (rank 0's have none), or else by argument, folder and device."""
    roots_count = len({root for _, root, _ in found}) > 1  # the name of the only folder tells no ranks apart
    names = (
        path.parts[-2:] if path == root else (root.name * roots_count, *path.relative_to(root).parts)
        for _, root, path in found
    )
    labels = list(map(_named_rank, names))
    owners: dict[Any, list[Path]] = defaultdict(list)
    if any(labels):
        for label, (_, _, path) in zip(labels, found, strict=True):
            owners[label or 0].append(path)
        return [_latest_process(owners[rank]) for rank in range(max(owners) + 1)]
    for position, root, path in found:
        process = _PROCESS_FOLDER.fullmatch(path.parent.name)
        if process and root == path.parent:  # the processes' own folders were given, in the order of their pids
            owners[0, _natural(root.parent), int(process[1])].append(path)
        else:
            folder = path.parent.parent if process else path.parent
            owners[position, _natural(folder), int(process[1]) if process else -1].append(path)
    if any(device >= 0 for _, _, device in owners):
        owners = {owner: paths for owner, paths in owners.items() if owner[2] >= 0}
    return [_latest_process(owners[owner]) for owner in sorted(owners)]


def _natural(path: Path) -> tuple[str | int, ...]:
    """A sort key that puts host2 before host10."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(path))))


def _latest_process(paths: Sequence[Path]) -> list[Path]:
    """Each run dumps into folders of its own; those of earlier runs are left out."""
    in_process = {path for path in paths if _PROCESS_FOLDER.fullmatch(path.parent.name)}
    latest = max(in_process, key=_age_key).parent if in_process else None
    return [path for path in paths if path not in in_process or path.parent == latest]


def _age_key(path: Path) -> tuple[int, str]:
    return path.stat().st_mtime_ns, path.name


class _Name(NamedTuple):
    graph_id: str
    stage: str


def _parse(path: Path) -> _Name:
    stem = _without_rank(path.stem)
    if by_torchair := _TORCHAIR_DUMP.fullmatch(stem):
        return _Name("", by_torchair[1])
    dump = _DUMP.fullmatch(stem)
    return _Name(dump[1] or "", dump[2]) if dump else _Name("", stem)


def _is_compiler_stage(stage: str) -> bool:
    return stage[:1].isupper() or bool(_PARTITION.search(stage))


def _worth_loading(paths: Sequence[Path]) -> list[Path]:
    """The files to load: of the hundred stages that GE dumps of a graph, only `_BEST_STAGES` if one is there."""
    names = {path: _parse(path) for path in paths}
    well_dumped = {name.graph_id for name in names.values() if name.stage in _BEST_STAGES}
    as_proto = {name for path, name in names.items() if path.name.startswith("ge_proto")}
    return [
        path
        for path, name in names.items()
        if not (name.graph_id and name.graph_id in well_dumped and _is_compiler_stage(name.stage))
        or (name.stage in _BEST_STAGES and (path.name.startswith("ge_proto") or name not in as_proto))
    ]


def _graphs_in(found: list[list[Loaded]]) -> Iterator[list[list[Loaded]]]:
    """Split the ranks' files of one graph name into graphs: one, unless file names or graph ids tell several apart."""
    renamed = [file for file in found[0] if not _is_named_as_dump(file.path)]
    kinds = ([file for file in renamed if file.path.suffix.lower() == kind] for kind in (".air", ".txt", ".pbtxt"))
    saved = max(kinds, key=len)
    names = [{name for file in own if (name := _parse(file.path)).graph_id} for own in found]
    if len(found) == 1 and len(saved) > 1:
        yield [[file] for file in sorted(saved, key=lambda file: _natural(file.path))]
    elif len(stems := set.intersection(*map(_saved_stems, found))) > 1:  # such as prefill and decode, both unnamed
        for stem in sorted(stems):
            yield [[file for file in own if _parse(file.path).stage == stem] for own in found]
    elif any(len({name.stage for name in own}) < len(own) for own in names):  # one stage under several ids
        for graph_id in sorted({name.graph_id for own in names for name in own}):
            yield [[file for file in own if _parse(file.path).graph_id == graph_id] for own in found]
    else:
        yield found


def _saved_stems(files: Iterable[Loaded]) -> set[str]:
    return {_parse(file.path).stage for file in files if file.path.suffix.lower() == ".air"}


def _one_stage(found: Sequence[Sequence[Loaded]]) -> Files:
    """Each rank's best file, from a stage that all of them have if there is one."""
    shared = set.intersection(*({_parse(file.path).stage for file in own} for own in found if own))
    return [_best([x for x in own if _parse(x.path).stage in shared] or own) for own in found]


def _best(files: Iterable[Loaded]) -> Loaded | None:
    def merit(file: Loaded) -> tuple[Any, ...]:
        stage, is_onnx = _parse(file.path).stage, file.path.name.startswith("ge_onnx")
        order = _BEST_STAGES.index(stage) if stage in _BEST_STAGES else len(_BEST_STAGES)
        return is_onnx and bool(file.graph.cannot_run), order, file.path.suffix != ".air", is_onnx, stage

    return min(sorted(files, key=lambda file: _age_key(file.path), reverse=True), key=merit, default=None)
