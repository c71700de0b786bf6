"""The converters of ONNX's operators, by family. An operator with none is inlined if ONNX defines it as a function."""

from ge_builder.formats.standard_onnx.converters import (
    elementwise,
    images,
    indexing,
    norms,
    products,
    reductions,
    resizing,
    shapes,
)
from ge_builder.formats.standard_onnx.node import CONVERTERS

__all__ = ["CONVERTERS", "elementwise", "images", "indexing", "norms", "products", "reductions", "resizing", "shapes"]
