"""Making nodes: from operands by port, or by an operator's name with literals promoted and types inferred."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import frozen
from ge_builder._source import Source
from ge_builder.error import ArgumentTypeError, OperatorError
from ge_builder.ir import DataType, Desc, Kind, Node, Port, Proto, TensorData, TensorType, Value
from ge_builder.ir.dtypes import COMPUTABLE, FLOATING, INTEGRAL, to_numpy
from ge_builder.ops.inference.attrs import CONVERTERS, is_default, to_int
from ge_builder.ops.registry import operators, prototype

_MOST_OUTPUTS = 1 << 16


class Derived(int):
    """The default of a count such as `N`: equal to GE's default, yet known to be left out."""


def make_node(
    name: str,
    proto: Proto,
    operands: Sequence[Any],
    attrs: dict[str, Any],
    counts: Sequence[int] = (),
    source: Source | None = None,
    scope: str = "",
) -> Node:
    """A node with no types yet. `operands` has a Value or None for each input port, and a list for a dynamic one.

    `counts` has the length of each dynamic output.
    """
    if not (counts or proto.has_dynamic_input):
        return Node(name, proto, list(operands), attrs, len(proto.outputs), source, scope)
    slots = _flat(proto, operands)
    node = Node(name, proto, slots, attrs, len(proto.outputs) - len(counts) + sum(counts), source, scope)
    node.output_counts = counts
    node.input_counts = list(_lengths(proto, operands).values()) or ()
    return node


def _flat(proto: Proto, operands: Sequence[Any]) -> list[Value | None]:
    pairs = zip(proto.inputs, operands, strict=True)
    return [x for port, given in pairs for x in (given if port.kind is Kind.DYNAMIC else (given,))]


def _lengths(proto: Proto, operands: Sequence[Any]) -> dict[str, int]:
    return {port.name: len(x) for port, x in zip(proto.inputs, operands, strict=True) if port.kind is Kind.DYNAMIC}


def describe_constant(node: Node, data: TensorData) -> Value:
    """Give a Const's output the type and the description of its data."""
    value = node.outputs[0]
    value.type, value.desc = data.type, Desc(data.dtype, data.shape, data.format, data.shape, data.format)
    node.vetted = True
    return value


def settle_counts(proto: Proto, operands: Sequence[Any], attrs: dict[str, Any], counts: Sequence[Any]) -> list[int]:
    """The number of tensors in each dynamic output. Counts that are None or `Derived` are derived, in `attrs` too."""
    outputs = dict(zip((port.name for port in proto.outputs if port.kind is Kind.DYNAMIC), counts, strict=True))
    linked = operators()[proto.name].same_count if proto.name in operators() else ()
    stated = (given.get(name) for name in linked for given in (attrs, outputs, _lengths(proto, operands)))
    count = next((n for n in stated if n is not None and not isinstance(n, Derived)), None)
    if linked and count is None:
        count = operators()[proto.name].implied_count([x.type for x in _flat(proto, operands) if x], attrs)
    for name in linked:
        for given in (outputs, attrs):
            if name in given and (given[name] is None or isinstance(given[name], Derived)):
                if count is None:
                    raise ArgumentTypeError(f"{proto.name}: say how many outputs it has, as {linked[-1]}=...")
                given[name] = count
    if "N" in linked and attrs.get("N") == 1 != count:  # a node does not store this default, so it can't tell
        raise OperatorError(f"{proto.name}: {linked[0]} has {count} tensors but N=1; these must agree")
    for name, n in outputs.items():
        if not hasattr(n, "__index__"):
            raise ArgumentTypeError(f"{proto.name}: {name}_num must be an int, not {type(n).__name__}")
        if not 0 <= n <= _MOST_OUTPUTS:
            raise OperatorError(f"{proto.name}: the number of outputs must be from 0 to {_MOST_OUTPUTS}, not [{n}]")
    return [to_int(n) for n in outputs.values()]


class NodeMaker(ABC):
    """Makes nodes by their operators' names. A subclass names them, infers their types and keeps them."""

    source: Source | None = None
    scope = ""

    @abstractmethod
    def _name_for(self, op_type: str) -> str: ...

    @abstractmethod
    def _keep(self, node: Node) -> None:
        """Infer the node's types and take it in, or raise."""

    def call(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Any:
        """Add an operator, and give its output, or the list of them if it has several or a dynamic port.

        An input is a Value, a literal, None for an absent one, or a list of these for a dynamic port. Keywords are
        attributes, inputs by their ports' names, and `<port>_num` for a dynamic output whose length nothing implies.

        A NumPy literal keeps its dtype. A Python number or list takes the dtype of the first operand that shares a
        type with its port, if that is of its kind, so `call("Mul", x, 0.5)` keeps the dtype of x. Otherwise it is
        bool, int64 (int32 where the port wants that) or float32.
        """
        node = self.node(op_type, *inputs, **keywords)
        return node.outputs[0] if len(node.outputs) == 1 and not node.output_counts else list(node.outputs)

    def node(self, op_type: str, /, *inputs: Any, **keywords: Any) -> Node:
        """`call`, which gives the node."""
        proto = prototype(op_type)
        if len(inputs) > len(proto.inputs):
            raise ArgumentTypeError(f"{op_type} takes {len(proto.inputs)} inputs, not {len(inputs)}")
        later = proto.inputs[len(inputs) :]
        given = [*inputs, *(None if port.name in proto.attr else keywords.pop(port.name, None) for port in later)]
        operands = [self._operand(proto, port, x, given) for port, x in zip(proto.inputs, given, strict=True)]
        counts: Sequence[int] = ()
        if proto.has_dynamic_input or proto.has_dynamic_output:
            stated = [keywords.pop(f"{port.name}_num", None) for port in proto.outputs if port.kind is Kind.DYNAMIC]
            keywords = {name: None for name in operators()[op_type].same_count if name in proto.attr} | keywords
            counts = settle_counts(proto, operands, keywords, stated)
        attrs = _stored(proto, keywords)
        node = make_node(self._name_for(op_type), proto, operands, attrs, counts, self.source, self.scope)
        if isinstance(data := attrs.get("value"), TensorData) and not operands:
            describe_constant(node, data)
        self._keep(node)
        return node

    def const(self, value: Any, dtype: DataType | None = None) -> Value:
        """A Const of a `TensorData`, an array, a number or a list."""
        if not isinstance(value, TensorData):
            array = np.asarray(value, None if dtype is None else to_numpy(dtype))
            if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
                array = array.astype(np.float32)
            value = TensorData.of(frozen(array))
        return self.node("Const", value=value).outputs[0]

    def _operand(self, proto: Proto, port: Port, given: Any, others: Sequence[Any]) -> Any:
        if port.kind is Kind.DYNAMIC:
            return [self._value(proto, port, x, others) for x in given or ()]
        return None if given is None else self._value(proto, port, given, others)

    def _value(self, proto: Proto, port: Port, given: Any, others: Sequence[Any]) -> Value:
        if isinstance(given, Value):
            return given
        if isinstance(given, TensorData | np.ndarray | np.generic):
            return self.const(given)
        return self.const(given, _literal_dtype(proto, port, np.asarray(given), others))


def _stored(proto: Proto, keywords: dict[str, Any]) -> dict[str, Any]:
    """The attributes as a node holds them: converted, and without those at their defaults."""
    attrs = {}
    for name, value in keywords.items():
        if name.startswith("_"):
            attrs[name] = value
        elif (attr := proto.attr.get(name)) is None:
            raise ArgumentTypeError(f"{proto.name} has no attribute or further input called {name}")
        elif not is_default(attr, converted := CONVERTERS[attr.type](value)):
            attrs[name] = converted
    return attrs


def _literal_dtype(proto: Proto, port: Port, literal: Any, operands: Sequence[Any]) -> DataType:
    if literal.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"{proto.name}: {port.name} must be a value, a number or a list of numbers")
    if literal.dtype.kind == "b":
        return DataType.DT_BOOL
    is_float = literal.dtype.kind == "f" and literal.size > 0
    if not is_float and port.dtypes and port.dtypes <= {DataType.DT_INT32, DataType.DT_INT64}:
        return max(port.dtypes)
    promoted = operators()[proto.name].promotes
    for other, given in zip(proto.inputs, operands, strict=True):
        if other.dtypes == port.dtypes or (other.name in promoted and port.name in promoted):
            for x in given if other.kind is Kind.DYNAMIC and given else (given,):
                if isinstance(x, Value) and _holds(x.type, is_float):
                    return x.type.dtype
    return DataType.DT_FLOAT if is_float else DataType.DT_INT64


def _holds(x: TensorType, is_float: bool) -> bool:
    return x.dtype in COMPUTABLE and (x.dtype in FLOATING or (not is_float and x.dtype in INTEGRAL))
