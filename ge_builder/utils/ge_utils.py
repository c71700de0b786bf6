"""`GeUtils`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NoReturn

from ge_builder.error import InvalidValueError, UnsupportedError
from ge_builder.graph import DataType, Graph, Node
from ge_builder.graph._arguments import LISTS, Ints, expect, expect_shape, wrong_type
from ge_builder.ir import Array, TensorType
from ge_builder.ops.inference.attrs import CONVERTERS
from ge_builder.ops.inference.infer import infer_graph

__all__ = ["GeUtils"]


class GeUtils:
    @staticmethod
    def infer_shape(graph: Graph, input_shapes: Sequence[Ints] | Array) -> None:
        """Declare the inputs' shapes, by index, infer every desc, and store the attributes' defaults.

        As in GE, an input with no declared dtype counts as DT_FLOAT. If a shape does not fit, the graph is unchanged.
        """
        target = expect("graph", graph, Graph)._graph
        if not isinstance(input_shapes, LISTS):
            raise wrong_type("input_shapes", "a list of shapes", input_shapes)
        shapes = [expect_shape(f"input_shapes[{index}]", shape) for index, shape in enumerate(input_shapes)]
        values = [node.outputs[0] for node in target.inputs]
        if len(shapes) != len(values):
            raise InvalidValueError(
                f'graph "{graph.name}" has {len(values)} inputs, but {len(shapes)} shapes are given'
            )
        feeds = [
            TensorType(value.declared.dtype if value.declared.typed else DataType.DT_FLOAT, shape)
            for value, shape in zip(values, shapes, strict=True)
        ]
        infer_graph(target, feeds)
        for value, feed in zip(values, feeds, strict=True):
            desc = value.declare()
            desc.dtype, desc.shape, desc.origin_shape = feed.dtype, feed.shape, feed.shape
        for node in target.all_nodes():
            for attr in node.proto.attrs:
                if attr.default is not None and not node.is_variable:
                    node.attrs.setdefault(attr.name, CONVERTERS[attr.type](copy.copy(attr.default)))

    @staticmethod
    def check_node_support_on_aicore(node: Node) -> NoReturn:
        """Refused: only CANN's compiler knows which kernels a device has."""
        expect("node", node, Node)
        raise UnsupportedError("check_node_support_on_aicore needs an NPU device's kernel library, which CANN has")
