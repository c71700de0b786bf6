"""Phrases for the `limits` hooks: sizes and combinations of dtypes that an A2 refuses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ge_builder.ir import DataType, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op

LONGEST_AXIS = 65535


def above(what: str, number: int, most: int) -> Iterator[str]:
    if number > most:
        yield f"{what} is {number}, and an A2 takes at most {most}"


def long_rows(**matrices: TensorType) -> Iterator[str]:
    for name, x in matrices.items():
        yield from above(f"the last axis of {name}", x.shape[-1] if x.shape else 0, LONGEST_AXIS)
        yield from odd_int4(name, x)


def odd_int4(name: str, x: TensorType) -> Iterator[str]:
    if x.dtype is DataType.DT_INT4 and x.shape and x.shape[-1] > 0 and x.shape[-1] % 2:
        yield f"{name} is int4, so its last axis must be even, not {x.shape[-1]}"


def unlisted_output(op: Op, dtype: DataType) -> Iterator[str]:
    port = op.proto.outputs[0]
    if port.dtypes and dtype not in port.dtypes:
        listed = ", ".join(map(dtype_name, sorted(port.dtypes)))
        yield f"{port.name} is {dtype_name(dtype)}, and the prototype lists {listed}"


def quantised_output(op: Op, dtype: DataType, x: TensorType) -> Iterator[str]:
    """The limits on a result of `dtype` in the shape of `x`."""
    yield from unlisted_output(op, dtype)
    yield from odd_int4("y", TensorType(dtype, x.shape))
    if dtype in d.FLOAT8S:
        yield f"an A2 has no {dtype_name(dtype)}"


def unlisted_dtypes(table: Sequence[str], **tensors: TensorType | DataType | None) -> Iterator[str]:
    """A row of `table` has a cell for each of `tensors`: the dtypes that it may have, with "-" for absent."""
    names = ["-" if x is None else dtype_name(x if isinstance(x, DataType) else x.dtype) for x in tensors.values()]
    rows = [[cell.split("|") for cell in row.split()] for row in table]
    misses = [[k for k, name in enumerate(names) if name not in row[k]] for row in rows]
    if not all(misses):
        return
    row, wrong = min(zip(rows, misses, strict=True), key=lambda pair: len(pair[1]))
    ports = list(tensors)
    stated = ", ".join(f"{port} {name}" for port, name in zip(ports, names, strict=True) if name != "-")
    nearest = " and ".join(f"{ports[k]} {' or '.join(row[k]).replace('-', 'absent')}" for k in wrong)
    yield f"an A2 has no form with {stated}; the nearest has {nearest}"
