"""The message classes of `ge_ir.proto`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ge_builder.ir import DataType

Message: TypeAlias = Any

# A pool of our own, because CANN's packages register the same names in the default one.
_POOL: Any = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("ge_ir.desc").read_bytes()).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"ge.proto.{name}"))


ModelDef = _message_class("ModelDef")
GraphDef = _message_class("GraphDef")
OpDef = _message_class("OpDef")
TensorDescriptor = _message_class("TensorDescriptor")
AttrDef = _message_class("AttrDef")

GRAPH_FIELD: int = ModelDef.DESCRIPTOR.fields_by_name["graph"].number
OP_FIELD: int = GraphDef.DESCRIPTOR.fields_by_name["op"].number
ATTR_FIELD: int = OpDef.DESCRIPTOR.fields_by_name["attr"].number
DATA_PATH = (2, 12, 2)
"""From an entry of an `attr` map to a tensor's bytes: the fields `value`, `t` and `data`."""

DTYPE_OF_NUMBER = {value.number: DataType[value.name] for value in _POOL.FindEnumTypeByName("ge.proto.DataType").values}
NUMBER_OF_DTYPE = {dtype: number for number, dtype in DTYPE_OF_NUMBER.items()}
