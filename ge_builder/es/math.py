# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The functions of GE's operator package `math`."""

import ctypes
import os
from typing import List  # noqa: UP035
from typing import Optional
from typing import Union
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType
from ge_builder.graph import Format
from ge_builder.graph import Graph
from ge_builder.graph import Tensor
from ge_builder.es._generated.activation import (
    Tanh,
)
from ge_builder.es._generated.elementwise import (
    Add,
    Mul,
)
from ge_builder.es._generated.graph import (
    Assign,
    AssignAdd,
    Const,
    Constant,
    FileConstant,
    Identity,
    IdentityN,
    NoOp,
)

__all__ = [
    "ctypes",
    "os",
    "List",
    "Optional",
    "Union",
    "GraphBuilder",
    "TensorHolder",
    "TensorLike",
    "DataType",
    "Format",
    "Graph",
    "Tensor",
    "Tanh",
    "Add",
    "Mul",
    "Assign",
    "AssignAdd",
    "Const",
    "Constant",
    "FileConstant",
    "Identity",
    "IdentityN",
    "NoOp",
]
