"""`Graph`: inspect, edit, dump and save a built graph."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Any, Self

from ge_builder import ir
from ge_builder.error import GeError
from ge_builder.graph._arguments import NotCopyable, PathLike, expect, expect_int, expect_path
from ge_builder.graph._attributes import read_value, stored_value
from ge_builder.graph.node import Node
from ge_builder.ops.editing.editor import Editor

__all__ = ["DumpFormat", "Graph"]


class DumpFormat(Enum):
    kOnnx = 0
    kTxt = 1
    kReadable = 2


_PREFIXES = {DumpFormat.kOnnx: "ge_onnx", DumpFormat.kTxt: "ge_proto", DumpFormat.kReadable: "ge_readable"}


def load(path: PathLike) -> Graph:
    """The graph in an `.air`, ge_proto, ge_onnx or standard ONNX file, whatever the file is called."""
    from ge_builder import formats

    return Graph._view(formats.load(expect_path("path", path)))


class Graph(NotCopyable):
    """A graph from `GraphBuilder.build_and_reset` or a file. An edit never raises for shapes or dtypes: the next
    dump, check or run infers them again."""

    def __init__(self, name: str = "graph") -> None:
        self._graph = self._root = ir.Graph(expect("name", name, str))
        self._handed_over = False

    @classmethod
    def _view(cls, graph: ir.Graph, root: ir.Graph | None = None) -> Self:
        self = cls()
        self._graph, self._root = graph, root or graph
        return self

    @property
    def name(self) -> str:
        return self._graph.name

    def get_direct_nodes(self) -> list[Node]:
        return [Node._view(node, self._graph, self._root) for node in self._graph.nodes]

    def get_all_nodes(self) -> list[Node]:
        """Each node, followed by the nodes of its subgraphs."""
        return self._nodes_of(self._graph)

    def _nodes_of(self, graph: ir.Graph) -> list[Node]:
        nodes = []
        for node in graph.nodes:
            nodes.append(Node._view(node, graph, self._root))
            for subgraph in node.subgraphs:
                nodes += self._nodes_of(subgraph)
        return nodes

    def find_node_by_name(self, name: str) -> Node:
        """This graph's own nodes come before those of its subgraphs."""
        expect("name", name, str)
        for graph in (self._graph, *self._graph.subgraphs()):
            for node in graph.nodes:
                if node.name == name:
                    return Node._view(node, graph, self._root)
        raise GeError(f'graph "{self.name}" has no node "{name}"')

    def get_attr(self, key: str) -> Any:
        return read_value(self._graph.attrs, key, f'graph "{self.name}"')

    def set_attr(self, key: str, value: Any) -> None:
        self._graph.attrs[key] = stored_value(key, value)

    def add_data_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        ports = expect_int("src_port_index", src_port_index), expect_int("dst_port_index", dst_port_index)
        self._require_members(src_node, dst_node)
        value, slot = src_node._output(ports[0]), dst_node._slot(ports[1])
        if (present := dst_node._node.inputs[slot]) is not None:
            raise GeError(f"input {slot} of {dst_node.name} already reads {present.name}; call remove_edge first")
        Editor.of(dst_node._graph).set_input(dst_node._node, slot, value)
        dst_node._edited()

    def add_control_edge(self, src_node: Node, dst_node: Node) -> None:
        self._require_members(src_node, dst_node)
        Editor.of(dst_node._graph).run_after(dst_node._node, src_node._node)
        dst_node._edited()

    def remove_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        """Ports -1 and -1 mean the control edge."""
        ports = expect_int("src_port_index", src_port_index), expect_int("dst_port_index", dst_port_index)
        self._require_members(src_node, dst_node)
        source, target = src_node._node, dst_node._node
        if ports == (-1, -1) and source in target.control_inputs:
            Editor.of(dst_node._graph).drop_control_edge(target, source)
        elif ports != (-1, -1) and target.inputs[dst_node._slot(ports[1])] is src_node._output(ports[0]):
            Editor.of(dst_node._graph).set_input(target, ports[1], None)
        else:
            raise GeError(f"there is no edge from {source.name}:{ports[0]} to {target.name}:{ports[1]}")
        dst_node._edited()

    def remove_node(self, node: Node) -> None:
        """Remove the node with its edges; inputs that read it are left unconnected."""
        self._require_members(node, node)
        removed = node._node
        Editor.of(node._graph).remove(removed)
        removed.inputs, removed.control_inputs = [None] * len(removed.inputs), ()
        node._edited()

    def _require_members(self, src_node: Node, dst_node: Node) -> None:
        owner = expect("the node", src_node, Node)._graph
        for node in (src_node, expect("the node", dst_node, Node)):
            is_ours = owner is self._graph or owner in self._graph.subgraphs()
            if not is_ours or node._graph is not owner or node._node not in Editor.of(owner):
                raise GeError(f'{node._node.label} is not a node of graph "{owner.name if is_ours else self.name}"')

    def get_all_subgraphs(self) -> list[Graph]:
        return [Graph._view(graph, self._root) for graph in self._graph.subgraphs()]

    def get_subgraph(self, name: str) -> Graph | None:
        expect("name", name, str)
        return next((graph for graph in self.get_all_subgraphs() if graph.name == name), None)

    def add_subgraph(self, subgraph: Graph) -> None:
        added = expect("subgraph", subgraph, Graph)._graph
        taken = {graph.name for graph in (self._root, *self._root.subgraphs())}
        for graph in (added, *added.subgraphs()):
            if graph.name in taken:
                raise GeError(f'graph "{self._root.name}" already holds a graph named "{graph.name}"; rename it')
        self._graph.loose_subgraphs.append(added)

    def remove_subgraph(self, name: str) -> None:
        """An unknown name is not an error. A node that called the subgraph can no longer run."""
        expect("name", name, str)
        for graph in (self._graph, *self._graph.subgraphs()):
            graph.loose_subgraphs = [loose for loose in graph.loose_subgraphs if loose.name != name]
            for node in graph.nodes:
                kept = [called for called in node.subgraphs if called.name != name]
                if len(kept) < len(node.subgraphs):  # the rest would shift into other roles
                    graph.loose_subgraphs += kept
                    node.subgraphs = ()
        self._root.inferred = False

    def dump_to_file(self, format: DumpFormat = DumpFormat.kReadable, suffix: str = "") -> Path:
        """Write a text dump, without the weights, under GE's name for it, and return its path."""
        from ge_builder import formats

        text_format = formats.TextFormat(_PREFIXES[expect("format", format, DumpFormat)])
        return formats.dump(self._alone(), text_format, expect("suffix", suffix, str))

    def dump_to_stream(self, format: DumpFormat = DumpFormat.kReadable) -> str:
        """The text that `dump_to_file` writes."""
        from ge_builder import formats

        text_format = formats.TextFormat(_PREFIXES[expect("format", format, DumpFormat)])
        return "".join(formats.dump_text(self._alone(), text_format, formats.Detail.SMALL_TENSORS))

    def save_to_air(self, file_path: PathLike) -> None:
        """Save the graph with its weights. A bare file name goes under ASCEND_WORK_PATH, if that is set."""
        from ge_builder import formats

        formats.save_air(self._alone(), formats.air_path(expect_path("file_path", file_path)))

    def load_from_air(self, file_path: PathLike) -> None:
        """Become the graph in an `.air` file, name included. After a failure this graph is as it was."""
        from ge_builder import formats

        self._graph = self._root = formats.load(expect_path("file_path", file_path), only_air=True)
        self._handed_over = False

    def _alone(self) -> ir.Graph:
        """Writing infers a subgraph by itself, which must not replace the types that its caller gave it."""
        return self._graph if self._graph is self._root else self._graph.copy()

    def __str__(self) -> str:
        return self.dump_to_stream()

    def __repr__(self) -> str:
        return f'<Graph "{self.name}" of {len(self._graph.nodes)} nodes>'

    def _repr_html_(self) -> str:
        from ge_builder.formats.notebook import graph_html

        return graph_html(self._graph)
