"""`Operator`, which GE hands only to the callbacks of its ONNX plugins."""

from ge_builder.error import UnsupportedError
from ge_builder.graph._arguments import NotCopyable

__all__ = ["Operator"]


class Operator(NotCopyable):
    """Exists so that imports work; as in GE, it can't be made directly."""

    def __init__(self) -> None:
        raise UnsupportedError("an Operator is only made by CANN's ONNX importer, which needs the CANN toolkit")
