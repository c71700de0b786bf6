"""A weight's origin as the JSON text of a node's attribute."""

from __future__ import annotations

import json
import math
from typing import Any

from ge_builder.error import FormatError
from ge_builder.ir import DataType, Node, Origin, Piece, TensorData, WeightSource
from ge_builder.ir.origin import Run


def origin_text(origin: Origin) -> str:
    numbers = {source: number for number, source in enumerate(origin.sources)}
    content = {
        "shape": origin.shape,
        "dtype": origin.dtype.name,
        "sources": [[x.key, x.shape, x.dtype.name, x.name] for x in numbers],
        "pieces": [[numbers[x.source], x.start, x.axes, x.at, [y.name for y in x.casts]] for x in origin.pieces],
    }
    return json.dumps(content, separators=(",", ":"))


def restore_origin(node: Node, text: Any) -> None:
    """Give the node's weight the origin that its file states, unless another program has changed the weight's type."""
    try:
        origin = _parse(json.loads(text))
    except (ValueError, TypeError, LookupError, RecursionError):
        raise FormatError(f"the origin of its weight is damaged: {text!s:.80}") from None
    data = node.attrs.setdefault("value", TensorData(origin.dtype, origin.shape))
    if isinstance(data, TensorData) and (data.dtype, data.shape) == (origin.dtype, origin.shape):
        data.origin = origin


def _parse(content: Any) -> Origin:
    sources = [
        WeightSource(str(key), _sizes(shape), DataType[dtype], str(name))
        for key, shape, dtype, name in content["sources"]
    ]
    pieces = [
        Piece(
            sources[number],
            _sizes(start),
            tuple(tuple(Run(*_sizes(run)) for run in runs) for runs in axes),
            _sizes(at),
            tuple(DataType[dtype] for dtype in casts),
        )
        for number, start, axes, at, casts in content["pieces"]
    ]
    origin = Origin(_sizes(content["shape"]), DataType[content["dtype"]], tuple(pieces))
    filled = sum(math.prod(piece.shape) for piece in pieces) == math.prod(origin.shape)
    if not (filled and all(_lies_inside(piece, origin) for piece in pieces)):
        raise ValueError
    return origin


def _sizes(items: Any) -> tuple[int, ...]:
    if len(items) > 64 or not all(type(item) is int and 0 <= item < 2**63 for item in items):
        raise ValueError
    return tuple(items)


def _lies_inside(piece: Piece, origin: Origin) -> bool:
    return (
        piece.dtype is origin.dtype
        and all(run.length > 1 for runs in piece.axes for run in runs)
        and all(part.stop <= size for part, size in zip(piece.region, piece.source.shape, strict=True))
        and all(at + length <= size for at, length, size in zip(piece.at, piece.shape, origin.shape, strict=True))
    )
