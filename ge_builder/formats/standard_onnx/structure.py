"""What a model's nodes read and call, and the scopes that their names tell, before anything is converted."""

from __future__ import annotations

import graphlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx

from ge_builder.error import FormatError
from ge_builder.formats.standard_onnx.problems import damaged, printable, quoted

FunctionKey: TypeAlias = tuple[str, str, str]
MOST_DEPTH = 32
MOST_INLINED = 200_000
TOO_DEEP = f"its functions and subgraphs call themselves, or nest more than {MOST_DEPTH} deep"
TOO_MANY = f"inlining its functions would add more than {MOST_INLINED} nodes"


def callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attr.g for attr in node.attribute if attr.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = itertools.chain((y.name for y in graph.output), *map(_reads, graph.node))
        yield from (name for name in used if name not in own)


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in the file's order unless that has a reader before its writer."""
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if writers.setdefault(name, index) != index:
                raise damaged(f"two nodes give the tensor {quoted(name)}")
    before: dict[int, list[int]] = {}
    pending = [writers[name] for name in outputs if name in writers]
    while pending:
        if (index := pending.pop()) not in before:
            before[index] = [writers[name] for name in _reads(nodes[index]) if name in writers]
            pending += before[index]
    if all(writer < reader for reader, found in before.items() for writer in found):
        return [nodes[index] for index in sorted(before)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise damaged(f"its nodes form a cycle through {quoted(node.name or node.op_type)}") from None


def inlined_size(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> int:
    """The number of nodes once the model's own functions are inlined. Past the limits it raises."""
    known: dict[FunctionKey, int] = {}

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MOST_DEPTH:
            raise FormatError(TOO_DEEP)
        keys = [callee(node) for node in all_nodes(nodes)]
        for key in keys:
            if key in functions and key not in known:
                known[key] = size(functions[key].node, depth + 1)
        return sum(1 + known.get(key, 0) for key in keys)

    if (total := size(graph.node, 0)) > sum(1 for _ in all_nodes(graph.node)) + MOST_INLINED:
        raise FormatError(TOO_MANY)
    return total


def scope_of(node: onnx.NodeProto) -> str:
    """The path of the module that made a node, as PyTorch's two exporters record it, or ""."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and isinstance(entry.value, str):
            paths = re.findall(r"'([^']*)'", entry.value)
            return printable(paths[-2]) if len(paths) > 1 else ""
    parts = [part for part in printable(node.name).split("/")[:-1] if part]
    # A Sequential "a" and its item appear as "/a/a.0/".
    pairs = itertools.pairwise([*parts, ""])
    return ".".join(part for part, following in pairs if not following.startswith(f"{part}."))
