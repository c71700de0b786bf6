"""Read elements by their indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ge_builder.error import OutOfRangeError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Array, Attr, Proto, Shape, TensorType, Value, sizes
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.inference.rules import axis_of, integer_scalar, may_equal, merge, require_in_range, require_integer
from ge_builder.ops.lowering.emitter import Emitter, NoOnnxForm, Operand
from ge_builder.ops.lowering.forms import known_int, require_no_negatives

_TYPES = d.BASIC - d.dtypes("COMPLEX32") | {d.BOOL}
FLOAT8S = d.dtypes("FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0")
_NEGATIVES = Attr("negative_index_support", d.Bool, False)
_ATTRS = [Attr("batch_dims", d.Int, 0), Attr("is_preprocessed", d.Bool, False), _NEGATIVES]


def require_along(name: str, indices: TensorType, x_name: str, x: TensorType, axis: int, negatives: bool) -> None:
    """Check that known `indices` lie inside one axis of x."""
    size = x.shape[axis]
    if size < 0 and not negatives and indices.value is not None and (least := indices.value.min(initial=0)) < 0:
        raise OutOfRangeError(f"{name} holds {least}, and must not be negative")
    require_in_range(name, indices, -size if negatives else 0, size, f"axis {axis} of {x_name} {x}")


def element_axis(name: str, indices: TensorType, x_name: str, x: TensorType, axis: int, negatives: bool) -> int:
    """Check `indices` that name one element of x each, along `axis`; return it counted from the front."""
    if indices.rank != x.rank:
        raise ShapeError(f"{name} {indices} must have as many dimensions as {x_name} {x}")
    axis = axis_of(axis, max(x.rank, 1))
    if any(k != axis and 0 <= x.shape[k] < size for k, size in enumerate(indices.shape)):
        raise ShapeError(f"{name} {indices} must be no larger than {x_name} {x}, apart from axis {axis}")
    require_along(name, indices, x_name, x if x.rank else TensorType(x.dtype, (1,)), axis, negatives)
    return axis


def element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    """The NumPy index of the elements that `indices` name along `axis`."""
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def nd_result(indices: TensorType, x_name: str, x: TensorType, negatives: bool) -> Shape:
    """Check `indices` whose last axis holds coordinates in x; return the shape of what they select."""
    require_integer("indices", indices)
    if not indices.rank:
        raise ShapeError(f"indices {indices} must have a last axis that holds the coordinates")
    depth = indices.shape[-1]
    if depth < 0 or not x.ranked:
        return UNKNOWN_RANK
    if depth > x.rank:
        raise ShapeError(f"indices {indices} has {depth} coordinates for the {x.rank} axes of {x_name} {x}")
    for axis, column in enumerate(() if indices.value is None else np.moveaxis(indices.value, -1, 0)):
        require_along("indices", TensorType.of(np.asarray(column)), x_name, x, axis, negatives)
    return indices.shape[:-1] + x.shape[depth:]


def nd_index(indices: Array) -> tuple[Array, ...]:
    """The NumPy index, into `x[None]`, of what `indices` select; the added axis serves those with no coordinates."""
    return (np.zeros(indices.shape[:-1], np.intp), *np.moveaxis(indices, -1, 0))


def numbered(letter: str, count: int) -> list[str]:
    """Names for `count` factors of an index rule."""
    return [f"{letter}{k}" for k in range(count)]


def element_axes(axis: int, *tensors: TensorType) -> list[str]:
    """A factor for each axis, apart from `axis`, on which the tensors agree. Any other stays whole."""
    columns = enumerate(zip(*(x.shape for x in tensors), strict=True))
    return [f"a{k}" if k != axis and all(sizes.same(a, n) for n in others) else "_" for k, (a, *others) in columns]


def spelt_with(factors: Sequence[str], axis: int, factor: str) -> str:
    return " ".join(factor if k == axis else other for k, other in enumerate(factors))


def _slice_rule(names: Sequence[str], axis: int, index: int, rank: int) -> IndexRule:
    """One known index, in a tensor of this rank, is a slice: a part may hold any of what lies before and after it."""
    first, *others = spelt_with(names, axis, "1 " * rank).split()
    x, y = spelt_with(names, axis, "[b|n|e]"), " ".join([f"(n {first})", *others])
    return IndexRule({"x": x}, {"y": y}, {"b": index, "n": 1}, linear=["x"], states={"indices": "b"}, copies=True)


def nd_axes(x: TensorType, indices: TensorType) -> tuple[str, str, str]:
    """The axes of x, of `indices` and of what they select. With one coordinate, x's first axis is the factor v."""
    depth = indices.shape[-1]
    picks, rest = numbered("i", indices.rank - 1), numbered("r", x.rank - depth)
    return " ".join((["v"] if depth == 1 else ["_"] * depth) + rest), " ".join([*picks, "_"]), " ".join(picks + rest)


def coordinates_of(onnx: Emitter, indices: Operand) -> Operand:
    if not indices.shape[-1]:
        raise NoOnnxForm("ONNX needs at least one coordinate")
    return onnx.cast(indices, d.INT64)


class _Reader(Op):
    moves = ("x",)
    any_rank = any_dtype = True
    most_axes = 8
    negative_index_support = False
    reads_part_of = ("x",)

    def _rule(self, inputs: dict[str, str], y: str, port: str = "indices") -> IndexRule:
        """The rule of a call whose `port` picks from the factor v, if x has that."""
        splits = "v" in inputs["x"].split() and not self.negative_index_support
        adds_up = self.results[0].dtype is not d.BOOL
        return IndexRule(inputs, {"y": y}, indexed={"v": port} if splits and adds_up else {}, linear=["x"] * adds_up)

    def _checked(self, onnx: Emitter, indices: Operand) -> Operand:
        """ONNX would count negative indices from the end."""
        if not self.negative_index_support:
            require_no_negatives(onnx, indices)
        return indices


class _Gather(_Reader):
    notes = (
        "`is_preprocessed` steers a board's cache, and does not change the result.",
        "A scalar x counts as a vector of one element.",
    )

    def _batch(self, rank: int) -> int:
        if not -rank <= self.batch_dims <= rank:
            raise ShapeError(f"batch_dims={self.batch_dims} is out of range for the {rank} dimensions of indices")
        return int(self.batch_dims + rank if self.batch_dims < 0 else self.batch_dims)

    def _type(self, x: TensorType, indices: TensorType, axis: int | None) -> TensorType:
        require_integer("indices", indices)
        if not (x.ranked and indices.ranked):
            return TensorType(x.dtype, UNKNOWN_RANK)
        batch, x = self._batch(indices.rank), x if x.rank else TensorType(x.dtype, (1,))
        if axis is None:
            return TensorType(x.dtype, (-1,) * (x.rank - 1 + indices.rank - batch))
        axis = axis_of(axis, x.rank)
        if axis < batch:
            raise ShapeError(f"axis {axis} must not be one of the batch_dims={batch} leading axes")
        if not may_equal(x.shape[:batch], indices.shape[:batch]):
            raise ShapeError(f"x {x} and indices {indices} must agree on their batch_dims={batch} leading axes")
        require_along("indices", indices, "x", x, axis, self.negative_index_support)
        leading = merge(x.shape[:batch], indices.shape[:batch]) + x.shape[batch:axis]
        return TensorType(x.dtype, leading + indices.shape[batch:] + x.shape[axis + 1 :])

    def _rule_along(self, x: TensorType, indices: TensorType, axis: int) -> IndexRule | None:
        if not x.rank:
            return None
        axis %= x.rank
        batch, names = self._batch(indices.rank), numbered("a", x.rank)
        picks = numbered("i", indices.rank - batch)
        if indices.value is not None and indices.size == 1 and not batch and x.rank > 1 and x.shape[axis] > 0:
            return _slice_rule(names, axis, indices.value.item() % x.shape[axis], indices.rank)
        inputs = {"x": spelt_with(names, axis, "v"), "indices": " ".join(names[:batch] + picks)}
        return self._rule(inputs, spelt_with(names, axis, " ".join(picks)))

    def _take(self, x: Array, indices: Array, axis: int) -> Array:
        x = np.atleast_1d(x)
        batch, axis = self._batch(indices.ndim), axis % x.ndim
        y = np.empty(self.results[0].shape, x.dtype)
        for at in np.ndindex(x.shape[:batch]) if y.size else ():
            y[at] = x[at][(slice(None),) * (axis - batch) + (indices[at],)]
        return y

    def _emit(self, onnx: Emitter, x: Operand, indices: Operand, axis: int) -> Operand:
        batch, axis, indices = self._batch(indices.rank), axis % max(x.rank, 1), self._checked(onnx, indices)
        if not x.rank:
            if batch:
                raise NoOnnxForm("a scalar has no batch axes")
            x = onnx.Unsqueeze(x, [0])
        if not batch:
            return onnx.Gather(x, indices, axis=axis)
        if -1 in x.shape[:batch] + indices.shape[:batch]:
            onnx.require(onnx.Equal(onnx.Shape(x, end=batch), onnx.Shape(indices, end=batch)))
        coordinates = onnx.Unsqueeze(onnx.cast(indices, d.INT64), [-1])
        if axis == batch:
            return onnx.GatherND(x, coordinates, batch_dims=batch)
        # GatherND indexes the axis right after the batch, so those between step aside and come back.
        table = onnx.Transpose(x, perm=[*range(batch), axis, *range(batch, axis), *range(axis + 1, x.rank)])
        y, end = onnx.GatherND(table, coordinates, batch_dims=batch), indices.rank + axis - batch
        order = [
            *range(batch),
            *range(indices.rank, end),
            *range(batch, indices.rank),
            *range(end, self.results[0].rank),
        ]
        return onnx.Transpose(y, perm=order)


class Gather(_Gather):
    """y[b..., i..., r...] = x[b..., indices[b..., i...], r...], where b are the `batch_dims` leading axes.

    A negative index counts from the end with `negative_index_support`. Any other index out of range is an error,
    whatever `validate_indices` says.
    """

    proto = Proto(
        [Input("x", _TYPES), Input("indices", d.INDEX)],
        [Output("y", _TYPES)],
        [Attr("validate_indices", d.Bool, True), *_ATTRS],
    )

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return self._type(x, indices, self._batch(indices.rank) if indices.ranked else None)

    def index_rule(self, x: TensorType, indices: TensorType) -> IndexRule | None:
        return self._rule_along(x, indices, self._batch(indices.rank))

    def decompose(self, expansion: Expansion, x: Value, indices: Value) -> Value:
        attrs = {"batch_dims": self.batch_dims, "negative_index_support": self.negative_index_support}
        return expansion.node("GatherV2", x, indices, self._batch(indices.type.rank), **attrs).outputs[0]

    def kernel(self, x: Array, indices: Array) -> Array:
        return self._take(x, indices, self._batch(indices.ndim))

    def lower(self, onnx: Emitter, x: Operand, indices: Operand) -> Operand:
        return self._emit(onnx, x, indices, self._batch(indices.rank))


class GatherV2(_Gather):
    """y[a..., i..., r...] = x[a..., indices[i...], r...], where a are the axes before `axis`.

    The `batch_dims` leading axes are shared by x and indices, as in TensorFlow. A negative index counts from the end
    with `negative_index_support`; any other index out of range is an error.
    """

    _GATHERED = _TYPES | FLOAT8S | d.dtypes("STRING")
    proto = Proto(
        [Input("x", _GATHERED), Input("indices", d.INDEX), Input("axis", d.INDEX)], [Output("y", _GATHERED)], _ATTRS
    )

    def infer(self, x: TensorType, indices: TensorType, axis: TensorType) -> TensorType:
        return self._type(x, indices, integer_scalar("axis", axis))

    def index_rule(self, x: TensorType, indices: TensorType, axis: TensorType) -> IndexRule | None:
        return None if axis.value is None else self._rule_along(x, indices, axis.value.item())

    def kernel(self, x: Array, indices: Array, axis: Array) -> Array:
        return self._take(x, indices, axis.item())

    def lower(self, onnx: Emitter, x: Operand, indices: Operand, axis: Operand) -> Operand:
        return self._emit(onnx, x, indices, known_int(axis))


class GatherElements(_Reader):
    """y[i, j] = x[index[i, j], j] for dim=0, and so on: `torch.gather`. An index must not be negative."""

    _GATHERED = d.REAL_NUMBER | FLOAT8S | {d.BOOL}
    proto = Proto([Input("x", _GATHERED), Input("index", d.INDEX)], [Output("y", _GATHERED)], [Attr("dim", d.Int, 0)])

    def infer(self, x: TensorType, index: TensorType) -> TensorType:
        require_integer("index", index)
        if x.ranked and index.ranked:
            element_axis("index", index, "x", x, self.dim, negatives=False)
        return TensorType(x.dtype, index.shape)

    def index_rule(self, x: TensorType, index: TensorType) -> IndexRule:
        axis = self.dim % max(x.rank, 1)
        shared = element_axes(axis, x, index)
        picks = spelt_with(shared, axis, "i")
        return self._rule({"x": spelt_with(shared, axis, "v"), "index": picks}, picks, "index")

    def kernel(self, x: Array, index: Array) -> Array:
        return x[element_index(index, self.dim)] if x.ndim else x

    def lower(self, onnx: Emitter, x: Operand, index: Operand) -> Operand:
        if not x.rank:
            onnx.require(onnx.Equal(index, 0))
            return x
        return onnx.GatherElements(x, self._checked(onnx, index), axis=self.dim)


class GatherNd(_Reader):
    """y[i...] = x[tuple(indices[i...])]: the last axis of `indices` holds coordinates along x's leading axes.

    A negative index counts from the end with `negative_index_support`; any other index out of range is an error.
    """

    _GATHERED = _TYPES | d.dtypes("STRING")
    proto = Proto([Input("x", _GATHERED), Input("indices", d.INDEX)], [Output("y", _GATHERED)], [_NEGATIVES])

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return TensorType(x.dtype, nd_result(indices, "x", x, self.negative_index_support))

    def index_rule(self, x: TensorType, indices: TensorType) -> IndexRule:
        table, picks, y = nd_axes(x, indices)
        return self._rule({"x": table, "indices": picks}, y)

    def kernel(self, x: Array, indices: Array) -> Array:
        return x[None][nd_index(indices)]

    def lower(self, onnx: Emitter, x: Operand, indices: Operand) -> Operand:
        return onnx.GatherND(x, coordinates_of(onnx, self._checked(onnx, indices)))
