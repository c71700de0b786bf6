"""The converters of ONNX's operators, by family. An operator with none is inlined if ONNX defines it as a function."""

from ge_builder.formats.standard_onnx.call import CONVERTERS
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

__all__ = ["CONVERTERS", "elementwise", "images", "indexing", "norms", "products", "reductions", "resizing", "shapes"]
