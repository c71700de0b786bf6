"""Calls that treat each routed row alone: every segment goes through the call by itself, as a plain tensor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ge_builder.analysis.proof.calls import Operation, shape_of, signature
from ge_builder.analysis.proof.frames import zeros
from ge_builder.analysis.proof.laws import Laws
from ge_builder.analysis.proof.segments import Rows, Segment, cut, lengths_in, running
from ge_builder.analysis.proof.tensors import EMPTY, Tensor, count, narrowed
from ge_builder.analysis.proof.terms import Unsupported
from ge_builder.analysis.proof.values import Held
from ge_builder.ir import DataType, Node, TensorType, Value, sizes
from ge_builder.ir.dtypes import FLOATING
from ge_builder.ops.base import Op
from ge_builder.ops.indexing.factors import Role
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.infer import infer_call
from ge_builder.ops.registry import op_for

Operands: TypeAlias = Sequence[Any]


class RoutedCalls:
    def __init__(self, laws: Laws, calls: dict[Hashable, Operation]) -> None:
        self._laws, self._calls = laws, calls
        self._done: dict[Hashable, Tensor] = {}

    def grouped_product(self, op: Op, operands: Operands) -> Sequence[Rows]:
        """Each group as a call of its own, with one group of all the copies."""
        ports = [port.name for port, _ in op.node.input_ports()]
        if (op.group_type, op.transpose_x, ports.count("x"), len(op.node.outputs)) != (0, False, 1, 1):
            raise Unsupported("its groups are not ranges of the rows of one x")
        if op.group_list_type > 1 or (listed := operands[ports.index("group_list")]) is None:
            raise Unsupported("its group_list is not one of counts")
        return [self._by_groups(op, operands, listed, are_ends=not op.group_list_type)]

    def networks(self, op: Op, operands: Operands) -> Sequence[Rows]:
        """An FFN: for each expert a call without experts."""
        if operands[3] is None:
            return self.on_each_row(op, operands)
        return [self._by_groups(op, operands, operands[3], are_ends=op.tokens_index_flag)._replace(zeros_follow=False)]

    def _by_groups(self, op: Op, operands: Operands, listed: Held, *, are_ends: bool) -> Rows:
        ports = [port.name for port, _ in op.node.input_ports()]
        rows, lengths = rows_of(operands[0]), lengths_in(listed.tensor)
        groups = cut(rows, [{}, *lengths] if are_ends else running(lengths))
        found = []
        for g, (first, segments) in enumerate(zip(_starts(groups), groups, strict=True)):
            for k, segment in enumerate(segments, first):
                own = [self._of_group(op, ports, slot, x, g, len(groups), rows, k) for slot, x in enumerate(operands)]
                data = self._scaled_product(op, ports, own) or self._applied(op.node, own, 0)
                found.append(segment._replace(data=data))
        return Rows(tuple(found), shape_of(op.node.outputs[0].type)[-1], zeros_follow=True)

    def _scaled_product(self, op: Op, ports: Sequence[str], operands: Operands) -> Tensor | None:
        """An int8 product of one group times its scales, so that a rank's own scale for each row can drop out."""
        given = {port: x for port, x in zip(ports, operands, strict=True) if x and x[0].size and port != "group_list"}
        if op.proto.name != "GroupedMatmul" or given.keys() != {"x", "weight", "scale", "per_token_scale"}:
            return None
        x, weight, scale, per_token = (given[port][0] for port in ("x", "weight", "scale", "per_token_scale"))
        is_plain = {scale.dtype, per_token.dtype, op.node.outputs[0].type.dtype} <= FLOATING and not op.act_type
        if not (is_plain and x.dtype is weight.dtype is DataType.DT_INT8 and x.rank == 2 and weight.rank == 3):
            return None
        (m, k), n = zip("mk", shape_of(x), strict=True), ("n", shape_of(op.node.outputs[0].type)[-1])
        if shape_of(scale) != (1, n[1]) or shape_of(per_token) != (m[1],):
            return None
        shapes = {
            "x": [m, k],
            "weight": [n, k] if op.transpose_weight else [k, n],
            "scale": [n],
            "per_token_scale": [m],
        }
        return self._laws.summed_product([(given[port][1], shape) for port, shape in shapes.items()], [m, n], [k])

    def _of_group(
        self, op: Op, ports: Sequence[str], slot: int, x: Held | None, g: int, groups: int, rows: Rows, k: int
    ) -> tuple[TensorType, Tensor] | None:
        if x is None or ports[slot] == "expert_tokens":
            return None
        if x.sorted is not None:
            return _as_copies(x, k, rows)
        if ports[slot] == "group_list":
            return TensorType(x.type.dtype, (1,)), zeros(1)
        if ports.count(ports[slot]) > 1 or (x.type.size and (x.type.rank < 2 or x.type.shape[0] != groups)):
            raise Unsupported(f"its {ports[slot]} is not stacked by expert")
        if not x.type.size:
            return x.type, EMPTY
        key = x.tensor, g
        self._done[key] = self._done.get(key) or narrowed(x.tensor, shape_of(x.type), 0, g, 1)
        return TensorType(x.type.dtype, (1,) * (op.proto.name != "FFN") + x.type.shape[1:]), self._done[key]

    def _call(self, node: Node, types: Sequence[TensorType | None]) -> Operation:
        """The node's call on operands of other types."""
        twin = node.copy()
        twin.inputs = [x and Value(node, 0) for x in types]
        for value, x in zip(twin.inputs, types, strict=True):
            if value is not None and x is not None:
                value.type = x
        op = op_for(twin)
        for value, x in zip(twin.outputs, infer_call(op, types), strict=True):
            value.type = x
        key = signature(twin)
        if node.op_type == "GroupedMatmul":
            key, op.index_rule = (*key, "one group"), functools.partial(_with_passing_rows, op.index_rule)  # type: ignore[misc]
        return self._calls.get(key) or self._calls.setdefault(key, Operation(op, key))

    def _applied(self, node: Node, operands: Sequence[Held | tuple[TensorType, Tensor] | None], slot: int) -> Tensor:
        helds = [Held(0, node, *x) if isinstance(x, tuple) else x for x in operands]
        key = node, slot, *[x and (x.formula, x.type.shape) for x in helds]
        if key not in self._done:
            call = self._call(node, [x and x.type for x in helds])
            self._done[key] = self._laws.apply_to(call, helds, slot)
        return self._done[key]

    def on_each_row(self, op: Op, operands: Operands) -> Sequence[Rows]:
        rows = next(rows_of(x) for x in operands if x is not None and x.sorted is not None)
        routed = [slot for slot, x in enumerate(operands) if x is not None and x.sorted is not None]

        def of_segment(k: int) -> list[Any]:
            return [_as_copies(x, k, rows) if slot in routed else x for slot, x in enumerate(operands)]

        own = of_segment(0)
        call = self._call(op.node, [x[0] if isinstance(x, tuple) else x and x.type for x in own])
        leading = {_leading(call.operands[slot]) for slot in routed} | {_leading(axes) for axes in call.outputs}
        factor = leading.pop()
        elsewhere = (name for slot, axes in enumerate(call.operands) if slot not in routed for name in _factors(axes))
        if leading or (factor and (call.role(factor) is not Role.PASSES or factor in elsewhere)) or call.found is None:
            raise Unsupported(f"its {op.proto.name} does not work on each routed row alone")
        return [
            Rows(
                tuple(
                    x._replace(data=self._applied(op.node, of_segment(k), slot)) for k, x in enumerate(rows.segments)
                ),
                count(shape_of(y)[1:]),
                rows.zeros_follow and op.proto.name == "Cast",
            )
            for slot, y in enumerate(call.results)
        ]


def rows_of(x: Held) -> Rows:
    if not isinstance(x.sorted, Rows):
        raise Unsupported("it takes routed rows and indices in a way that the proof has no rule for")
    return x.sorted


def _with_passing_rows(rule_of: Any, *operands: Any) -> IndexRule | None:
    """GroupedMatmul's index rule for a call of one group, in which each row is computed alone."""
    rule: IndexRule | None = rule_of(*operands)
    if rule and len(rule.linear) == 2 and set(rule.inputs) <= {"x", "weight", "bias"} and operands[-1] is None:
        rule = replace(rule, product=True, added=[name for name in rule.added if name in rule.inputs])  # as a MatMul
    return rule and replace(rule, inputs={**rule.inputs, "per_token_scale": "m"}, outputs={"y": "m n"})


def _as_copies(x: Held, k: int, like: Rows) -> tuple[TensorType, Tensor]:
    """One segment of an operand, as a tensor with a row for each copy."""
    rows = rows_of(x)
    is_alike = k < len(rows.segments) and rows.segments[k].key == like.segments[k].key
    if not is_alike or count(shape_of(x.type)[1:]) != rows.width:
        raise Unsupported("its operands' rows are not routed alike")
    routing, _, data = rows.segments[k]
    return TensorType(x.type.dtype, (sizes.size_of(routing.tokens * routing.k), *x.type.shape[1:])), data


def _starts(groups: Sequence[Sequence[Segment]]) -> list[int]:
    return list(itertools.accumulate(map(len, groups[:-1]), initial=0))


def _leading(axes: Any) -> str:
    """The one factor of the first axis; "" if the axis has none, and "?" if it has several."""
    names = [name for piece in axes[0] for name, size in piece if size != 1] if axes else ["?"]
    return "?" if len(names) > 1 else "".join(names)


def _factors(axes: Any) -> list[str]:
    return [name for axis in axes or () for piece in axis for name, _ in piece]
