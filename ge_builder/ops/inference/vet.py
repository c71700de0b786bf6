"""Hold a call against its prototype and the boards' limits, and against what the CPU can run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ge_builder._source import Source, warn
from ge_builder.error import OperatorError, PortabilityWarning, UnsupportedError
from ge_builder.ir import UNKNOWN_RANK, DataType, TensorType
from ge_builder.ir.dtypes import COMPUTABLE, dtype_name
from ge_builder.ops.base import MAY_DIFFER, Op
from ge_builder.ops.compute.conversion import converted
from ge_builder.ops.compute.foreign import Foreign
from ge_builder.ops.compute.operands import common_dtype
from ge_builder.ops.inference.attrs import refusal_of
from ge_builder.ops.inference.infer import Types, explained, infer_call, port_name
from ge_builder.ops.registry import operators

_UNDEFINED = DataType.DT_UNDEFINED


def warn_if_unportable(op: Op, types: Types, at: Source | None = None) -> None:
    """Give one `PortabilityWarning` for a call, as soon as its operands' types show the need."""
    node = op.node
    findings = []
    complete = True
    for (port, position), x in zip(node.input_ports(), types, strict=False):
        if x is None:
            continue
        if x.dtype is _UNDEFINED or x.shape == UNKNOWN_RANK:
            complete = False
        if port.dtypes and x.dtype not in port.dtypes and x.typed and x.dtype not in op.also_on_boards:
            allowed = ", ".join(dtype_name(dtype) for dtype in sorted(port.dtypes & COMPUTABLE or port.dtypes))
            findings.append(f"{port_name(port, position)} is {dtype_name(x.dtype)}, and the prototype lists {allowed}")
        if op.most_axes and len(x.shape) > op.most_axes:
            findings.append(f"{port_name(port, position)} has {x.rank} axes, and the limit is {op.most_axes}")
    if complete and op.limits is not None:
        findings.extend(op.limits(*op.operands(types)))
    guesses = list(op.guesses(*op.operands(types))) if complete and op.guesses is not None else []
    if complete and op.one_dtype and len({x.dtype for x in types if x is not None}) > 1:
        guesses.extend(_guessed_promotion(op, types))
    if findings or guesses:
        subject = node.op_type if at is None else node.label
        verdict = "runs on the CPU, but a board may refuse it" if findings else MAY_DIFFER
        warn(f"{subject} {verdict}: {'; '.join(findings + guesses)}", PortabilityWarning, at)
    node.vetted = complete or bool(findings)


def _guessed_promotion(op: Op, types: Sequence[Any]) -> Iterator[str]:
    """GE gives the result the first operand's dtype. A Python number that another operand's dtype holds is harmless."""
    slots, common = common_dtype(op, types)
    operands = [types[slot] for slot in slots]
    if common is not operands[0].dtype and not any(all(_holds(x.dtype, y) for y in operands) for x in operands):
        names = " and ".join(dict.fromkeys(dtype_name(x.dtype) for x in operands))
        yield f"{names} are promoted to {dtype_name(common)} here, and a board takes one dtype; convert with Cast"


def _holds(dtype: DataType, x: TensorType) -> bool:
    """Whether `x` has `dtype`, or could be a Python number that converts to it exactly."""
    if x.dtype is dtype:
        return True
    if x.value is None or x.dtype not in (DataType.DT_INT64, DataType.DT_FLOAT) or dtype not in COMPUTABLE:
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(converted(converted(x.value, dtype), x.dtype), x.value, equal_nan=True)


def require_runnable(op: Op, types: Types) -> None:
    """Raise `UnsupportedError`, naming the node, unless the CPU can compute this call."""
    try:
        _refuse(op, types)
    except (UnsupportedError, OperatorError) as error:
        raise explained(error, op.node, types) from None


def _refuse(op: Op, types: Types) -> None:
    node = op.node
    if isinstance(op, Foreign):
        if node.subgraphs:
            raise UnsupportedError("this operator builds, dumps and saves, but its subgraphs can't be run on the CPU")
        if op.function is None:
            other = " for this prototype, which differs from the built-in one" * (node.op_type in operators())
            raise UnsupportedError(
                f"this operator builds, dumps and saves, but has no CPU implementation{other}; "
                f'give it one with ge_builder.register_kernel("{node.op_type}", function)'
            )
        return
    if refusal := refusal_of(op):
        raise UnsupportedError(refusal)
    for x in (*types, *(value.type for value in node.outputs)):
        if x is not None and x.dtype not in COMPUTABLE and x.dtype is not DataType.DT_UNDEFINED:
            raise UnsupportedError(f"{x.dtype.name} tensors can't be computed on the CPU")
    if not node.subgraphs:
        infer_call(op, types)  # building lets the rule's own refusals pass
