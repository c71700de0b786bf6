"""`GraphBuilder`, which makes a graph's start nodes and finishes it, and the scopes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from ge_builder._arrays import frozen
from ge_builder._source import user_source
from ge_builder.error import ArgumentTypeError, GeError, InvalidValueError, VariableError
from ge_builder.es._call import call
from ge_builder.es._draft import Draft
from ge_builder.es._literals import literal_data, sealed_data
from ge_builder.es._scopes import attr_scope, control_dependency_scope, name_scope
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.graph import DataType, Format, Graph, Tensor
from ge_builder.graph._arguments import (
    LISTS,
    AnyDType,
    Ints,
    NotCopyable,
    expect,
    expect_dtype,
    expect_int,
    expect_ints,
    expect_list,
    expect_named_shape,
    to_array,
    wrong_type,
)
from ge_builder.graph._attributes import stored_value
from ge_builder.graph._torch import TorchTensor, is_torch_tensor
from ge_builder.graph._weight import Weight
from ge_builder.graph.tensor import native
from ge_builder.ir import UNKNOWN_RANK, Array, Desc, TensorData, TensorType, Value
from ge_builder.ir.dtypes import from_numpy
from ge_builder.ops.registry import prototype

__all__ = ["GraphBuilder", "InputType", "TensorHolder", "attr_scope", "control_dependency_scope", "name_scope"]

Elements: TypeAlias = Array | Tensor | Weight | TorchTensor | Sequence[Any] | float


class InputType(Enum):
    DATA = "Data"
    REF_DATA = "RefData"
    AIPP_DATA = "AippData"
    ANY_DATA = "AnyData"


class GraphBuilder(NotCopyable):
    """Builds one graph. Types are inferred at each call, and a call that raises leaves the builder as it was."""

    def __init__(self, name: str | None = None) -> None:
        self._draft = Draft("graph" if name is None else expect("name", name, str) or "graph")

    @property
    def name(self) -> str:
        return self._draft.graph.name

    def create_input(
        self,
        index: int,
        *,
        name: str | None = None,
        type_str: InputType = InputType.DATA,
        data_type: AnyDType | None = None,
        format: Format = Format.FORMAT_ND,
        shape: Ints | Sequence[int | str] | None = None,
    ) -> TensorHolder:
        """The graph's input number `index`. A dtype or shape that is left out is taken from what is fed.

        A size that varies is -1, or a name: `["tokens", 64]`. Sizes of one name must be fed equal.
        """
        draft = self._open()
        index = expect_int("index", index)
        name = f"input_{index}" if name is None else expect("name", name, str) or f"input_{index}"
        proto = prototype(expect("type_str", type_str, InputType).value)
        desc = _declaration(data_type, shape, format)
        if index < 0 or index in draft.inputs:
            fault = "is negative" if index < 0 else f"is taken by {draft.inputs[index].label}"
            raise InvalidValueError(f"the input index {index} {fault}; number the inputs from 0")
        value = draft.add_named(proto, name, {"index": index}, desc, user_source())
        draft.inputs[index] = value.node
        return TensorHolder._of(self, value)

    def create_inputs(self, num: int, start_index: int = 0) -> list[TensorHolder]:
        """`num` inputs whose dtypes and shapes are taken from what is fed."""
        draft = self._open()
        if expect_int("num", num) <= 0 or expect_int("start_index", start_index) < 0:
            raise ArgumentTypeError(f"num must be positive and start_index not negative, not {num} and {start_index}")
        indexes = range(start_index, start_index + num)
        if taken := [index for index in indexes if index in draft.inputs or f"input_{index}" in draft.named]:
            raise InvalidValueError(f"the input index {taken[0]} is taken; pass another start_index")
        return [self.create_input(index) for index in indexes]

    def create_variable(
        self,
        index: int,
        name: str,
        *,
        shape: Ints | None = None,
        data_type: AnyDType | None = None,
        value: Elements | Callable[[], Array] | None = None,
    ) -> TensorHolder:
        """A tensor that belongs to the Session and is shared by `name` among its graphs.

        `value` is what it holds until the first write. A function, with `shape` and `data_type`, is called once per
        Session when the value is first needed. Any other value is taken as `create_const` takes it.
        """
        draft = self._open()
        attrs: dict[str, Any] = {"index": stored_value("index", expect_int("index", index))}
        desc = _declaration(data_type, shape, Format.FORMAT_ND)
        if value is not None:
            data = attrs["value"] = _initial_value(expect("name", name, str), value, desc)
            desc.dtype, desc.shape, desc.origin_shape = data.dtype, data.shape, data.shape
        return TensorHolder._of(
            self, draft.add_named(prototype("Variable"), expect("name", name, str), attrs, desc, user_source())
        )

    def create_const(self, value: Elements, data_type: AnyDType | None = None) -> TensorHolder:
        """A Const with the dtype and shape of an array, a torch tensor or a `Weight`.

        A torch tensor or a writable array is copied, a read-only array is shared, and a Weight is read when needed.
        """
        return self._add_const(_data_of(value, data_type))

    def create_const_int64(self, value: int | Ints, shape: Ints | None = None) -> TensorHolder:
        return self._add_flat(value, shape, DataType.DT_INT64)

    def create_const_int32(self, value: int | Ints, shape: Ints | None = None) -> TensorHolder:
        return self._add_flat(value, shape, DataType.DT_INT32)

    def create_const_uint64(self, value: int | Ints, shape: Ints | None = None) -> TensorHolder:
        return self._add_flat(value, shape, DataType.DT_UINT64)

    def create_const_uint32(self, value: int | Ints, shape: Ints | None = None) -> TensorHolder:
        return self._add_flat(value, shape, DataType.DT_UINT32)

    def create_const_float(self, value: float | Sequence[float] | Array, shape: Ints | None = None) -> TensorHolder:
        return self._add_flat(value, shape, DataType.DT_FLOAT)

    def create_vector_int64(self, value: Ints) -> TensorHolder:
        return self._add_flat(expect_ints("value", value), None, DataType.DT_INT64)

    def create_scalar_int64(self, value: int) -> TensorHolder:
        return self.create_const_int64(expect_int("value", value))

    def create_scalar_int32(self, value: int) -> TensorHolder:
        return self.create_const_int32(expect_int("value", value))

    def create_scalar_uint64(self, value: int) -> TensorHolder:
        return self.create_const_uint64(expect_int("value", value))

    def create_scalar_uint32(self, value: int) -> TensorHolder:
        return self.create_const_uint32(expect_int("value", value))

    def create_scalar_float(self, value: float) -> TensorHolder:
        if isinstance(value, LISTS):
            raise wrong_type("value", "a number", value)
        return self.create_const_float(value)

    def set_graph_output(self, tensor: TensorHolder, output_index: int) -> None:
        """As in GE, this applies to the tensor's own builder."""
        self._open()
        draft = expect("tensor", tensor, TensorHolder)._builder._open()
        draft.outputs.update(_new_outputs(draft.outputs, {expect_int("output_index", output_index): tensor._value}))

    def set_graph_attr_int64(self, attr_name: str, value: int) -> None:
        self._open().graph.attrs[attr_name] = stored_value(attr_name, expect_int("value", value))

    def set_graph_attr_string(self, attr_name: str, value: str) -> None:
        self._open().graph.attrs[attr_name] = stored_value(attr_name, expect("value", value, str))

    def set_graph_attr_bool(self, attr_name: str, value: bool) -> None:
        self._open().graph.attrs[attr_name] = stored_value(attr_name, expect("value", value, bool))

    def set_node_attr_int64(self, tensor: TensorHolder, attr_name: str, value: int) -> None:
        self._set_node_attr(tensor, attr_name, expect_int("value", value))

    def set_node_attr_string(self, tensor: TensorHolder, attr_name: str, value: str) -> None:
        self._set_node_attr(tensor, attr_name, expect("value", value, str))

    def set_node_attr_bool(self, tensor: TensorHolder, attr_name: str, value: bool) -> None:
        self._set_node_attr(tensor, attr_name, expect("value", value, bool))

    def set_tensor_attr_int64(self, tensor: TensorHolder, attr_name: str, value: int) -> None:
        self._set_tensor_attr(tensor, attr_name, expect_int("value", value))

    def set_tensor_attr_string(self, tensor: TensorHolder, attr_name: str, value: str) -> None:
        self._set_tensor_attr(tensor, attr_name, expect("value", value, str))

    def set_tensor_attr_bool(self, tensor: TensorHolder, attr_name: str, value: bool) -> None:
        self._set_tensor_attr(tensor, attr_name, expect("value", value, bool))

    def add_control_dependency(self, dst_tensor: TensorHolder, src_tensors: Sequence[TensorHolder]) -> None:
        """Run the node of `dst_tensor` after the nodes of `src_tensors`."""
        self._open()
        draft = expect("dst_tensor", dst_tensor, TensorHolder)._builder._open()
        sources = expect_list("src_tensors", src_tensors, TensorHolder)
        for source in sources:
            draft.require_own(source._value, source._builder._draft, "a source")
            if source._value.node is dst_tensor._value.node:
                raise InvalidValueError(f"{source._value.node.label} can't run after itself")
        for source in sources:
            dst_tensor._value.node.run_after(source._value.node)

    def build_and_reset(self, outputs: Sequence[TensorHolder] | None = None) -> Graph:
        """Finish the graph, with `outputs` as its outputs from 0. The builder can't be used again."""
        draft = self._open()
        tensors = [] if outputs is None else expect_list("outputs", outputs, TensorHolder)
        for tensor in tensors:
            draft.require_own(tensor._value, tensor._builder._draft, "an output")
        added = _new_outputs(draft.outputs, {index: tensor._value for index, tensor in enumerate(tensors)})
        draft.finish(draft.outputs | added)
        return Graph._view(draft.graph)

    def __repr__(self) -> str:
        return f'<GraphBuilder "{self.name}" with {len(self._draft.graph.nodes)} nodes>'

    def _open(self) -> Draft:
        self._draft.require_open()
        return self._draft

    def _call(self, op_type: str, operands: Sequence[Any], attrs: dict[str, Any]) -> TensorHolder:
        proto = prototype(op_type)
        inputs = [*operands, *[None] * (len(proto.inputs) - len(operands))]
        result: TensorHolder = call(proto, inputs, attrs, is_syntax=True)
        return result

    def _add_const(self, data: TensorData) -> TensorHolder:
        draft = self._open()
        value = draft.stage_const([], data, user_source())
        draft.add([value.node])
        return TensorHolder._of(self, value)

    def _add_flat(self, value: Any, shape: Ints | None, dtype: DataType) -> TensorHolder:
        self._open()
        numbers = (int, np.integer, float, np.floating) if dtype is DataType.DT_FLOAT else (int, np.integer)
        if isinstance(value, np.ndarray):
            fits = value.dtype.kind in "biu" or dtype is DataType.DT_FLOAT
        else:
            fits = all(
                issubclass(kind, numbers) for kind in set(map(type, value if isinstance(value, LISTS) else [value]))
            )
        if not fits:
            kind = "a number" if dtype is DataType.DT_FLOAT else "an int"
            raise wrong_type("value", f"{kind} or a flat list of them", value)
        array = to_array("value", value, dtype)
        sizes = array.shape if shape is None else expect_ints("shape", shape)
        if math.prod(sizes) != array.size or min(sizes, default=0) < 0:
            raise InvalidValueError(f"value has {array.size} elements, which don't fill shape {list(sizes)}")
        return self._add_const(sealed_data(array.reshape(sizes)))

    def _set_node_attr(self, tensor: TensorHolder, name: str, value: object) -> None:
        self._open()
        draft, node = expect("tensor", tensor, TensorHolder)._builder._open(), tensor._value.node
        node.attrs[name] = stored_value(name, value)
        if name in node.proto.attr:
            draft.graph.inferred = node.vetted = False

    def _set_tensor_attr(self, tensor: TensorHolder, name: str, value: object) -> None:
        self._open()
        expect("tensor", tensor, TensorHolder)._desc().attrs[name] = stored_value(name, value)


def _declaration(data_type: AnyDType | None, shape: Ints | Sequence[int | str] | None, format: Format) -> Desc:
    dtype = DataType.DT_UNDEFINED if data_type is None else expect_dtype("data_type", data_type)
    desc = Desc(dtype, UNKNOWN_RANK, expect("format", format, Format), None, format)
    if shape is not None:
        desc.set_shape(*expect_named_shape("shape", shape))
    return desc


def _data_of(value: Any, data_type: AnyDType | None) -> TensorData:
    data_type = None if data_type is None else expect_dtype("data_type", data_type)
    if isinstance(value, Weight) or is_torch_tensor(value):
        weight = Weight.of(value)
        return (weight if data_type is None else weight.astype(data_type))._data()
    if isinstance(value, Tensor):
        if data_type in (None, value.data_type):
            return value._snapshot()
        value = value.numpy()
    if data_type is None:
        return literal_data("value", value, keep_double=True)
    if isinstance(value, np.ndarray) and from_numpy(value.dtype) is data_type:
        return TensorData.of(frozen(native(value)))
    return sealed_data(to_array("value", value, data_type))


def _initial_value(name: str, value: Any, desc: Desc) -> TensorData:
    declared = desc.type
    if not callable(value):
        data = _data_of(value, desc.dtype if declared.typed else None)
        flat = data.origin is None and data.type.rank <= 1
        if flat and data.array is not None and declared.static and data.type.size == declared.size:
            data = TensorData.of(data.array.reshape(desc.shape))  # GE's convention: a flat list, and a shape
        if not declared.admits(data.type):
            raise InvalidValueError(f'variable "{name}" is declared {declared}, but its value is {data.type}')
        return data
    if not (declared.typed and declared.static):
        raise InvalidValueError(f'variable "{name}" has a function as its value, so it needs shape= and data_type=')

    def load() -> Array:
        array = native(value())
        if TensorType.of(array) != declared:
            raise VariableError(
                f'variable "{name}" is declared {declared}, but its function gave {TensorType.of(array)}'
            )
        return frozen(array)  # the function may fill the same buffer again

    return TensorData(desc.dtype, desc.shape, loader=load)


def _new_outputs(outputs: dict[int, Value], added: dict[int, Value]) -> dict[int, Value]:
    for index, value in added.items():
        if index < 0 or index in outputs:
            fault = "is negative" if index < 0 else f"is taken by {outputs[index].node.label}"
            raise InvalidValueError(f"the output index {index} {fault}; number the outputs from 0")
        if value.index < 0:
            raise GeError(f"{value.node.label} has no output; tie it to one with add_control_dependency")
    return added
