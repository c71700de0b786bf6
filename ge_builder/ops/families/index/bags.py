"""Look up rows of a table and reduce them in bags."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ge_builder.error import OperatorError, OutOfRangeError
from ge_builder.ir import Array, Attr, Proto, TensorType
from ge_builder.ir.sizes import minus
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import Input, OptionalInput, Output
from ge_builder.ops.families.index.gather import require_along
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import product, require_float, require_integer, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import only_for_export


class EmbeddingBag(Op):
    """y[b] = the "sum", "mean" or "max" of the rows weight[indices[i]] of bag b, or 0 if it has none: `embedding_bag`.

    Bag b starts at offsets[b] of the vector `indices`, and `include_last_offset` says that a last offset ends the last
    bag. Each row of a matrix of indices is a bag, whatever `offsets` holds. An index equal to `padding_idx` is left
    out. A sum may weigh its rows by `per_sample_weights`. `scale_grad_by_freq` and `sparse` concern only gradients.

    As on A2 chips, `offset2bag` is each index's bag and `bag_size` counts a bag's rows, but is 0 for "sum". For "max",
    `max_indices` is the row that each element of y came from; otherwise it holds a zero for each bag.
    """

    proto = Proto(
        [
            Input("weight", d.FLOATS),
            Input("indices", d.INDEX),
            OptionalInput("offsets", d.INDEX),
            OptionalInput("per_sample_weights", d.FLOATS),
        ],
        [Output("y", d.FLOATS), *(Output(name, d.INDEX) for name in ("offset2bag", "bag_size", "max_indices"))],
        [
            Attr("mode", d.String, "mean"),
            *(Attr(name, d.Bool, False) for name in ("scale_grad_by_freq", "sparse", "include_last_offset")),
            Attr("padding_idx", d.Int, -1),
        ],
    )
    choices = {"mode": ("sum", "mean", "max")}
    moves = ("weight",)
    notes = ("Warns of a matrix of indices, which only Ascend 950 takes.",)

    def infer(
        self, weight: TensorType, indices: TensorType, offsets: TensorType | None, factors: TensorType | None
    ) -> list[TensorType]:
        require_float("weight", weight)
        require_rank("weight", weight, 2)
        require_integer("indices", indices)
        require_rank("indices", indices, 1, 2)
        require_along("indices", indices, "weight", weight, 0, negatives=False)
        if factors is not None:
            if self.mode != "sum":
                raise OperatorError(f"per_sample_weights needs mode='sum', not {self.mode!r}")
            require_shape("per_sample_weights", factors, indices.shape, "that of indices")
        bags = indices.shape[0] if indices.rank == 2 else self._bags(indices, offsets)
        y = TensorType(weight.dtype, (bags, weight.shape[1]))
        shapes = ((product(indices.shape),), (bags,), y.shape if self.mode == "max" else (bags,))
        return [y, *(TensorType(indices.dtype, shape) for shape in shapes)]

    def _bags(self, indices: TensorType, offsets: TensorType | None) -> int:
        if offsets is None:
            raise OperatorError(f"the vector indices {indices} needs offsets, to say where each bag starts")
        require_integer("offsets", offsets)
        require_rank("offsets", offsets, 1)
        (count,), (total,), starts = offsets.shape, indices.shape, offsets.value
        if count == 0 and (self.include_last_offset or total > 0):
            raise OperatorError("offsets is empty, and must start with 0")
        if starts is not None and count and (starts[0] or (np.diff(starts) < 0).any() or 0 <= total < starts[-1]):
            raise OutOfRangeError(f"offsets must start with 0, never fall, and stay within indices {indices}")
        if starts is not None and self.include_last_offset and total >= 0 and starts[-1] != total:
            raise OutOfRangeError(f"with include_last_offset, offsets must end with the length of indices {indices}")
        return minus(count, int(self.include_last_offset))

    def limits(self, weight: TensorType, indices: TensorType, *_: object) -> Iterator[str]:
        if indices.rank == 2:
            yield f"indices {indices} is no vector"

    def index_rule(self, *_: object) -> IndexRule:
        return IndexRule({"weight": "_ e"}, {"y": "_ e", "max_indices": "_ e" if self.mode == "max" else "_"})

    def kernel(self, weight: Array, indices: Array, offsets: Any, factors: Array | None) -> list[Array]:
        bags = self.results[0].shape[0]
        starts = np.arange(bags) * indices.shape[1] if indices.ndim == 2 else offsets[:bags]
        indices = indices.ravel()
        owners = np.searchsorted(starts, np.arange(indices.size), "right") - 1
        used = indices != self.padding_idx
        picked, rows = indices[used], weight[indices[used]].astype(np.float64)
        counts = np.bincount(owners[used], minlength=bags)
        y, sources = np.zeros(self.results[0].shape), np.zeros(self.results[3].shape, np.int64)
        filled, firsts = np.flatnonzero(counts), (np.cumsum(counts) - counts)[counts > 0]
        if self.mode == "max":
            for bag, first in zip(filled, firsts, strict=True):
                best = first + rows[first : first + counts[bag]].argmax(0)
                y[bag], sources[bag] = rows[best, np.arange(len(best))], picked[best]
        elif filled.size:
            sums = np.add.reduceat(rows if factors is None else rows * factors.ravel()[used, None], firsts)
            y[filled] = sums / counts[filled, None] if self.mode == "mean" else sums
        return [y, owners, counts * (self.mode != "sum"), sources]

    def lower(
        self, onnx: Emitter, weight: Operand, indices: Operand, offsets: Any, factors: Operand | None
    ) -> list[Operand]:
        only_for_export(onnx, "ONNX compares each index's place with every offset, where NumPy bisects")
        if self.mode == "max":
            raise NoOnnxForm("ONNX does not tell which row gave a bag's maximum")
        flat = onnx.Reshape(onnx.cast(indices, d.INT64), [-1])
        places = onnx.Range(0, onnx.Size(flat), 1)
        if indices.rank == 2:
            bags, owners = onnx.dim(indices, 0), places / onnx.Max(onnx.dim(indices, 1), 1)
        else:
            bags = onnx.dim(offsets, 0) - int(self.include_last_offset)
            begun = onnx.LessOrEqual(onnx.cast(offsets, d.INT64), onnx.Unsqueeze(places, [1]))
            owners = onnx.ReduceSum(onnx.cast(begun, d.INT64), [1], keepdims=0) - 1
        used, where = onnx.Not(onnx.Equal(flat, self.padding_idx)), onnx.Unsqueeze(owners, [1])
        rows = onnx.widen(onnx.Gather(weight, flat))
        rows = rows if factors is None else rows * onnx.Reshape(onnx.cast(factors, rows.dtype), [-1, 1])
        empty = onnx.Expand(onnx.constant(0, rows.dtype), onnx.Concat(bags, onnx.dim(weight, 1), axis=0))
        y = onnx.ScatterND(empty, where, onnx.Where(onnx.Unsqueeze(used, [1]), rows, 0), reduction="add")
        zeros = onnx.Expand(np.int64(0), bags)
        if self.mode == "sum":
            return [y, owners, zeros, zeros]
        counts = onnx.ScatterND(zeros, where, onnx.cast(used, d.INT64), reduction="add")
        return [y / onnx.Unsqueeze(onnx.cast(onnx.Max(counts, 1), y.dtype), [1]), owners, counts, zeros]
