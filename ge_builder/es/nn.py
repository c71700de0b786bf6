# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The functions of GE's operator package `nn`."""

import typing as _typing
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
from ge_builder.es import _packages
from ge_builder.es._generated.activation import (
    Elu,
    FastGelu,
    GLU,
    GeGluV2,
    GeGluV2Output,
    Gelu,
    GeluV2,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    LogSigmoid,
    LogSoftmaxV2,
    Mish,
    PRelu,
    Relu,
    Sigmoid,
    SoftmaxV2,
    SwiGlu,
    Swish,
    Tanh,
    ThresholdV2,
)
from ge_builder.es._generated.control import (
    Case,
    If,
    PartitionedCall,
    While,
)
from ge_builder.es._generated.conv_pool import (
    AdaptiveAvgPool2d,
    AvgPool,
    AvgPoolV2,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    MaxPool,
    MaxPoolV3,
    MaxPoolWithArgmaxV1,
    MaxPoolWithArgmaxV1Output,
    ResizeNearestNeighborV2,
)
from ge_builder.es._generated.creation import (
    Empty,
)
from ge_builder.es._generated.elementwise import (
    Adds,
    Erfinv,
    Rsqrt,
)
from ge_builder.es._generated.index import (
    EmbeddingBag,
    EmbeddingBagOutput,
    Gather,
    GatherElements,
    GatherNd,
    GatherV2,
    IndexByTensor,
    InplaceIndexAdd,
    ScatterElements,
    ScatterNdUpdate,
    ScatterUpdate,
)
from ge_builder.es._generated.kv_cache import (
    Scatter,
    ScatterPaKvCache,
    ScatterPaKvCacheOutput,
)
from ge_builder.es._generated.matmul import (
    BatchMatMul,
    BatchMatMulV2,
    GEMM,
    MatMul,
    MatMulV2,
)
from ge_builder.es._generated.norm import (
    AddRmsNorm,
    AddRmsNormOutput,
    BNInfer,
    BatchNorm,
    BatchNormOutput,
    BatchNormV3,
    BatchNormV3Output,
    GroupNorm,
    GroupNormOutput,
    GroupNormSilu,
    GroupNormSiluOutput,
    GroupNormV2,
    GroupNormV2Output,
    LayerNorm,
    LayerNormOutput,
    LayerNormV4,
    LayerNormV4Output,
    RmsNorm,
    RmsNormOutput,
)
from ge_builder.es._generated.quant import (
    AscendAntiQuant,
    AscendDequant,
    AscendQuant,
    AscendQuantV2,
    DynamicQuant,
    DynamicQuantOutput,
    QuantBatchMatmulV3,
    WeightQuantBatchMatmulV2,
)
from ge_builder.es._generated.reduction import (
    LpNormV2,
    TopK,
    TopKOutput,
)
from ge_builder.es._generated.shape import (
    ReverseV2,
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
    "Elu",
    "FastGelu",
    "GLU",
    "GeGluV2",
    "GeGluV2Output",
    "Gelu",
    "GeluV2",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "LogSigmoid",
    "LogSoftmaxV2",
    "Mish",
    "PRelu",
    "Relu",
    "Sigmoid",
    "SoftmaxV2",
    "SwiGlu",
    "Swish",
    "Tanh",
    "ThresholdV2",
    "Case",
    "If",
    "PartitionedCall",
    "While",
    "AdaptiveAvgPool2d",
    "AvgPool",
    "AvgPoolV2",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "MaxPool",
    "MaxPoolV3",
    "MaxPoolWithArgmaxV1",
    "MaxPoolWithArgmaxV1Output",
    "ResizeNearestNeighborV2",
    "Empty",
    "Adds",
    "Erfinv",
    "Rsqrt",
    "EmbeddingBag",
    "EmbeddingBagOutput",
    "Gather",
    "GatherElements",
    "GatherNd",
    "GatherV2",
    "IndexByTensor",
    "InplaceIndexAdd",
    "ScatterElements",
    "ScatterNdUpdate",
    "ScatterUpdate",
    "Scatter",
    "ScatterPaKvCache",
    "ScatterPaKvCacheOutput",
    "BatchMatMul",
    "BatchMatMulV2",
    "GEMM",
    "MatMul",
    "MatMulV2",
    "AddRmsNorm",
    "AddRmsNormOutput",
    "BNInfer",
    "BatchNorm",
    "BatchNormOutput",
    "BatchNormV3",
    "BatchNormV3Output",
    "GroupNorm",
    "GroupNormOutput",
    "GroupNormSilu",
    "GroupNormSiluOutput",
    "GroupNormV2",
    "GroupNormV2Output",
    "LayerNorm",
    "LayerNormOutput",
    "LayerNormV4",
    "LayerNormV4Output",
    "RmsNorm",
    "RmsNormOutput",
    "AscendAntiQuant",
    "AscendDequant",
    "AscendQuant",
    "AscendQuantV2",
    "DynamicQuant",
    "DynamicQuantOutput",
    "QuantBatchMatmulV3",
    "WeightQuantBatchMatmulV2",
    "LpNormV2",
    "TopK",
    "TopKOutput",
    "ReverseV2",
]

if not _typing.TYPE_CHECKING:
    __getattr__ = _packages.extend(__name__)
