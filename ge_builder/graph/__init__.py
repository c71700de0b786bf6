"""Built graphs, their nodes, and tensors."""

from ge_builder.graph.graph import DumpFormat, Graph
from ge_builder.graph.node import Node
from ge_builder.graph.operator import Operator
from ge_builder.graph.tensor import Tensor
from ge_builder.graph.tensor_desc import Shape, TensorDesc
from ge_builder.graph.types import DataType, Format, Placement

__all__ = [
    "DataType",
    "DumpFormat",
    "Format",
    "Graph",
    "Node",
    "Operator",
    "Placement",
    "Shape",
    "Tensor",
    "TensorDesc",
]
