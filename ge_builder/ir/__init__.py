"""Graphs as plain data. Internal."""

from ge_builder._arrays import Array
from ge_builder.ir.dtypes import DataType, Format
from ge_builder.ir.graph import Graph, UserPasses
from ge_builder.ir.node import Desc, Node, Value
from ge_builder.ir.origin import Origin, Piece, WeightSource
from ge_builder.ir.proto import Attr, AttrType, Kind, Port, Proto, Subgraph
from ge_builder.ir.sizes import Size
from ge_builder.ir.types import UNKNOWN, UNKNOWN_RANK, Shape, TensorData, TensorType

__all__ = [
    "UNKNOWN",
    "UNKNOWN_RANK",
    "Array",
    "Attr",
    "AttrType",
    "DataType",
    "Desc",
    "Format",
    "Graph",
    "Kind",
    "Node",
    "Origin",
    "Piece",
    "Port",
    "Proto",
    "Shape",
    "Size",
    "Subgraph",
    "TensorData",
    "TensorType",
    "UserPasses",
    "Value",
    "WeightSource",
]
